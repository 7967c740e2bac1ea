"""How a K3 module asks for its leaves, without knowing the back end or the layout."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from megatron.core.process_groups_config import ProcessGroupCollection
from torch import Tensor, nn

from k3mega.model.megatron_config import K3TransformerConfig
from k3mega.model.shards import Weight, declare, local_shape

LinearBuilder = Callable[[int, int, K3TransformerConfig, ProcessGroupCollection], nn.Module]


@dataclass(frozen=True)
class Leaves:
    """Everything that differs between back ends and devices. `specs` fills it in."""

    column_linear: LinearBuilder
    """Gathers the sequence over tp, and gives this rank's outputs."""
    row_linear: LinearBuilder
    """Takes this rank's inputs, and scatters the summed result along the sequence."""
    replicated_linear: LinearBuilder
    experts: Callable[..., nn.Module]
    rms_norm: Callable[[Tensor, Tensor, float], Tensor]
    mix_and_norm: Callable[..., Tensor]
    glu: Callable[..., Tensor]
    attention: Callable[..., Tensor]
    kda_core: Callable[..., Tensor]


class RMSNorm(nn.Module):
    def __init__(self, weight: nn.Parameter, eps: float, kernel: Callable[..., Tensor]) -> None:
        super().__init__()
        self.weight = weight
        self.eps = eps
        self.kernel = kernel

    def forward(self, x: Tensor) -> Tensor:
        return self.kernel(x, self.weight, self.eps)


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
        return self._linear(self.leaves.column_linear, weights, split=0)

    def row(self, weight: Weight) -> nn.Module:
        return self._linear(self.leaves.row_linear, [weight], split=1)

    def replicated(self, *weights: Weight) -> nn.Module:
        return self._linear(self.leaves.replicated_linear, weights, split=None)

    def norm(self, name: str, width: int, eps: float | None = None) -> RMSNorm:
        return RMSNorm(self.gain(name, width), eps or self.config.k3.norm_eps, self.leaves.rms_norm)

    def gain(self, name: str, width: int) -> nn.Parameter:
        return self.parameter(Weight(f"{name}.weight", (width,), init="ones"))

    def parameter(self, *weights: Weight, fp32: bool = False) -> nn.Parameter:
        dtype = torch.float32 if fp32 else self.config.params_dtype
        tensor = nn.Parameter(torch.empty(local_shape(weights, self.groups.tp), dtype=dtype))
        self.declare(tensor, *weights)
        return tensor

    def declare(self, tensor: Tensor, *weights: Weight) -> None:
        declare(
            tensor,
            [replace(weight, name=f"{self.prefix}.{weight.name}") for weight in weights],
            self.groups.tp,
        )

    def _linear(self, build: LinearBuilder, weights: Sequence[Weight], split: int | None) -> nn.Module:
        outputs, inputs = sum(weight.shape[0] for weight in weights), weights[0].shape[1]
        linear = build(inputs, outputs, self.config, self.groups)
        self.declare(linear.get_parameter("weight"), *(replace(weight, split=split) for weight in weights))
        return linear


def matrix(name: str, outputs: int, inputs: int, head_rows: tuple[int, ...] = ()) -> Weight:
    return Weight(f"{name}.weight", (outputs, inputs), head_rows=head_rows)
