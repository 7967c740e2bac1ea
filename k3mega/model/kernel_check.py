"""Runs the kernels that this machine would train with against their plain references, gradients too.

Kernels are tuned by shape, and a miscompiled variant may show at one shape only. So each runs at training's own size.
The last few rows are documents of their own: only they get a gradient, and only they go through the reference.
"""

import socket
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from k3mega.config.curriculum import Phase
from k3mega.config.errors import RankError
from k3mega.config.model import ModelConfig
from k3mega.config.schema import Fp8Recipe
from k3mega.model.builder import Leaves
from k3mega.model.kda_core import KdaWeights, reference_kda_core
from k3mega.model.specs import choose_leaves
from k3mega.parallel.packing import unsplit_packing
from k3mega.runtime.backend import Backend
from k3mega.runtime.console import say
from k3mega.runtime.process import device
from k3mega_kernels.attention import reference as attention
from k3mega_kernels.attention.spans import Spans
from k3mega_kernels.attn_res import reference as attn_res
from k3mega_kernels.attn_res.bank import Bank
from k3mega_kernels.glu import reference as glu
from k3mega_kernels.grouped_gemm import grouped_linear
from k3mega_kernels.rms_norm import reference as rms_norm

_DOCUMENTS = (9, 1, 70)  # the last one crosses a chunk of 64
_ROWS = sum(_DOCUMENTS)
# Relative to a tensor's norm. GPUs round the inputs of fla's fp32 products to 10 bits.
_TOLERANCE = {"cpu": {torch.float32: 1e-4, torch.bfloat16: 3e-2}, "cuda": {torch.float32: 1e-2, torch.bfloat16: 3e-2}}


@dataclass(frozen=True)
class Case:
    name: str
    fast: Callable[..., Tensor]
    reference: Callable[..., Tensor]
    rows: list[Tensor]
    """Inputs with a row for each token. The weights follow them as arguments."""
    weights: list[Tensor]


@dataclass(frozen=True)
class Finding:
    name: str
    error: float
    """The worst over the output and the gradients."""
    tolerance: float
    least: float = 0.0

    @property
    def passed(self) -> bool:
        return self.least <= self.error <= self.tolerance

    def __str__(self) -> str:
        allowed = f"{self.least:g} to {self.tolerance:g}" if self.least else f"{self.tolerance:g}"
        return f"{self.name}: {'ok' if self.passed else 'WRONG'}, error {self.error:.1e}, allowed {allowed}"


def relative_error(actual: Tensor, expected: Tensor) -> float:
    error = (actual.double() - expected.double()).norm() / expected.double().norm().clamp(min=1e-30)
    return error.nan_to_num(torch.inf).item()


def _results(function: Callable[..., Tensor], rows: list[Tensor], weights: list[Tensor]) -> list[Tensor]:
    inputs = [tensor.detach().requires_grad_() for tensor in (*rows, *weights)]
    out = function(*inputs)[-_ROWS:]
    direction = torch.randn(out.shape, generator=torch.Generator().manual_seed(0)).bfloat16().to(out)
    gradients = torch.autograd.grad(out, inputs, direction, materialize_grads=True)
    return [out.detach(), *(gradient[-_ROWS:] for gradient in gradients[: len(rows)]), *gradients[len(rows) :]]


def worst_error(case: Case) -> float:
    actual = _results(case.fast, case.rows, case.weights)
    expected = _results(case.reference, [x[-_ROWS:].float() for x in case.rows], [x.float() for x in case.weights])
    return max(map(relative_error, actual, expected))


