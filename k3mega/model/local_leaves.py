"""The `local` back end's linears and experts: PyTorch alone, on CPU or GPU."""

from typing import Any

import torch
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from torch import Tensor, nn

from k3mega.model.builder import Builder, matrix
from k3mega.model.ffn import bind_glu
from k3mega.model.megatron_config import K3TransformerConfig
from k3mega.model.shards import Weight, declare
from k3mega_kernels.grouped_gemm import grouped_linear


def _arguments(config: K3TransformerConfig, groups: ProcessGroupCollection) -> dict[str, Any]:
    return {
        "config": config,
        "init_method": None,
        "bias": False,
        "skip_bias_add": True,
        "tp_group": groups.tp,
    }


class ColumnLinear(ColumnParallelLinear):
    def __init__(self, inputs: int, outputs: int, config: K3TransformerConfig, groups: ProcessGroupCollection) -> None:
        super().__init__(inputs, outputs, **_arguments(config, groups))

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x)[0]


class RowLinear(RowParallelLinear):
    def __init__(self, inputs: int, outputs: int, config: K3TransformerConfig, groups: ProcessGroupCollection) -> None:
        super().__init__(inputs, outputs, input_is_parallel=True, **_arguments(config, groups))

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x)[0]


def replicated_linear(
    inputs: int, outputs: int, config: K3TransformerConfig, _groups: ProcessGroupCollection
) -> nn.Linear:
    linear = nn.Linear(inputs, outputs, bias=False, dtype=config.params_dtype, device="meta")
    return linear.to_empty(device=torch.get_default_device())


class GroupedExperts(nn.Module):
    """This rank's routed experts, as two grouped matrix products.

    The weights are 2-D, with the experts stacked along the rows, as megatron-core's Muon needs.
    """

    def __init__(self, make: Builder, numbers: range, width: int) -> None:
        super().__init__()
        inner = make.config.k3.moe.expert_width
        self.count = len(numbers)
        self.glu = bind_glu(make)

        def stacked(weights: list[Weight]) -> nn.Parameter:
            shape = (sum(weight.shape[0] for weight in weights), weights[0].shape[1])
            parameter = nn.Parameter(torch.empty(shape, dtype=make.config.params_dtype))
            declare(parameter, weights, make.groups.expt_tp)
            vars(parameter)["allreduce"] = False  # megatron-core's mark for the experts' process groups
            return parameter

        names = [f"{make.prefix}.{number}" for number in numbers]
        self.gate_up = stacked([matrix(f"{name}.{w}", inner, width) for name in names for w in ("w1", "w3")])
        self.down = stacked([matrix(f"{name}.w2", width, inner) for name in names])

    def forward(self, tokens: Tensor, counts: Tensor, weights: Tensor) -> Tensor:
        """tokens: [N, width], sorted by expert. counts: [experts]. weights: [N], the router's."""
        ends = counts.cumsum(0, dtype=torch.int32).to(tokens.device, non_blocking=True)
        hidden = self.glu(grouped_linear(tokens, self.gate_up.unflatten(0, (self.count, -1)), ends), weights)
        return grouped_linear(hidden, self.down.unflatten(0, (self.count, -1)), ends)
