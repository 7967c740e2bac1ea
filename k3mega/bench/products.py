"""Libraries' matrix products in bf16 and FP8, at the shapes of one rank of `recipe=k3`. Quantising is not timed.

Every product is `a @ b.T`: the forward pass, the input's gradient and the weight's gradient differ only in `a` and `b`.
"""

import importlib.util
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from k3mega.bench.timing import machine, median_seconds
from k3mega.model.kernel_case import relative_error
from k3mega.runtime.launch import launch
from k3mega.runtime.process import device, has_gpu
from k3mega.utils.errors import UserError

DENSE = 8192, 7168, 12288
"""The dense product's rows, inputs and outputs."""
GROUPED = 7, 4608, 3584, 6144
"""The grouped product's experts, and each expert's rows, inputs and outputs."""
_BLOCK = 128
_CALLS = 10
_FP8 = torch.float8_e4m3fn
_BF16 = torch.bfloat16
_FORWARD = "forward"
_D_INPUT = "input's gradient"
_D_WEIGHT = "weight's gradient"


class _Product(NamedTuple):
    name: str
    direction: str
    run: Callable[[], Tensor]
    in_bf16: Callable[[], Tensor]


def _random(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=_BF16, device=device())


def _quantised(x: Tensor, rows: int, columns: int) -> tuple[Tensor, Tensor]:
    """Quantises [R, C] to FP8 values and [R / rows, C / columns] scales in fp32. Both are row-major."""
    blocks = x.float().contiguous().view(x.shape[0] // rows, rows, x.shape[1] // columns, columns)
    scales = blocks.abs().amax((1, 3), keepdim=True).clamp_min(1e-12) / torch.finfo(_FP8).max
    return (blocks / scales).to(_FP8).view(x.shape), scales[:, 0, :, 0].contiguous()


def _column_major(x: Tensor) -> Tensor:
    return x.T.contiguous().T


def _block_scaled(a: Tensor, b: Tensor, b_is_a_weight: bool) -> Callable[[], Tensor]:
    """Returns a function that computes `a @ b.T` in FP8.

    A weight has a scale for each 128 x 128 values, and anything else for each 1 x 128.
    """
    (a8, a_scales), (b8, b_scales) = _quantised(a, 1, _BLOCK), _quantised(b, _BLOCK if b_is_a_weight else 1, _BLOCK)
    a_kind = F.ScalingType.BlockWise1x128
    if b_is_a_weight:  # cuBLAS wants each row of these scales padded to a multiple of four
        b_scales = F.pad(b_scales, (0, -b_scales.shape[1] % 4), value=1).T
        b_kind = F.ScalingType.BlockWise128x128
    else:
        b_scales = _column_major(b_scales)
        b_kind = a_kind
    return partial(F.scaled_mm, a8, b8.T, _column_major(a_scales), a_kind, b_scales, b_kind, output_dtype=_BF16)


def _dense() -> Iterator[_Product]:
    rows, inputs, outputs = DENSE
    x, weight, d_out = _random(rows, inputs), _random(outputs, inputs), _random(rows, outputs)
    for direction, a, b in ((_FORWARD, x, weight), (_D_INPUT, d_out, weight.T), (_D_WEIGHT, d_out.T, x.T)):
        plain = partial(torch.mm, a, b.T)
        yield _Product("Dense, bf16", direction, plain, plain)
        yield _Product("Dense, FP8 with block scales", direction, _block_scaled(a, b, direction != _D_WEIGHT), plain)


class _Grouped:
    """The experts' grouped products, with the same number of rows for each expert.

    On Hopper, PyTorch's grouped product takes only a scale for each row.
    """

    def __init__(self) -> None:
        self.experts, self.rows, inputs, outputs = GROUPED
        self.x, self.d_out = (_random(self.experts * self.rows, width) for width in (inputs, outputs))
        weight = _random(self.experts, outputs, inputs)
        self.ends = torch.arange(1, self.experts + 1, dtype=torch.int32, device=device()) * self.rows
        self.by_rows = (_FORWARD, self.x, weight), (_D_INPUT, self.d_out, weight.mT)
        self.d_weight = partial(F.grouped_mm, self.d_out.T, self.x, offs=self.ends)

    def of_pytorch(self) -> Iterator[_Product]:
        scaled = partial(torch._scaled_grouped_mm, offs=self.ends, out_dtype=_BF16)
        bf16 = "Grouped, bf16"
        fp8 = "Grouped, FP8 with row scales"
        for direction, a, b in self.by_rows:
            plain = partial(F.grouped_mm, a, b.mT, offs=self.ends)
            (a8, a_scales), (b8, b_scales) = (_quantised(each, 1, a.shape[1]) for each in (a, b.flatten(0, 1)))
            run = partial(scaled, a8, b8.view(b.shape).mT, a_scales.view(-1), b_scales.view(self.experts, -1))
            yield _Product(bf16, direction, plain, plain)
            yield _Product(fp8, direction, run, plain)
            yield _Product(f"{fp8} and fast accumulation", direction, partial(run, use_fast_accum=True), plain)
        # Here the sum runs over an expert's rows, so there is a scale for each expert and channel.
        (a8, a_scales), (b8, b_scales) = (_quantised(each.T, 1, self.rows) for each in (self.d_out, self.x))
        run = partial(scaled, a8, b8.T, a_scales.T.flatten(), b_scales.T.flatten())
        yield _Product(bf16, _D_WEIGHT, self.d_weight, self.d_weight)
        yield _Product(fp8, _D_WEIGHT, run, self.d_weight)

    def of_deep_gemm(self) -> Iterator[_Product]:
        import deep_gemm

        def filling(out: Tensor, kernel: Callable[..., None], a: Any, b: Any, *others: Any, **options: Any) -> Tensor:
            kernel(a, b, out, *others, **options)
            return out

        def by_expert(x: Tensor) -> tuple[Tensor, Tensor]:
            """Returns each expert's [channels, rows] block in FP8, end to end, and their scales."""
            x8, scales = _quantised(x.T, 1, _BLOCK)
            return x8.view(-1, self.experts, self.rows).transpose(0, 1).flatten(), _column_major(scales)

        name = "Grouped, FP8 with block scales, by DeepGEMM"
        owners = torch.arange(self.experts, dtype=torch.int32, device=device()).repeat_interleave(self.rows)
        for direction, a, b in self.by_rows:
            (a8, a_scales), (b8, b_scales) = _quantised(a, 1, _BLOCK), _quantised(b.flatten(0, 1), _BLOCK, _BLOCK)
            sides = (a8, _column_major(a_scales)), (b8.view(b.shape), b_scales.unflatten(0, (self.experts, -1)))
            out = a.new_empty(len(a), b.shape[1])
            kernel = deep_gemm.m_grouped_fp8_gemm_nt_contiguous
            run = partial(filling, out, kernel, *sides, owners, disable_ue8m0_cast=True)
            yield _Product(name, direction, run, partial(F.grouped_mm, a, b.mT, offs=self.ends))
        # It adds to fp32 sums, and needs the counts on the host too.
        sums = torch.zeros_like(self.d_weight(), dtype=torch.float32)
        counts = [self.rows] * self.experts
        on_device = torch.full_like(self.ends, self.rows)
        kernel = deep_gemm.k_grouped_fp8_gemm_nt_contiguous
        run = partial(filling, sums, kernel, by_expert(self.d_out), by_expert(self.x), counts, on_device, sums)
        yield _Product(name, _D_WEIGHT, run, self.d_weight)


def _row(product: _Product, shape: tuple[int, ...], rounds: int) -> dict[str, Any]:
    difference = relative_error(product.run(), product.in_bf16())
    seconds = median_seconds(lambda: [product.run() for _ in range(_CALLS)], rounds) / _CALLS
    figures = {"ms": 1e3 * seconds, "tflops": 2 * torch.Size(shape).numel() / seconds / 1e12}
    row = {"benchmark": "product", "name": product.name, "overrides": [], "direction": product.direction}
    return row | figures | {"relative_difference": difference}


def _measure(rounds: int) -> dict[str, Any]:
    rows = [_row(product, DENSE, rounds) for product in _dense()]
    grouped = _Grouped()
    rows += [_row(product, GROUPED, rounds) for product in grouped.of_pytorch()]
    if not importlib.util.find_spec("deep_gemm"):
        return {"machine": machine(), "rows": rows, "deep_gemm": "not measured: it is not installed."}
    return {"machine": machine(), "rows": rows + [_row(each, GROUPED, rounds) for each in grouped.of_deep_gemm()]}


def bench(_name: str, rounds: int) -> dict[str, Any]:
    if not has_gpu():
        raise UserError("This benchmark times a GPU's FP8 products, and there is no GPU here. Try `bench experts`.")
    return launch(partial(_measure, rounds), 1)
