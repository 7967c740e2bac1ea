"""Strict stand-ins for what Transformer Engine computes. Its own modules still take the calls and hold the FP8 state.

They compute exactly, with no rounding to FP8, so that results can be held to a tight tolerance. They keep the real
kernels' demands and side effects: aligned shapes, a cached copy of each FP8 weight, gradients added to `main_grad`.
"""

from dataclasses import dataclass
from itertools import pairwise

import torch
import torch.nn.functional as F
import transformer_engine.pytorch as te
from megatron.core.optimizer import clip_grads, optimizer
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region as gather
from megatron.core.tensor_parallel import reduce_scatter_to_sequence_parallel_region as scatter
from megatron.core.transformer.moe import moe_utils
from transformer_engine.pytorch.attention.dot_product_attention import backends, utils
from transformer_engine.pytorch.module import base, fp8_padding, fp8_unpadding, grouped_linear, linear
from transformer_engine.pytorch.utils import assert_dim_for_fp8_exec

from k3mega.model import recompute
from k3mega_kernels.attention import reference
from k3mega_kernels.attention.spans import Spans
from k3mega_kernels.rms_norm.reference import rms_norm
from tests.support.interpreter import look_like_cuda_to


@dataclass(frozen=True)
class Call:
    weight: str
    recipe: str | None
    replayed: bool


calls = []


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, used, fused, overwrite):
        ctx.save_for_backward(x, used)
        ctx.weight, ctx.fused, ctx.overwrite = weight, fused, overwrite
        return x @ used.T

    @staticmethod
    def backward(ctx, d_out):
        x, used = ctx.saved_tensors
        d_weight = d_out.T.float() @ x.float()
        if ctx.fused:
            ctx.weight.main_grad.mul_(not ctx.overwrite).add_(d_weight)
            ctx.weight.grad_added_to_main_grad = True
            d_weight = torch.full_like(d_weight, torch.nan)  # the real one is uninitialised
        return d_out @ used, d_weight.to(used.dtype), None, None, None


def _product(x, weight, fp8, cached, is_first_microbatch, fused):
    """Returns the result, and a new copy of the weight if one was made."""
    assert x.dtype == weight.dtype
    assert fp8 == te.fp8.FP8GlobalStateManager.is_fp8_enabled()
    recipe = type(te.fp8.FP8GlobalStateManager.get_fp8_recipe()).__name__ if fp8 else None
    shards = getattr(weight, "k3_shards", ())  # the doctor's loose weight has none
    calls.extend(Call(shard.weight.name, recipe, recompute.is_replaying()) for shard in shards)
    used, fresh = weight.detach(), None
    if fp8:
        assert_dim_for_fp8_exec(x, weight)
        assert len(x) % 16 == 0, "the weight's gradient sums over the rows"
        if cached is None or is_first_microbatch is not False:
            fresh = used.clone()
        used = cached if fresh is None else fresh
    return _Product.apply(x, weight, used, fused, bool(is_first_microbatch)), fresh


def _linear(weight, x, bias, args, _is_grad_enabled):
    assert bias is None
    assert args.sequence_parallel == (args.parallel_mode is not None)
    if args.parallel_mode == "column":
        x = gather(x, group=args.tp_group)
    out, fresh = _product(
        x, weight, args.fp8, args.weight_workspace, args.is_first_microbatch, args.fuse_wgrad_accumulation
    )
    if args.ub_name is not None:
        travelling = x if args.parallel_mode == "column" else out
        assert base.get_ub(f"{args.ub_name}_fprop", args.fp8).shape == list(travelling.shape)
        assert "Block" not in type(args.input_quantizer).__name__, "Userbuffers cannot carry blockwise FP8"
    return scatter(out, group=args.tp_group) if args.parallel_mode == "row" else out, fresh


def _grouped_linear(x, counts, settings, _out, _d_x, *weights):
    is_first_microbatch, fp8, fused, cached = (settings[index] for index in (1, 2, 11, 16))
    pieces = zip(x.split(counts.tolist()), weights, cached, strict=False)
    results = [_product(rows, weight, fp8, copy, is_first_microbatch, fused) for rows, weight, copy in pieces]
    return torch.cat([out for out, _ in results]), [fresh for _, fresh in results]


def _pad(x, settings):
    assert x.is_contiguous() and x.dim() == 2
    counts, padded, _ = settings
    return torch.cat(
        [F.pad(rows, (0, 0, 0, size - len(rows))) for rows, size in zip(x.split(counts), padded, strict=True)]
    )


def _unpad(x, settings):
    counts, padded, _ = settings
    return torch.cat([rows[:count] for rows, count in zip(x.split(padded), counts, strict=True)])


def _attention(self, q, k, v, *, cu_seqlens_q, cu_seqlens_kv, max_seqlen_q, max_seqlen_kv, attn_mask_type, **others):
    queries, keys = (tuple(b - a for a, b in pairwise(x.tolist())) for x in (cu_seqlens_q, cu_seqlens_kv))
    assert (max_seqlen_q, max_seqlen_kv) == (max(queries), max(keys))
    assert attn_mask_type == "padding_causal_bottom_right" or (attn_mask_type == "padding_causal" and queries == keys)
    assert others["qkv_layout"] == "thd_thd_thd"
    assert not others["fp8"] and not self.attention_dropout
    assert self.training or not torch.is_grad_enabled(), "the real one saves nothing for backward otherwise"
    return reference.attention(q, k, v, Spans(queries, keys, q.device), self.softmax_scale).flatten(1)


class _Buffer:
    def __init__(self, shape, dtype, *_, **__):
        self.shape, self.dtype = shape, dtype

    def is_fp8_ubuf(self):
        return self.dtype == torch.uint8


def _function(forward):
    """In the place of an autograd function, which Transformer Engine also calls with no context."""
    return type("StandIn", (), {"apply": forward, "forward": lambda _context, *args: forward(*args)})


def install():
    look_like_cuda_to("transformer_engine.")
    linear._linear_eager = _linear
    grouped_linear._GroupedLinear = _function(_grouped_linear)
    fp8_padding._Fp8Padding, fp8_unpadding._Fp8Unpadding = _function(_pad), _function(_unpad)
    te.RMSNorm.forward = lambda self, x: rms_norm(x, self.weight, self.eps)
    backends.FusedAttention.forward = _attention
    utils.get_attention_backend = lambda _: (False, None, True, 1, False, [False, True, False])
    base.tex.CommOverlap = base.tex.CommOverlapP2P = _Buffer
    base.tex.CommOverlapHelper = lambda *_: None
    base.tex.ubuf_built_with_mpi = lambda: False
    base.tex.get_stream_priority_range = lambda: (0, -1)
    # What megatron-core itself takes from Transformer Engine goes back to its PyTorch versions.
    moe_utils.te_general_gemm = None
    from megatron.core import optimizer as optimizers
    from megatron.core.optimizer import distrib_optimizer
    from megatron.core.utils import local_multi_tensor_applier, local_multi_tensor_scale

    optimizers.USING_PYTORCH_OPTIMIZER = True
    distrib_optimizer.Adam = torch.optim.AdamW
    for module in (clip_grads, optimizer):
        module.multi_tensor_applier, module.multi_tensor_scale_impl = (
            local_multi_tensor_applier,
            local_multi_tensor_scale,
        )
