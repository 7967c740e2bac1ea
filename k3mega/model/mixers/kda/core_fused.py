"""KDA's core as one autograd function, which `kernels.experimental=true` turns on.

It takes fewer launches and less of the host's time than `core_fla`:

- One kernel of ours does all that comes before the delta rule: three convolutions, two L2 norms and beta's sigmoid.
- It calls a library's launch functions directly, and not through autograd functions or a checkpoint. `delta_rules` has
  those calls, for fla and for cuDNN.
- When the core is recomputed on fla, the replay hands its chunk states to the backward pass. Through `core_fla` they
  are computed three times: in forward, in the replay, and again in fla's backward.

Under context parallelism `core_fla` runs instead, since only fla's kernels fetch what precedes a rank's first token.
Shapes: T tokens, H heads on this rank, K channels in a head.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from fla.modules.norm.fused_norm_gate import layer_norm_gated_bwd, layer_norm_gated_fwd
from torch import Tensor

from k3mega.config.model import L2_EPS
from k3mega.model.mixers.kda.core import KdaWeights
from k3mega.model.mixers.kda.core_fla import fla_kda_core
from k3mega.model.mixers.kda.delta_rules import DeltaRule, on_fla
from k3mega.model.saved import recompute
from k3mega.parallel.packing import Packing
from k3mega_kernels.short_conv.fused import delta_rule_inputs, delta_rule_inputs_backward


class Documents(NamedTuple):
    """Tells the kernels where a micro-batch's documents begin."""

    positions: Tensor
    """[T]: each token's place in its document."""
    delta_rule: DeltaRule


def forward_pass(
    rows: Sequence[Tensor], weights: KdaWeights, documents: Documents, backward_is_next: bool = False
) -> tuple[Tensor, list[Any]]:
    """Launches the core on `rows`, which are qkv, decay, beta and gate. Returns [T, H K], and what backward needs."""
    qkv, decay, beta, gate = rows
    tokens, width = qkv.shape[0], weights.output_gain.shape[0]
    decay = decay.contiguous().view(1, tokens, -1, width)
    gate = gate.contiguous().view(-1, width)
    q, k, v, beta = delta_rule_inputs(qkv, beta, weights.conv, documents.positions, L2_EPS)
    mixed, intermediates = documents.delta_rule.forward((q, k, v, decay, beta), weights, backward_is_next)
    mixed = mixed.view(-1, width)
    out, _, out_scales, _ = layer_norm_gated_fwd(
        mixed, gate, weights.output_gain, None, "sigmoid", weights.eps, is_rms_norm=True
    )
    return out.view(tokens, -1), [qkv, decay, gate, q, k, v, beta, mixed, out_scales, *intermediates]


def backward_pass(
    d_out: Tensor, saved: list[Any], weights: KdaWeights, documents: Documents, backward_is_next: bool = False
) -> tuple[Tensor, ...]:
    """Returns the gradients of the four rows and the four weights. It empties `saved`, to free each tensor early."""
    qkv, decay, gate, q, k, v, beta, mixed, out_scales, *intermediates = saved
    saved.clear()
    d_mixed, d_gate, d_gain, *_ = layer_norm_gated_bwd(
        d_out.contiguous().view(mixed.shape), mixed, gate, weights.output_gain, None, "sigmoid", weights.eps,
        rstd=out_scales, is_rms_norm=True,
    )  # fmt: skip
    del mixed, gate
    d_q, d_k, d_v, d_decay, d_beta, d_a_log, d_dt_bias = documents.delta_rule.backward(
        d_mixed.view(v.shape), (q, k, v, decay, beta), intermediates, weights, backward_is_next
    )
    del q, k, v, d_mixed, intermediates
    d_qkv, d_beta, d_conv = delta_rule_inputs_backward(
        (d_q, d_k, d_v, d_beta), qkv, beta, weights.conv, documents.positions, L2_EPS
    )
    return d_qkv, d_decay.view(d_out.shape), d_beta, d_gate.view(d_out.shape), d_conv, d_a_log, d_dt_bias, d_gain


def replay_and_backward(
    d_out: Tensor, rows: Sequence[Tensor], weights: KdaWeights, documents: Documents
) -> tuple[Tensor, ...]:
    """Runs the forward pass again, and then the backward pass. Returns what `backward_pass` does."""
    with recompute.replaying():
        saved = forward_pass(rows, weights, documents, backward_is_next=True)[1]
    return backward_pass(d_out, saved, weights, documents, backward_is_next=True)


class _Core(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, documents: Documents, is_recomputed: bool, constants: Any, *tensors: Tensor) -> Tensor:
        """Runs the core's forward pass.

        `tensors` are the four rows and the four weights. `constants` are the other fields of `KdaWeights`.
        """
        ctx.documents = documents
        ctx.is_recomputed = is_recomputed
        ctx.constants = constants
        rows = tensors[:4]
        weights = tensors[4:]
        out, saved = forward_pass(rows, KdaWeights._make([*weights, *constants]), documents)
        ctx.save_for_backward(*weights, *(rows if is_recomputed else saved))
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        saved = list(ctx.saved_tensors)
        weights = KdaWeights._make([*saved[:4], *ctx.constants])
        del saved[:4]
        gradients = replay_and_backward if ctx.is_recomputed else backward_pass
        return None, None, None, *gradients(d_out, saved, weights, ctx.documents)


def fused_kda_core(
    qkv: Tensor, decay: Tensor, beta: Tensor, gate: Tensor, weights: KdaWeights, packing: Packing,
    is_recomputed: bool = False, library: Callable[[Packing, KdaWeights], DeltaRule] = on_fla,
) -> Tensor:  # fmt: skip
    """Runs KDA's core as one autograd function, with the arguments and result of `torch_kda_core`.

    If it `is_recomputed`, it saves only its inputs for backward. `library` is `on_fla` or `on_cudnn`.
    """
    if packing.cp_group.size() > 1 or packing.forks:
        return recompute.run(fla_kda_core, qkv, decay, beta, gate, weights, packing, recompute=is_recomputed)
    documents = Documents(packing.positions, library(packing, weights))
    return _Core.apply(documents, is_recomputed, weights[4:], qkv, decay, beta, gate, *weights[:4])
