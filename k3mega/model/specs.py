"""The one place that picks the modules and the kernels of a back end."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from megatron.core.transformer.multi_token_prediction import (
    MultiTokenPredictionBlock,
    MultiTokenPredictionBlockSubmodules,
)
from megatron.core.transformer.spec_utils import ModuleSpec
from torch import Tensor, nn

from k3mega.config.model import ModelConfig
from k3mega.model import fp8_ops, local_ops
from k3mega.model.aligned_linear import aligned_linear
from k3mega.model.attn_res import DepthAttention, PlainResidual
from k3mega.model.builder import BackendOps
from k3mega.model.ffn import FeedForward
from k3mega.model.latent_moe import LatentMoE
from k3mega.model.mixers.kda.cached import KdaKernels, delta_chunks
from k3mega.model.mixers.kda.core import torch_kda_core
from k3mega.model.mtp import MultiTokenPrediction
from k3mega.model.stack import AttnResStack, StackSubmodules
from k3mega.model.tuned_experts import TunedExperts
from k3mega.model_description.fp8 import ALIGNMENT
from k3mega.model_description.lora_qat import NO_LORA_QAT, LoraAndQat
from k3mega.runtime.backend import Backend
from k3mega.runtime.process import has_gpu
from k3mega_kernels.attention import flash
from k3mega_kernels.attention.max_logit import max_logits
from k3mega_kernels.attn_res.bank import Bank
from k3mega_kernels.cross_entropy import reference as cross_entropy
from k3mega_kernels.decode_experts.eager import ExpertRows
from k3mega_kernels.fp8_gemm import reference as fp8_gemm
from k3mega_kernels.fp8_gemm.with_deep_gemm import DeepGemms
from k3mega_kernels.fp8_rows import BLOCK
from k3mega_kernels.fp8_rows import reference as fp8_rows
from k3mega_kernels.glu.eager import glu
from k3mega_kernels.mxfp4 import reference as mxfp4
from k3mega_kernels.paged import eager as paged
from k3mega_kernels.permutation import reference as permutation
from k3mega_kernels.rms_norm.eager import rms_norm
from k3mega_kernels.routing.reference import choose, weigh
from k3mega_kernels.rows.reference import sum_rows
from k3mega_kernels.sampling import eager as eager_sampling
from k3mega_kernels.sampling.reference import sample
from k3mega_kernels.sparse_attention import eager as sparse_attention


def _fused_rms_norm(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    return F.rms_norm(x, gain.shape, gain, eps)


def choose_ops(backend: Backend, model: ModelConfig, lora_qat: LoraAndQat = NO_LORA_QAT) -> BackendOps:
    """Picks the modules and kernels for a back end. Each step replaces some of those of the step before.

    The steps import their kernels late, since Triton, fla and Transformer Engine are slow to load or absent.
    """
    ops = _pytorch_ops(backend)
    if backend.gpu_kernels:
        ops = _with_gpu_kernels(ops, backend, model)
    if backend.name == "te":
        ops = _with_transformer_engine(ops, backend)
    if backend.experimental:
        ops = _with_experimental(ops, backend)
    if backend.fp8 or "dispatch" in backend.quantised:
        ops = replace(ops, expert_rows=None)  # decoding must round the tokens and the weights as training does
    return replace(ops, experts=TunedExperts) if lora_qat.changes_experts else ops


def _pytorch_ops(backend: Backend) -> BackendOps:
    """Returns the modules and kernels that need only PyTorch, and that run on any device."""
    ops = BackendOps(
        linear=local_ops.linear,
        experts=local_ops.GroupedExperts,
        norm=partial(local_ops.RMSNorm, rms_norm),
        rms_norm=rms_norm,
        bank=Bank,
        glu=glu,
        attention=flash.cpu_attention,
        pads_values=True,
        max_logits=max_logits,
        kda_core=torch_kda_core,
        cached_kda=KdaKernels(paged.delta_steps, delta_chunks),
        paged_attention=paged.attention,
        choose_experts=choose,
        weigh_experts=weigh,
        permutation=permutation,
        sum_rows=sum_rows,
        fp8_rows=fp8_rows,
        fp8_gemm=fp8_gemm,
        mxfp4=mxfp4,
        cross_entropy=cross_entropy,
        sparse_attention=sparse_attention,
        sample=eager_sampling.sample,
        expert_rows=ExpertRows,
    )
    if has_gpu():
        ops = replace(
            ops,
            expert_rows=None,
            sample=sample,
            norm=partial(local_ops.RMSNorm, _fused_rms_norm),
            rms_norm=_fused_rms_norm,
            attention=flash.cuda_attention_fp32 if backend.dtype == torch.float32 else flash.cuda_attention,
        )
    return ops


def _with_gpu_kernels(ops: BackendOps, backend: Backend, model: ModelConfig) -> BackendOps:
    """Swaps in the Triton kernels and fla's."""
    from k3mega.model.mixers.kda import cached_fla
    from k3mega.model.mixers.kda.core_fla import fla_kda_core
    from k3mega_kernels.attention import fused as hopper
    from k3mega_kernels.attention import fused_max_logit
    from k3mega_kernels.attn_res import with_fla
    from k3mega_kernels.attn_res.fused import FusedBank
    from k3mega_kernels.cross_entropy import fused as fused_cross_entropy
    from k3mega_kernels.fp8_gemm import fused as fused_fp8_gemm
    from k3mega_kernels.fp8_rows import fused as fused_fp8_rows
    from k3mega_kernels.glu import fused
    from k3mega_kernels.mxfp4 import fused as fused_mxfp4
    from k3mega_kernels.paged import fused as fused_paged
    from k3mega_kernels.routing import fused as routing
    from k3mega_kernels.rows import fused as rows

    ops = replace(
        ops,
        bank=partial(Bank, with_fla.mix_and_norm) if backend.attn_res == "fla" else FusedBank,
        glu=fused.glu,
        max_logits=fused_max_logit.max_logits,
        kda_core=fla_kda_core,
        cached_kda=KdaKernels(cached_fla.delta_steps, cached_fla.delta_chunks),
        paged_attention=fused_paged.attention,
        expert_rows=None,
        choose_experts=routing.choose,
        sum_rows=rows.sum_rows,
        fp8_rows=fused_fp8_rows,
        fp8_gemm=fused_fp8_gemm,
        mxfp4=fused_mxfp4,
        cross_entropy=fused_cross_entropy,
    )
    is_hopper = has_gpu() and torch.cuda.get_device_capability()[0] == 9
    if is_hopper and backend.dtype == torch.bfloat16 and model.mla.fits_hopper_attention:
        ops = replace(ops, attention=hopper.attention, pads_values=False)
    return ops


