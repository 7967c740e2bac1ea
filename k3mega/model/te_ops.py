"""The `te` back end's linears, norms, experts and attention, from Transformer Engine.

Each module opens the FP8 context around its own product. No stack, schedule or recomputation can then lose it.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
import transformer_engine.pytorch as te
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from transformer_engine.common import recipe
from transformer_engine.pytorch.module.base import destroy_ub

from k3mega.config.schema import Fp8Recipe
from k3mega.model.builder import Builder, LinearSpec
from k3mega.model.ffn import bind_glu
from k3mega.model.megatron_config import K3TransformerConfig
from k3mega.model.saved import saved_tensors
from k3mega.model.shards import shards_of
from k3mega.model_description.weight import Weight
from k3mega.runtime.timeouts import group_timeout
from k3mega.utils.errors import UserError
from k3mega_kernels.attention.spans import Spans

# What `megatron_config` asks for. megatron-core sets these only once it builds a model, and the checks come first.
os.environ.update(NVTE_FLASH_ATTN="0", NVTE_FUSED_ATTN="1", NVTE_UNFUSED_ATTN="0")


@cache
def fp8_recipe(name: Fp8Recipe) -> Any:
    """Returns Transformer Engine's recipe of this name.

    Neither recipe keeps a history of scales, so checkpoints need no FP8 state.
    """
    if name == "blockwise":
        return recipe.Float8BlockScaling(fp8_format=recipe.Format.E4M3)
    return recipe.Float8CurrentScaling(fp8_format=recipe.Format.HYBRID)


def _quantised_again(quantiser: Any, weight: Tensor) -> Tensor:
    quantiser = quantiser.copy()
    quantiser.internal = False
    return quantiser(weight.detach())


class Product:
    """A mixin that gives Transformer Engine's linears their own FP8 context, and manages their weights' FP8 copies."""

    k3_recipe: Any
    k3_group: ProcessGroup
    k3_keeps_weight: bool
    fp8: bool
    _fp8_workspaces: dict[str, Any]
    parameters: Callable[[], Iterator[Tensor]]
    get_parameter: Callable[[str], Tensor]

    @staticmethod
    def arguments(config: K3TransformerConfig) -> dict[str, Any]:
        """Returns the constructor's arguments that both kinds of linear share."""
        return {
            "bias": False,
            "init_method": lambda weight: weight,  # `model.init` fills them
            "params_dtype": config.params_dtype,
            "device": torch.get_default_device(),
            "fuse_wgrad_accumulation": True,
        }

    def multiply(self, forward: Callable[..., Tensor], *inputs: Any) -> Tensor:
        """Calls Transformer Engine's `forward` in this module's FP8 context, and checks the precision that it used."""
        with te.autocast(self.k3_recipe is not None, recipe=self.k3_recipe, amax_reduction_group=self.k3_group):
            # With True, backward would overwrite the gradient that other chunks have already added. With False it
            # adds, and the FP8 copy of the weight stays until `weights_changed`.
            out = forward(*inputs, is_first_microbatch=False)
        if not self.k3_keeps_weight:
            # Autograd saves other wrappers of the same data.
            remakes = {
                id(copy.get_data_tensors()[0]): partial(_quantised_again, copy._quantizer, self.get_parameter(name))
                for name, copy in self._fp8_workspaces.items()
            }
            saved_tensors.forget(lambda saved: remakes.get(id(saved.get_data_tensors()[0])))  # type: ignore[attr-defined]
            self.weights_changed()
        if self.fp8 != (self.k3_recipe is not None):
            name = shards_of(next(self.parameters()))[0].weight.name
            raise RuntimeError(
                f"Transformer Engine ran {name} with fp8={self.fp8}, against the list in config.weights."
            )
        return out

    def weights_changed(self) -> None:
        """Drops the weights' FP8 copies."""
        self._fp8_workspaces.clear()


class Linear(Product, te.Linear):
    """A dense linear, which tensor parallelism may split."""

    def __init__(self, spec: LinearSpec, config: K3TransformerConfig, group: ProcessGroup) -> None:
        arguments = self.arguments(config)
        if spec.split and group.size() > 1:
            arguments |= {"parallel_mode": spec.split, "sequence_parallel": True, "tp_group": group}
            arguments["tp_size"] = group.size()
            # The buffers are [tokens, hidden], and all are FP8 or none is.
            travelling = spec.inputs if spec.split == "column" else spec.outputs
            if config.k3_tp_overlap and travelling == config.hidden_size and spec.fp8 == bool(config.k3_fp8):
                arguments |= dict.fromkeys(("ub_overlap_ag", "ub_overlap_rs"), True)
                # These sum the input's gradient inside the weight's product. For a frozen weight nothing would sum it.
                arguments |= dict.fromkeys(("ub_bulk_dgrad", "ub_bulk_wgrad"), spec.is_trained)
                arguments["ub_name"] = "qkv" if spec.split == "column" else "proj"
        super().__init__(spec.inputs, spec.outputs, **arguments)
        self.k3_recipe = fp8_recipe(config.k3_fp8) if config.k3_fp8 and spec.fp8 else None
        self.k3_group = group
        self.k3_keeps_weight = config.k3_layout.keep_fp8_weights

    def forward(self, x: Tensor) -> Tensor:
        return self.multiply(super().forward, x)


