"""How a K3 module asks for its leaves, without knowing the back end or the layout."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Literal, Self

import torch
from megatron.core.process_groups_config import ProcessGroupCollection
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from k3mega.config.fp8 import is_fp8
from k3mega.model.megatron_config import K3TransformerConfig
from k3mega.model.shards import Weight, declare, local_shape
from k3mega_kernels.attn_res.bank import Bank
from k3mega_kernels.routing.reference import Routes


@dataclass(frozen=True)
class LinearSpec:
    inputs: int
    outputs: int
    split: Literal["column", "row"] | None
    """`column` gathers the sequence over tp and gives this rank's outputs. `row` takes this rank's inputs, and
    scatters the summed result along the sequence. None keeps the whole weight on each rank."""
    fp8: bool


@dataclass(frozen=True)
class Leaves:
    """Everything that differs between back ends and devices. `specs` fills it in."""

    linear: Callable[[LinearSpec, K3TransformerConfig, ProcessGroup], nn.Module]
    experts: Callable[..., nn.Module]
    norm: Callable[[int, float, torch.dtype], nn.Module]
    rms_norm: Callable[[Tensor, Tensor, float], Tensor]
    bank: Callable[[], Bank]
    glu: Callable[..., Tensor]
    attention: Callable[..., Tensor]
    pads_values: bool
    """Whether `attention` copies values that are narrower than the keys."""
    max_logits: Callable[..., Tensor]
    kda_core: Callable[..., Tensor]
    choose_experts: Callable[..., Routes]
    sum_rows: Callable[..., Tensor]
    fp8_rows: ModuleType
    cross_entropy: ModuleType


@dataclass(frozen=True)
class Builder:
    """Makes leaves under one name prefix. Weights are given at their whole size, as [outputs, inputs]."""

    config: K3TransformerConfig
    leaves: Leaves
    groups: ProcessGroupCollection
    prefix: str

    def within(self, name: str) -> Self:
        return replace(self, prefix=f"{self.prefix}.{name}")

    def column(self, *weights: Weight) -> nn.Module:
        """Several weights become one linear, whose outputs stand side by side."""
        return self._linear(weights, "column")

    def row(self, weight: Weight) -> nn.Module:
        return self._linear([weight], "row")

    def replicated(self, *weights: Weight) -> nn.Module:
        return self._linear(weights, None)

    def norm(self, name: str, width: int, eps: float | None = None) -> nn.Module:
        norm = self.leaves.norm(width, eps or self.config.k3.norm_eps, self.config.params_dtype)
        self.declare(norm.get_parameter("weight"), Weight(f"{name}.weight", (width,), init="ones"))
        return norm

    def gain(self, name: str, width: int) -> nn.Parameter:
        return self.parameter(Weight(f"{name}.weight", (width,), init="ones"))

    def parameter(self, *weights: Weight, fp32: bool = False) -> nn.Parameter:
        dtype = torch.float32 if fp32 else self.config.params_dtype
        tensor = nn.Parameter(torch.empty(local_shape(weights, self.groups.tp), dtype=dtype))
        self.declare(tensor, *weights)
        return tensor

    def declare(self, tensor: Tensor, *weights: Weight) -> None:
        declare(tensor, self._named(weights), self.groups.tp)

    def declare_experts(self, tensor: Tensor, *weights: Weight) -> None:
        declare(tensor, self._named(weights), self.groups.expt_tp)
        vars(tensor)["allreduce"] = False  # megatron-core's mark for the experts' process groups

    def _named(self, weights: Sequence[Weight]) -> list[Weight]:
        return [replace(weight, name=f"{self.prefix}.{weight.name}") for weight in weights]

    def is_fp8(self, *weights: Weight) -> bool:
        """Weights that share a product must agree."""
        (answer,) = {bool(self.config.k3_fp8) and is_fp8(self.config.k3, each.name) for each in self._named(weights)}
        return answer

    def _linear(self, weights: Sequence[Weight], split: Literal["column", "row"] | None) -> nn.Module:
        outputs, inputs = sum(weight.shape[0] for weight in weights), weights[0].shape[1]
        linear = self.leaves.linear(
            LinearSpec(inputs, outputs, split, self.is_fp8(*weights)), self.config, self.groups.tp
        )
        axis = {"column": 0, "row": 1, None: None}[split]
        self.declare(linear.get_parameter("weight"), *(replace(weight, split=axis) for weight in weights))
        return linear


def matrix(name: str, outputs: int, inputs: int, head_rows: tuple[int, ...] = ()) -> Weight:
    return Weight(f"{name}.weight", (outputs, inputs), head_rows=head_rows)


def expert_weights(number: int, inner: int, width: int) -> tuple[list[Weight], list[Weight]]:
    """A routed expert's gate and up projections, and its down projection."""
    gate_up = [matrix(f"{number}.{name}", inner, width) for name in ("w1", "w3")]
    return gate_up, [matrix(f"{number}.w2", width, inner)]