def _with_transformer_engine(ops: BackendOps, backend: Backend) -> BackendOps:
    """Swaps in Transformer Engine's linears, norms, attention and experts."""
    from k3mega.model import te_ops as te

    return replace(
        ops,
        linear=te.Linear,
        norm=te.norm,
        attention=te.attention,
        pads_values=False,
        experts=te.GroupedExperts,
        expert_rows=None,
        expert_row_multiple=ALIGNMENT if backend.fp8 else 1,
    )


def fp8_expert_kernels(ops: BackendOps, backend: Backend) -> fp8_ops.Kernels:
    """Returns the kernels of the experimental FP8 experts."""
    return DeepGemms(ops.fp8_gemm) if backend.deep_gemm else ops.fp8_gemm


def fp8_linear_kernels(ops: BackendOps, backend: Backend) -> fp8_ops.Kernels:
    """Returns the kernels of the experimental FP8 linears. On the `te` back end their GEMMs are that library's."""
    if backend.name == "local":
        return ops.fp8_gemm
    from k3mega.model.te_gemms import TeGemms

    return TeGemms(ops.fp8_gemm)


def _with_experimental(ops: BackendOps, backend: Backend) -> BackendOps:
    """Swaps in all that `kernels.experimental=true` turns on. The experts are k3mega's own in both back ends."""
    experts: Callable[..., nn.Module] = local_ops.GroupedExperts
    if backend.fp8:
        experts = partial(fp8_ops.GroupedExperts, fp8_expert_kernels(ops, backend))
    ops = replace(ops, experts=experts, expert_row_multiple=BLOCK if backend.deep_gemm else 1)
    if backend.fp8:
        ops = replace(ops, linear=partial(fp8_ops.linear, fp8_linear_kernels(ops, backend)))
    elif backend.name == "local":
        ops = replace(ops, linear=local_ops.experimental_linear)
    if not backend.gpu_kernels:
        return ops

    from k3mega.model.mixers.kda.core_fused import fused_kda_core
    from k3mega.model.mixers.kda.delta_rules import on_cudnn, on_fla
    from k3mega.model.mixers.mla.long_attention import attention_by_length, long_attention
    from k3mega_kernels.attention import fused as hopper
    from k3mega_kernels.attn_res.whole_site import WholeSiteBank
    from k3mega_kernels.cross_entropy import one_read
    from k3mega_kernels.decode_experts import fused as fused_experts
    from k3mega_kernels.paged import fused as fused_paged
    from k3mega_kernels.paged import fused_kda
    from k3mega_kernels.permutation import fused as fused_permutation
    from k3mega_kernels.routing import fused as routing
    from k3mega_kernels.routing import fused_weights
    from k3mega_kernels.sampling import fused as fused_sampling
    from k3mega_kernels.sparse_attention import fused as fused_sparse_attention

    kda_core = partial(fused_kda_core, library=on_cudnn if backend.cudnn_kda else on_fla)
    if ops.attention is hopper.attention:
        ops = replace(ops, attention=partial(attention_by_length, hopper.attention), long_attention=long_attention)
    return replace(
        ops,
        linear=partial(aligned_linear, ops.linear),
        bank=ops.bank if backend.attn_res == "fla" else WholeSiteBank,
        kda_core=kda_core,
        recomputed_kda_core=partial(kda_core, is_recomputed=True),
        has_kda_graphs=not backend.cudnn_kda,  # cuDNN's core has fewer launches than the graphs have copies
        weigh_experts=fused_weights.weigh,
        permutation=fused_permutation,
        cross_entropy=one_read,
        cached_kda=ops.cached_kda._replace(whole_steps=fused_kda.kda_steps),
        paged_attention=partial(fused_paged.attention, joins_in_one_launch=True),
        route=routing.route,
        expert_rows=fused_experts.ExpertRows,
        sample=fused_sampling.sample,
        sparse_attention=fused_sparse_attention,
    )


def stack_spec(model: ModelConfig, ops: BackendOps) -> ModuleSpec:
    """Returns the spec from which megatron-core builds a stage's layers and the MTP layer."""
    backbone = StackSubmodules(
        ops=ops,
        reader=ModuleSpec(DepthAttention if model.attn_res_block else PlainResidual),
        dense=ModuleSpec(FeedForward),
        moe=ModuleSpec(LatentMoE),
    )
    mtp = ModuleSpec(MultiTokenPrediction, submodules=replace(backbone, reader=ModuleSpec(PlainResidual)))
    mtp_block = ModuleSpec(MultiTokenPredictionBlock, submodules=MultiTokenPredictionBlockSubmodules([mtp]))
    return ModuleSpec(AttnResStack, submodules=replace(backbone, mtp_block_spec=mtp_block))