class GroupedLinear(Product, te.GroupedLinear):
    """One projection of all of this rank's routed experts, as a grouped product."""

    def __init__(self, make: Builder, by_expert: tuple[list[Weight], ...]) -> None:
        config = make.config
        first = by_expert[0]
        inputs, outputs = first[0].shape[1], sum(weight.shape[0] for weight in first)
        super().__init__(len(by_expert), inputs, outputs, **self.arguments(config))
        self.k3_recipe = fp8_recipe(config.k3_fp8) if config.k3_fp8 and make.is_fp8(first) else None
        self.k3_group = make.groups.expt_tp
        self.k3_keeps_weight = config.k3_layout.keep_fp8_weights
        for index, weights in enumerate(by_expert):
            make.declare_experts(self.get_parameter(f"weight{index}"), weights)

    def forward(self, x: Tensor, counts: list[int]) -> Tensor:
        return self.multiply(super().forward, x, counts)


class GroupedExperts(nn.Module):
    """This rank's routed experts on Transformer Engine, with the interface of `local_ops.GroupedExperts`."""

    def __init__(self, make: Builder, numbers: range) -> None:
        super().__init__()
        each = map(make.expert_weights, numbers)
        self.gate_up, self.down = (GroupedLinear(make, by_expert) for by_expert in zip(*each, strict=True))
        self.glu = bind_glu(make)
        self.down.save_original_input = make.config.k3_layout.recomputes("glu")  # and not a copy in FP8

    def forward(self, tokens: Tensor, counts: Tensor, weights: Tensor) -> Tensor:
        """Runs each row through its expert, and scales it by the router's weight.

        In FP8 each count is a multiple of 16. The rows that fill it up are zeros, which add to no gradient.
        """
        rows = counts.tolist()
        return self.down(self.glu(self.gate_up(tokens, rows), weights), rows)


def norm(width: int, eps: float, dtype: torch.dtype) -> nn.Module:
    return te.RMSNorm(width, eps, dtype=dtype, device=torch.get_default_device())


@cache
def _attention_module(heads: int, key_dim: int, value_dim: int, scale: float) -> nn.Module:
    """Returns the attention module for these sizes. It has no weights, so layers share it."""
    return te.DotProductAttention(heads, (key_dim, value_dim), qkv_format="thd", softmax_scale=scale)


def attention(q: Tensor, k: Tensor, v: Tensor, spans: Spans, scale: float) -> Tensor:
    """Computes `reference.attention` on Transformer Engine's fused kernel."""
    module = _attention_module(q.shape[1], q.shape[2], v.shape[2], scale).train(torch.is_grad_enabled())
    whole_documents = spans.query_lengths == spans.key_lengths
    out = module(
        # It refuses a slice that starts inside its storage, even a contiguous one.
        *(x.clone(memory_format=torch.contiguous_format) if x.storage_offset() else x.contiguous() for x in (q, k, v)),
        cu_seqlens_q=spans.bucketed_offsets[0],
        cu_seqlens_kv=spans.bucketed_offsets[1],
        max_seqlen_q=max(spans.query_lengths),
        max_seqlen_kv=max(spans.key_lengths),
        attn_mask_type="padding_causal" if whole_documents else "padding_causal_bottom_right",
        pad_between_seqs=False,
    )
    return out.view(len(q), *v.shape[1:])


def set_up_tp_overlap(config: K3TransformerConfig, tokens: int) -> None:
    """Makes the buffers through which GEMMs exchange micro-batches of exactly `tokens`. Every rank calls it."""
    destroy_ub()  # an earlier phase's, for which this one may have no room
    if not config.k3_tp_overlap:
        return
    # Its kernels stop waiting for a late rank after 110 s, and go on with whatever the buffer holds.
    os.environ.setdefault("UB_TIMEOUT", str(int(group_timeout().total_seconds())))
    mode = te.UserBufferQuantizationMode.FP8 if config.k3_fp8 else te.UserBufferQuantizationMode.NONE
    try:
        te.initialize_ub(
            [tokens, config.hidden_size],
            config.tensor_model_parallel_size,
            quantization_modes=[mode],
            dtype=config.params_dtype,
            bootstrap_backend="nccl",
        )
    except RuntimeError as error:
        raise UserError(f"Tensor-parallel overlap cannot start: {error}\nSet parallel.tp_overlap=false.") from None


@contextmanager
def without_tp_overlap(model: nn.Module) -> Iterator[None]:
    """Turns tensor-parallel overlap off inside the block, for forward passes of another size than the buffers'."""
    linears = [each for each in model.modules() if isinstance(each, Linear)]
    before = [(each.ub_overlap_ag_fprop, each.ub_overlap_rs_fprop) for each in linears]
    for each in linears:
        each.ub_overlap_ag_fprop = each.ub_overlap_rs_fprop = False
    try:
        yield
    finally:
        for each, flags in zip(linears, before, strict=True):
            each.ub_overlap_ag_fprop, each.ub_overlap_rs_fprop = flags
