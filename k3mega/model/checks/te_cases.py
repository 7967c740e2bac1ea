"""What the `te` back end takes from Transformer Engine, apart from attention."""

from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F
import transformer_engine.pytorch as te
from megatron.core.transformer.moe.moe_utils import permute, sort_chunks_by_idxs, unpermute
from torch import Tensor, nn

from k3mega.config.fp8 import ALIGNMENT
from k3mega.config.model import ModelConfig
from k3mega.config.schema import Fp8Recipe
from k3mega.model import te_leaves
from k3mega.model.checks.case import Case, Inputs, three_experts
from k3mega.runtime.backend import Backend
from k3mega.runtime.process import device
from k3mega_kernels.rms_norm.reference import rms_norm


def _run(module: nn.Module, recipe: Fp8Recipe | None, weights: tuple[Tensor, ...], *inputs: object) -> Tensor:
    # For good, since backward reads them from the module again.
    module._parameters.update(zip([name for name, _ in module.named_parameters()], weights, strict=True))  # type: ignore[arg-type]
    with te.autocast(recipe is not None, recipe=recipe and te_leaves.fp8_recipe(recipe)):
        return module(*inputs)


def product_case(recipe: Fp8Recipe | None, random: Inputs) -> Case:
    linear = te.Linear(1024, 512, bias=False, params_dtype=random.dtype, device=device())

    def fast(x: Tensor, weight: Tensor) -> Tensor:
        return _run(linear, recipe, (weight,), x)

    name = f"{recipe} FP8 GEMM" if recipe else "TE GEMM"
    return Case(name, fast, F.linear, [random(256, 1024)], [random(512, 1024)], in_fp8=bool(recipe))


def _grouped_product_case(recipe: Fp8Recipe | None, random: Inputs, tokens: int, inputs: int, outputs: int) -> Case:
    """Three experts, of which the second gets no rows, and the others' need padding."""
    grouped = te.GroupedLinear(3, inputs, outputs, bias=False, params_dtype=random.dtype, device=device())
    pad, unpad = (kind(3, ALIGNMENT if recipe else 1) for kind in (te.Fp8Padding, te.Fp8Unpadding))
    counts = [tokens - 7, 0, 7]

    def fast(x: Tensor, weight: Tensor) -> Tensor:
        return unpad(_run(grouped, recipe, weight.unbind(), *pad(x, counts)), counts)

    name = f"{recipe} FP8 grouped GEMM" if recipe else "TE grouped GEMM"
    return Case(name, fast, three_experts, [random(tokens, inputs)], [random(3, outputs, inputs)], in_fp8=bool(recipe))


def _permutation_case(model: ModelConfig, random: Inputs, tokens: int) -> Case:
    """Tokens go to their experts' rows and back. Each expert multiplies by a number of its own."""
    moe, width = model.moe, model.moe.latent_size or model.hidden_size
    scores, factors = random(tokens, moe.experts, dtype=torch.float32), random(moe.experts, dtype=torch.float32)
    chosen = torch.zeros_like(scores, dtype=torch.bool).scatter(1, scores.topk(moe.top_k).indices, True)
    counts, backwards = chosen.sum(0), torch.arange(moe.experts, device=device()).flip(0)

    def fast(x: Tensor, weights: Tensor) -> Tensor:
        rows, row_weights, order, *_ = permute(x, chosen, weights, tokens * moe.top_k, fused=True)
        rows, row_weights = sort_chunks_by_idxs(rows, counts, backwards, row_weights, fused=True)
        scale = factors[backwards].repeat_interleave(counts[backwards], output_size=len(rows)) * row_weights
        rows, _ = sort_chunks_by_idxs(rows * scale[:, None].to(x), counts[backwards], backwards, fused=True)
        return unpermute(rows, order, x.shape, routing_map=chosen, fused=True)

    def reference(x: Tensor, weights: Tensor) -> Tensor:
        return x * ((weights * chosen[-len(x) :]) @ factors)[:, None]

    return Case("TE permutation", fast, reference, [random(tokens, width), scores.sigmoid()], [])


def te_cases(model: ModelConfig, backend: Backend, random: Inputs, tokens: int) -> Iterator[Case]:
    hidden, eps, moe = model.hidden_size, model.norm_eps, model.moe
    with device():
        norm = te_leaves.norm(hidden, eps, random.dtype)

    def normed(x: Tensor, gain: Tensor) -> Tensor:
        return _run(norm, None, (gain,), x)

    yield Case("TE RMSNorm", normed, partial(rms_norm, eps=eps), [random(tokens, hidden)], [random(hidden)])
    yield product_case(backend.fp8, random)
    yield _grouped_product_case(backend.fp8, random, tokens, moe.latent_size or hidden, 2 * moe.expert_width)
    if backend.fused_permutation:
        yield _permutation_case(model, random, tokens)
