"""Cases for the kernels that autograd does not see into: routing, moving rows, and the loss."""

from collections.abc import Callable, Iterator
from functools import partial
from types import ModuleType

import torch
from torch import Tensor

from k3mega.config.model import MoeConfig
from k3mega.job.kernel_checks.case import ROWS, Case, Inputs
from k3mega.model.builder import Leaves
from k3mega_kernels.cross_entropy import reference as cross_entropy
from k3mega_kernels.fp8_rows import reference as fp8_rows
from k3mega_kernels.routing.reference import Histogram, Routes, choose
from k3mega_kernels.rows.reference import sum_rows


def _case(
    name: str, run: Callable[..., Tensor], kernels: tuple[object, object], rows: Tensor, *weights: Tensor
) -> Case:
    fast, reference = (torch.no_grad()(partial(run, kernel)) for kernel in kernels)
    return Case(name, fast, reference, [rows], list(weights))


def routing_cases(moe: MoeConfig, leaves: Leaves, random: Inputs, tokens: int) -> Iterator[Case]:
    def scores(kernel: Callable[..., Routes], logits: Tensor, bias: Tensor) -> Tensor:
        """Unlike the experts' numbers, they do not depend on how a tie is broken."""
        return (logits.sigmoid() + bias).gather(1, kernel(logits, bias, moe.top_k, None).experts)

    def counts(kernel: Callable[..., Routes], logits: Tensor, bias: Tensor) -> Tensor:
        return kernel(logits, bias, moe.top_k, None).counts[None]

    def quantiles(kernel: Callable[..., Routes], logits: Tensor, bias: Tensor) -> Tensor:
        bins = logits.new_zeros(moe.experts, moe.quantile_bins, dtype=torch.int32)
        kernel(logits, bias, moe.top_k, Histogram(bins, torch.stack([bias.min() - 1, bias.max() + 1])))
        return bins.cumsum(1)[None]

    kernels = leaves.choose_experts, choose
    logits, bias = random(tokens, moe.experts, dtype=torch.float32), random(moe.experts, dtype=torch.float32) / 10
    yield _case("routing", scores, kernels, logits, bias)
    for run in [counts, *[quantiles] * (moe.balancing == "quantile")]:
        yield _case("routing", run, kernels, logits[:ROWS], bias)


def row_cases(leaves: Leaves, random: Inputs, tokens: int, top_k: int, width: int, quantises: bool) -> Iterator[Case]:
    def summed(kernel: Callable[..., Tensor], keys: Tensor, x: Tensor) -> Tensor:
        return kernel(x, (keys.float().abs() * 20).int() % len(x) - 1)

    def rounded(module: ModuleType, x: Tensor) -> Tensor:
        return module.dequantise(module.quantise(x), width, x.dtype)

    yield _case("sums of rows", summed, (leaves.sum_rows, sum_rows), random(tokens, top_k), random(ROWS, width))
    if quantises:
        yield _case("FP8 rows", rounded, (leaves.fp8_rows, fp8_rows), random(tokens, width))


def loss_cases(leaves: Leaves, random: Inputs, words: int, is_split: bool) -> Iterator[Case]:
    def gradient(module: ModuleType, logits: Tensor) -> Tensor:
        columns = torch.arange(ROWS, device=logits.device) * words // (ROWS - 1)  # the last is another rank's
        weights, logits = (columns % 3).float(), logits.clone()
        module.into_gradient(logits, columns, weights, module.log_sums(logits) + 0.5 if is_split else None)
        return logits

    for run in (gradient, lambda module, logits: module.log_sums(logits)):
        yield _case("cross-entropy", run, (leaves.cross_entropy, cross_entropy), 4 * random(ROWS, words))
