"""Muon's three passes over memory, each one Triton kernel for a whole batch of matrices.

The kernels find the matrices through a table of addresses, so nothing is gathered or scattered. A matrix is contiguous,
and they see it as `size` elements in a row, of which each program takes one block.
"""

from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from k3mega_kernels.muon import reference
from k3mega_kernels.muon.reference import Matrices

_BLOCK = 2048
_WARPS = 8
_LEAST_NORM = tl.constexpr(reference.LEAST_NORM)
# The table's columns, in the order of `reference.Parameter`.
_GRADIENT, _MOMENTUM, _MASTER, _WEIGHT, _COLUMNS = map(tl.constexpr, range(5))


@triton.jit
def _block(size: tl.tensor, BLOCK: tl.constexpr, ALIGNED: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Returns this program's matrix, its elements there and in a stack of the matrices, and which of them exist."""
    if ALIGNED:
        size = size // 8 * 8  # it changes nothing, but lets the compiler move 16 bytes at a time
    blocks = tl.cdiv(size, BLOCK)
    program = tl.program_id(0).to(tl.int64)
    matrix = program // blocks
    elements = program % blocks * BLOCK + tl.arange(0, BLOCK)
    return matrix, elements, matrix * size + elements, elements < size


@triton.jit
def _start(
    table: tl.tensor, matrix: tl.tensor, COLUMN: tl.constexpr, DTYPE: tl.constexpr, ALIGNED: tl.constexpr
) -> tl.tensor:
    """Returns a pointer to a matrix's gradient, momentum, master or weight, as `COLUMN` chooses."""
    start = tl.load(table + matrix * _COLUMNS + COLUMN).to(tl.pointer_type(DTYPE))
    if ALIGNED:
        start = tl.multiple_of(start, 16)
    return start


@triton.jit
def _momentum_and_direction(
    table: tl.tensor, matrix: tl.tensor, elements: tl.tensor, inside: tl.tensor, gradient_scale: tl.tensor,
    beta: tl.tensor, one_minus_beta: tl.tensor, ALIGNED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    gradient = tl.load(_start(table, matrix, _GRADIENT, tl.float32, ALIGNED) + elements, mask=inside, other=0.0)
    momentum = tl.load(_start(table, matrix, _MOMENTUM, tl.float32, ALIGNED) + elements, mask=inside, other=0.0)
    gradient *= gradient_scale
    momentum += one_minus_beta * (gradient - momentum)
    return momentum, beta * momentum + one_minus_beta * gradient


@triton.jit(do_not_specialize=["size"])
def _squared_norms(
    table: tl.tensor, sums: tl.tensor, size: tl.tensor, gradient_scale: tl.tensor, beta: tl.tensor,
    one_minus_beta: tl.tensor, BLOCK: tl.constexpr, ALIGNED: tl.constexpr,
) -> None:  # fmt: skip
    matrix, elements, _, inside = _block(size, BLOCK, ALIGNED)
    _, direction = _momentum_and_direction(
        table, matrix, elements, inside, gradient_scale, beta, one_minus_beta, ALIGNED
    )
    tl.store(sums + tl.program_id(0), tl.sum(direction * direction))


@triton.jit(do_not_specialize=["size"])
def _step_momenta(
    table: tl.tensor, squared_norms: tl.tensor, directions: tl.tensor, norm: tl.tensor, size: tl.tensor,
    gradient_scale: tl.tensor, beta: tl.tensor, one_minus_beta: tl.tensor, BLOCK: tl.constexpr, ALIGNED: tl.constexpr,
) -> None:  # fmt: skip
    matrix, elements, stacked, inside = _block(size, BLOCK, ALIGNED)
    momentum, direction = _momentum_and_direction(
        table, matrix, elements, inside, gradient_scale, beta, one_minus_beta, ALIGNED
    )
    tl.store(_start(table, matrix, _MOMENTUM, tl.float32, ALIGNED) + elements, momentum, mask=inside)
    scale = norm / tl.maximum(tl.sqrt_rn(tl.load(squared_norms + matrix)), _LEAST_NORM)
    tl.store(directions + stacked, direction * scale, mask=inside)


@triton.jit(do_not_specialize=["size"])
def _step_weights(
    table: tl.tensor, updates: tl.tensor, rate: tl.tensor, decay: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr,
    ALIGNED: tl.constexpr, IN_BF16: tl.constexpr,
) -> None:  # fmt: skip
    matrix, elements, stacked, inside = _block(size, BLOCK, ALIGNED)
    masters = _start(table, matrix, _MASTER, tl.float32, ALIGNED) + elements
    master = tl.load(masters, mask=inside)
    master = master - decay * master - rate * tl.load(updates + stacked, mask=inside).to(tl.float32)
    tl.store(masters, master, mask=inside)
    if IN_BF16:
        tl.store(_start(table, matrix, _WEIGHT, tl.bfloat16, ALIGNED) + elements, master, mask=inside)


class Passes:
    """Makes the passes of `reference.Passes` in Triton. The weights are all in bf16, or all in fp32."""

    def __init__(self, matrices: Matrices, gradient_scale: float, beta: float) -> None:
        first = matrices.parameters[0]
        rows, columns = matrices.shape
        indices, first_rows = matrices.places.T
        # Read anew for each update, since offloaded tensors come back at other addresses.
        starts = np.array([[tensor.data_ptr() for tensor in parameter] for parameter in matrices.parameters])
        addresses = starts[indices] + np.outer(first_rows * columns, [tensor.itemsize for tensor in first])
        self._table = torch.from_numpy(addresses).to(first.master.device, non_blocking=True)
        self._stack = (len(addresses), rows, columns)
        self._blocks = triton.cdiv(rows * columns, _BLOCK)
        self._grid = (len(addresses) * self._blocks,)
        self._in_bf16 = first.weight.dtype == torch.bfloat16
        self._nesterov = {"gradient_scale": float(gradient_scale), "beta": float(beta), "one_minus_beta": 1.0 - beta}
        is_aligned = rows * columns % 8 == 0 and not (addresses % 16).any()
        self._sizes: dict[str, Any] = {"size": rows * columns, "BLOCK": _BLOCK, "ALIGNED": is_aligned}
        self._sizes["num_warps"] = _WARPS

    def squared_norms(self) -> Tensor:
        # Atomic additions would come in no fixed order, and the copies of a weight on other ranks would drift apart.
        sums = self._table.new_empty(len(self._table), self._blocks, dtype=torch.float32)
        _squared_norms[self._grid](self._table, sums, **self._nesterov, **self._sizes)
        return sums.sum(1)

    def step_momenta(self, squared_norms: Tensor, norm: float, dtype: torch.dtype) -> Tensor:
        directions = self._table.new_empty(self._stack, dtype=dtype)
        _step_momenta[self._grid](self._table, squared_norms, directions, float(norm), **self._nesterov, **self._sizes)
        return directions

    def step_weights(self, updates: Tensor, rate: float, decay: float) -> None:
        _step_weights[self._grid](
            self._table, updates.contiguous(), float(rate), float(decay), IN_BF16=self._in_bf16, **self._sizes
        )
