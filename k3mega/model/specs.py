"""The one place that picks classes and kernels."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from megatron.core.transformer.multi_token_prediction import (
    MultiTokenPredictionBlock,
    MultiTokenPredictionBlockSubmodules,
)
from megatron.core.transformer.spec_utils import ModuleSpec
from torch import Tensor

from k3mega.config.model import ModelConfig
from k3mega.model import local_leaves
from k3mega.model.attn_res import DepthAttention, PlainResidual
from k3mega.model.builder import Leaves
from k3mega.model.ffn import FeedForward
from k3mega.model.kda import KimiDeltaAttention
from k3mega.model.kda_core import torch_kda_core
from k3mega.model.latent_moe import LatentMoE
from k3mega.model.mla import GatedLatentAttention
from k3mega.model.mtp import MultiTokenPrediction
from k3mega.model.stack import AttnResStack, StackSubmodules
from k3mega_kernels.attention import flash
from k3mega_kernels.attn_res.eager import mix_and_norm
from k3mega_kernels.glu.eager import glu
from k3mega_kernels.rms_norm.eager import rms_norm


def _fused_rms_norm(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    return F.rms_norm(x, gain.shape, gain, eps)


def choose_leaves(device: torch.device, dtype: torch.dtype) -> Leaves:
    leaves = Leaves(
        column_linear=local_leaves.ColumnLinear,
        row_linear=local_leaves.RowLinear,
        replicated_linear=local_leaves.replicated_linear,
        experts=local_leaves.GroupedExperts,
        rms_norm=rms_norm,
        mix_and_norm=mix_and_norm,
        glu=glu,
        attention=flash.cpu_attention,
        kda_core=torch_kda_core,
    )
    if device.type != "cuda":
        return leaves
    from k3mega.model.kda_fla import fla_kda_core  # importing fla needs a GPU driver

    attention = flash.cuda_attention_fp32 if dtype == torch.float32 else flash.cuda_attention
    return replace(leaves, rms_norm=_fused_rms_norm, attention=attention, kda_core=fla_kda_core)


def stack_spec(model: ModelConfig, leaves: Leaves) -> ModuleSpec:
    backbone = StackSubmodules(
        leaves=leaves,
        reader=ModuleSpec(DepthAttention if model.attn_res_block else PlainResidual),
        kda=ModuleSpec(KimiDeltaAttention),
        mla=ModuleSpec(GatedLatentAttention),
        dense=ModuleSpec(FeedForward, params={"width": model.dense_width}),
        moe=ModuleSpec(LatentMoE),
    )
    mtp = ModuleSpec(MultiTokenPrediction, submodules=replace(backbone, reader=ModuleSpec(PlainResidual)))
    mtp_block = ModuleSpec(MultiTokenPredictionBlock, submodules=MultiTokenPredictionBlockSubmodules([mtp]))
    return ModuleSpec(AttnResStack, submodules=replace(backbone, mtp_block_spec=mtp_block))
