"""Imports megatron-core 0.21.0, mending what is broken on GPU as well as on CPU."""

import importlib
import logging
import sys
import warnings
from typing import Any

import torch


def import_megatron() -> None:
    # megatron-core takes Muon for missing unless it can import this module, which 0.3.0 has under another name.
    soap = importlib.import_module("emerging_optimizers.soap.soap")
    sys.modules.setdefault("emerging_optimizers.legacy_soap", soap)
    logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)
    with warnings.catch_warnings():
        # These warn of optional packages that are absent, and of features that k3mega does not use.
        warnings.simplefilter("ignore")
        importlib.import_module("megatron.core.models.hybrid.hybrid_model")
        importlib.import_module("megatron.core.models.gpt.experimental_attention_variant_module_specs")
        importlib.import_module("megatron.core.models.mimo.model.base")
        clip_grads: Any = importlib.import_module("megatron.core.optimizer.clip_grads")
    if clip_grads.l2_norm_impl.__name__ == "local_multi_tensor_l2_norm":
        clip_grads.l2_norm_impl = _l2_norm


def _l2_norm(_chunk: int, _flag: Any, tensor_lists: list[list[torch.Tensor]], *_: Any) -> tuple[Any, None]:
    """Without apex or Transformer Engine, megatron-core's version waits for the device once for each tensor."""
    return torch.nn.utils.get_total_norm(tensor_lists[0]).reshape(1), None


def skip_lone_collectives(ddp: Any) -> None:
    """megatron-core's DDP reduces and gathers even within a group of one, where gloo copies every buffer."""
    for group, buckets in (
        (ddp.dp_cp_group, ddp.bucket_groups),
        (ddp.expt_dp_group, ddp.expert_parallel_bucket_groups),
    ):
        for bucket in buckets if group.size() == 1 else []:
            bucket.start_grad_sync = bucket.finish_grad_sync = bucket.start_param_sync = lambda *_, **__: None
