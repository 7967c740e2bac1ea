"""The sizes of pieces in which training works. They stand here so that the planner can read them without torch."""

CHUNK_LOGITS = {"cpu": 1 << 22, "cuda": 1 << 28}
"""Logits that exist at once."""


def bucket_size(ranks: int) -> int:
    """Parameters in one data-parallel collective, by megatron-core's own rule."""
    return max(40_000_000, 1_000_000 * ranks)
