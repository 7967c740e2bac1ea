"""Copies to page-locked host memory and back, on the current stream. The host does not wait for them."""

import torch
from torch import Tensor

# PyTorch rounds each page-locked block up to a power of two, and reuses it only for that size.
PIECE_BYTES = 1 << 25


def _pieces(x: Tensor) -> tuple[Tensor, ...]:
    return x.view(-1).split(PIECE_BYTES // x.itemsize)


def to_host(x: Tensor) -> list[Tensor]:
    """`x` is contiguous."""
    return [
        torch.empty_like(piece, device="cpu", pin_memory=x.is_cuda).copy_(piece, non_blocking=True)
        for piece in _pieces(x)
    ]


def to_device(pieces: list[Tensor], out: Tensor) -> None:
    for piece, target in zip(pieces, _pieces(out), strict=True):
        target.copy_(piece, non_blocking=True)
