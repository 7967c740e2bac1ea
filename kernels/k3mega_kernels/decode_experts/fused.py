"""`reference.ExpertRows` in Triton. One kernel lists each expert's rows, and one makes all experts' products.

A program of the product takes one expert's tile of outputs, and ends at once if that expert has no rows. MXFP4 is
unpacked in registers, so a weight is read as four bits and never written.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from k3mega_kernels.decode_experts import reference
from k3mega_kernels.decode_experts.reference import Matrices
from k3mega_kernels.mxfp4 import GROUP
from k3mega_kernels.mxfp4.fused import matrix_values

_GROUP = tl.constexpr(GROUP)
_CHOICES_AT_ONCE = _COLUMNS = tl.constexpr(1024)
_ROWS, _OUTPUTS, _GROUPS = tl.constexpr(16), tl.constexpr(32), tl.constexpr(4)  # in a tile


@triton.jit(do_not_specialize=["first", "N", "T"])
def _list_rows(
    chosen: tl.tensor, listed: tl.tensor, counts: tl.tensor, first: tl.tensor, N: tl.tensor, T: tl.tensor
) -> None:
    """Writes the rows of one expert to `listed`, [E, T], and their number to `counts`, [E]."""
    expert = tl.program_id(0).to(tl.int64)
    count = 0
    for start in range(0, N, _CHOICES_AT_ONCE):
        rows = start + tl.arange(0, _CHOICES_AT_ONCE)
        is_own = tl.load(chosen + rows, mask=rows < N, other=-1) == first + expert
        tl.store(listed + expert * T + count + tl.cumsum(is_own.to(tl.int32), 0) - 1, rows, mask=is_own)
        count += tl.sum(is_own.to(tl.int32), 0)
    tl.store(counts + expert, count)


@triton.jit(do_not_specialize=["T"])
def _product(
    x: tl.tensor, listed: tl.tensor, counts: tl.tensor, stored: tl.tensor, scales: tl.tensor, a: tl.tensor,
    b: tl.tensor, out: tl.tensor, scale: tl.tensor, T: tl.tensor, SHARING: tl.constexpr, HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr, RANK: tl.constexpr, ROUNDS: tl.constexpr,
) -> None:  # fmt: skip
    """Multiplies one expert's rows by a tile of its outputs. Each SHARING consecutive rows read the same row of x."""
    expert = tl.program_id(1).to(tl.int64)
    outputs = tl.program_id(0).to(tl.int64) * _OUTPUTS + tl.arange(0, _OUTPUTS)
    count = tl.load(counts + expert)
    for first in range(0, count, _ROWS):
        places = first + tl.arange(0, _ROWS)
        exists = places < count
        rows = tl.load(listed + expert * T + places, mask=exists, other=0).to(tl.int64)
        total = tl.zeros([_ROWS, _OUTPUTS], tl.float32)
        for start in range(0, WIDTH, _GROUPS * _GROUP):
            inputs = start + tl.arange(0, _GROUPS * _GROUP)
            is_input = inputs < WIDTH
            own = tl.load(x + (rows // SHARING)[:, None] * WIDTH + inputs, mask=exists[:, None] & is_input, other=0.0)
            if scales is None and not ROUNDS:
                pointers = stored + (expert * HEIGHT + outputs)[:, None] * WIDTH + inputs
                matrix = tl.load(pointers, mask=(outputs < HEIGHT)[:, None] & is_input, other=0.0)
            else:
                groups = start // _GROUP + tl.arange(0, _GROUPS)
                values = matrix_values(
                    stored, scales, a, b, scale, expert, outputs[:, None, None], groups[None, :, None], HEIGHT, WIDTH,
                    RANK, ROUNDS,
                )  # fmt: skip
                matrix = tl.reshape(values.to(own.dtype), [_OUTPUTS, _GROUPS * _GROUP])
            total = tl.dot(own, tl.trans(matrix), total, input_precision="ieee")
        tl.store(out + rows[:, None] * HEIGHT + outputs, total, mask=exists[:, None] & (outputs < HEIGHT))


@triton.jit
def _sum(rows: tl.tensor, out: tl.tensor, K: tl.constexpr, WIDTH: tl.constexpr) -> None:
    """Adds up some columns of one token's K rows."""
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1).to(tl.int64) * _COLUMNS + tl.arange(0, _COLUMNS)
    total = tl.zeros([_COLUMNS], tl.float32)
    for choice in tl.static_range(K):
        total += tl.load(rows + (token * K + choice) * WIDTH + columns, mask=columns < WIDTH, other=0.0).to(tl.float32)
    tl.store(out + token * WIDTH + columns, total, mask=columns < WIDTH)


class ExpertRows(reference.ExpertRows):
    def __init__(self, chosen: Tensor, weights: Tensor, own: range, are_all_own: bool) -> None:
        super().__init__(chosen, weights, own, are_all_own)
        self._listed = chosen.new_empty(len(own), len(chosen), dtype=torch.int32)
        self._counts = chosen.new_empty(len(own), dtype=torch.int32)
        _list_rows[(len(own),)](chosen.contiguous(), self._listed, self._counts, own.start, chosen.numel(), len(chosen))

    def product(self, x: Tensor, matrices: Matrices) -> Tensor:
        experts, height, _ = matrices.stored.shape
        count = self.chosen.numel()
        out = x.new_empty(count, height) if self.are_all_own else x.new_zeros(count, height)
        a, b, scale = matrices.low_rank or (None, None, 0.0)
        _product[triton.cdiv(height, _OUTPUTS.value), experts](
            x.contiguous(), self._listed, self._counts, matrices.stored, matrices.scales, a, b, out, scale,
            len(self.chosen), SHARING=count // len(x), HEIGHT=height, WIDTH=x.shape[1],
            RANK=0 if a is None else a.shape[1], ROUNDS=matrices.rounds,
            enable_fp_fusion=False,  # a fused multiply-add would round the weights otherwise than training does
        )  # fmt: skip
        return out

    def sum(self, rows: Tensor) -> Tensor:
        tokens, top_k = self.chosen.shape
        width = rows.shape[1]
        out = rows.new_empty(tokens, width)
        _sum[tokens, triton.cdiv(width, _COLUMNS.value)](rows.contiguous(), out, K=top_k, WIDTH=width)
        return out
