"""Sparse attention: an indexer scores every earlier key for a query, and attention sees only the best `top_k`.

`reference` defines the results. `selection`, `attention` and `indexer_loss` compute them a tile at a time, in memory
linear in the length. They leave their products to a module of kernels: `eager` in PyTorch, or `fused` in Triton.

Shapes: T queries, S keys, K chosen keys for each query, H attention heads, W channels in a latent, J index heads of D.
"""

TILE_VALUES = {"cpu": 1 << 20, "cuda": 1 << 28}
"""The most values in a temporary tensor, by the type of device. On CPU a tile stays in the processor's cache."""
KEY_GROUP = 16
"""The neighbouring keys in a group. On a GPU the top-k first ranks the groups, and then the keys of the best ones."""
LEAST_SCANNED_QUERIES = 32
"""The fewest queries in a tile of the indexer's scan, however many keys they have."""
DENSE_LOSS_KEYS = {"cpu": 1 << 10, "cuda": 1 << 12}
"""The keys in a tile of the indexer's loss over all keys."""


def ranks_by_groups(keys: float, top_k: int) -> bool:
    """Returns whether a GPU's top-k of so many keys goes by groups, which pays only for long rows."""
    return keys >= 2 * top_k * KEY_GROUP


def radix_select_passes(item_bytes: int) -> int:
    """Estimates how often CUDA's top-k reads its input: once for each byte, and twice to collect the results."""
    return item_bytes + 2


def items_in_a_tile(values_each: int, gpu: bool, least: int = 1) -> int:
    """Returns how many items of `values_each` values make a tile: a power of two, so that tiles have few shapes."""
    return 1 << (max(least, TILE_VALUES["cuda" if gpu else "cpu"] // values_each).bit_length() - 1)
