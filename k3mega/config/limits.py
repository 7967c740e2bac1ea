"""The sizes of pieces in which training works. They stand here so that the planner can read them without torch."""

CHUNK_LOGITS = {"cpu": 1 << 22, "cuda": 1 << 30}
"""Logits that exist at once."""


def head_chunk_tokens(vocabulary: int, gpu: bool) -> int:
    """A power of two, which leaves a GPU's products no ragged tiles."""
    return 1 << max(0, (CHUNK_LOGITS["cuda" if gpu else "cpu"] // vocabulary).bit_length() - 1)


def bucket_size(ranks: int) -> int:
    """Parameters in one data-parallel collective, by megatron-core's own rule."""
    return max(40_000_000, 1_000_000 * ranks)