class _Cases:
    def __init__(self, model: ModelConfig, leaves: Leaves, dtype: torch.dtype, tokens: int, tp: int) -> None:
        self.model, self.leaves, self.dtype, self.tp = model, leaves, dtype, tp
        self.tokens = max(tokens, 2 * _ROWS)
        self._generator = torch.Generator(device()).manual_seed(0)

    def random(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.randn(shape, dtype=dtype or self.dtype, device=device(), generator=self._generator)

    def packing(self, like: Tensor) -> Any:
        # Short documents come first, so that the check's cost is linear in the tokens.
        earlier = np.diff([*range(0, len(like) - _ROWS, 8192), len(like) - _ROWS]).astype(int)
        return unsplit_packing(np.array([*earlier, *_DOCUMENTS]), device())

    def __iter__(self) -> Iterator[Case]:
        model, layers = self.model, self.model.all_layers
        if not all(map(model.is_mla, layers)):
            yield self.kda()
        if any(map(model.is_mla, layers)):
            yield from self.mla()
        if model.attn_res_block:
            yield self.depth_mix()
        yield from self.feed_forward()

    def kda(self) -> Case:
        kda, tokens = self.model.kda, self.tokens
        heads = kda.heads // self.tp
        channels = heads * kda.head_dim

        def bound(core: Callable[..., Tensor]) -> Callable[..., Tensor]:
            def run(qkv: Tensor, decay: Tensor, beta: Tensor, gate: Tensor, *tensors: Any) -> Tensor:
                weights = KdaWeights._make([*tensors, kda.gate_lower_bound, self.model.norm_eps])
                return core(qkv, decay, beta, gate, weights, self.packing(qkv))

            return run

        rows = [self.random(tokens, width) for width in (3 * channels, channels, heads, channels)]
        shapes = [(3 * channels, kda.conv_width), (heads,), (channels,), (kda.head_dim,)]
        conv, a_log, dt_bias, gain = (self.random(*shape, dtype=torch.float32) for shape in shapes)
        # Decay that is mostly slow, since fast decay would hide a wrong state.
        weights = [0.5 * conv, 0.2 * a_log, 2 * dt_bias - 4, gain]
        return Case("KDA", bound(self.leaves.kda_core), bound(reference_kda_core), rows, weights)

    def mla(self) -> Iterator[Case]:
        mla, heads = self.model.mla, self.model.mla.heads // self.tp
        scale = mla.query_dim**-0.5
        rows = [self.random(self.tokens, heads, width) for width in (mla.query_dim, mla.query_dim, mla.value_dim)]

        def bound(kernel: Callable[..., Tensor]) -> Callable[..., Tensor]:
            return lambda q, k, v: kernel(q, k, v, self.packing(q).query_deal.spans, scale)

        yield Case("attention", bound(self.leaves.attention), bound(attention.attention), rows, [])

        def later_piece(kernel: Callable[..., Tensor]) -> Callable[..., Tensor]:
            """As context parallelism deals them: fewer queries than keys."""
            spans = Spans((3, 30), (_DOCUMENTS[0], _ROWS - _DOCUMENTS[0]), device())
            return lambda q, k, v: kernel(q[:33], k, v, spans, scale)

        short = [x[-_ROWS:] for x in rows]
        fast, slow = later_piece(self.leaves.attention), later_piece(attention.attention)
        yield Case("attention to earlier keys", fast, slow, short, [])

        def largest(q: Tensor, k: Tensor) -> Tensor:
            # It has no gradient, so a term of zero stands in for one.
            return self.leaves.max_logits(q, k, self.packing(q).query_deal.spans, scale, 0.1) + 0 * q.sum()

        def plain(q: Tensor, k: Tensor) -> Tensor:
            logits = attention.logits(q.detach(), k.detach(), self.packing(q).query_deal.spans, scale)
            return logits.amax((1, 2)).clamp(min=0.1) + 0 * q.sum()

        yield Case("largest logit", largest, plain, short[:2], [])

    def depth_mix(self) -> Case:
        hidden, eps = self.model.hidden_size, self.model.norm_eps

        def bound(empty_bank: Callable[[], Bank]) -> Callable[..., Tensor]:
            def run(first: Tensor, second: Tensor, running_sum: Tensor, query: Tensor, gain: Tensor) -> Tensor:
                bank = empty_bank().plus(first, second)
                return bank.mix_and_norm(bank.mix_and_norm(running_sum, query, gain, eps), -query, gain, eps)

            return run

        rows = [self.random(max(_ROWS, self.tokens // self.tp), hidden) for _ in range(3)]
        weights = [self.random(hidden, dtype=torch.float32) * hidden**-0.5, self.random(hidden)]
        return Case("AttnRes", bound(self.leaves.bank), bound(lambda: Bank(attn_res.mix_and_norm)), rows, weights)

    def feed_forward(self) -> Iterator[Case]:
        model, moe = self.model, self.model.moe
        caps, width = (model.activation.gate_cap, model.activation.up_cap), moe.latent_size or model.hidden_size

        def bound(kernel: Callable[..., Tensor], *constants: Any) -> Callable[..., Tensor]:
            return lambda *tensors: kernel(*tensors, *constants)

        rows = [4 * self.random(self.tokens, 2 * moe.expert_width), self.random(self.tokens, dtype=torch.float32)]
        yield Case("SiTU-GLU", bound(self.leaves.glu, *caps), bound(glu.glu, *caps), rows, [])

        rows, eps = [self.random(self.tokens, width)], model.norm_eps
        yield Case(
            "RMSNorm", bound(self.leaves.rms_norm, eps), bound(rms_norm.rms_norm, eps), rows, [self.random(width)]
        )

        def looped(x: Tensor, weight: Tensor) -> Tensor:
            return torch.cat([x[:-7] @ weight[0].T, x[-7:] @ weight[2].T])

        ends = torch.tensor([self.tokens - 7, self.tokens - 7, self.tokens], dtype=torch.int32, device=device())
        yield Case("grouped GEMM", bound(grouped_linear, ends), looped, rows, [self.random(3, moe.expert_width, width)])


def check_kernels(model: ModelConfig, backend: Backend, tokens: int, tp: int = 1) -> list[Finding]:
    """`tokens` are a micro-batch's on one context-parallel rank."""
    tolerance = _TOLERANCE[device().type][backend.dtype]
    cases = _Cases(model, choose_leaves(backend), backend.dtype, tokens, tp)
    findings = [Finding(case.name, worst_error(case), tolerance) for case in cases]
    return [*findings, check_fp8_gemm(backend.fp8)] if backend.fp8 else findings


def check_fp8_gemm(recipe: Fp8Recipe) -> Finding:
    """FP8 has three bits of mantissa. A product that errs no more than bf16's did not run in it."""
    from k3mega.model.te_leaves import fp8_linear

    generator = torch.Generator().manual_seed(0)
    x, weight = (torch.randn(size, 1024, generator=generator).to(device(), torch.bfloat16) for size in (256, 512))
    case = Case(f"{recipe} FP8 GEMM", partial(fp8_linear, recipe=recipe), F.linear, [x], [weight])
    return Finding(case.name, worst_error(case), tolerance=0.12, least=0.01)


def check_kernels_before_training(model: ModelConfig, phase: Phase, backend: Backend) -> None:
    layout = phase.layout
    say("Compiling the kernels and checking each against its reference.")
    findings = check_kernels(model, backend, layout.micro_batch_size * phase.seq_len // layout.cp, layout.tp)
    if wrong := [f"  {finding}" for finding in findings if not finding.passed]:
        place = f"Rank {dist.get_rank()} on {socket.gethostname()} computes wrong results:"
        fix = "Run `k3mega doctor` there, and try another Triton or driver. kernels.check=false trains regardless."
        raise RankError("\n".join([place, *wrong, fix]))
