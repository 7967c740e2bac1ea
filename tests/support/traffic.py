"""Counts what a rank hands to the collectives, at PyTorch's dispatcher."""

from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

# For each operation, which argument is its input.
_INPUTS = {"send": 0, "allreduce_": 0, "alltoall_base_": 1, "_allgather_base_": 1, "_reduce_scatter_base_": 1}
_GROUPS = ("tp", "cp", "ep", "pp", "dp_cp", "expt_dp", "embd")


@dataclass(frozen=True)
class Transfer:
    operation: str
    group: str
    shape: tuple
    bytes: int
    is_float: bool


class Traffic(TorchDispatchMode):
    def __init__(self, groups):
        super().__init__()
        self.names = {getattr(groups, name).group_name: name for name in _GROUPS if getattr(groups, name)}
        self.transfers = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        namespace, _, operation = function.name().partition("::")
        if namespace == "c10d" and operation not in ("recv_", "barrier"):
            group = dist.ProcessGroup.unbox(next(arg for arg in args if isinstance(arg, torch.ScriptObject)))
            name = self.names.get(group.group_name, "other")
            for tensor in tree_leaves(args[_INPUTS.get(operation, 1)]) if group.size() > 1 else []:
                if isinstance(tensor, torch.Tensor):
                    self.transfers.append(
                        Transfer(operation, name, tuple(tensor.shape), tensor.nbytes, tensor.is_floating_point())
                    )
        return function(*args, **(kwargs or {}))
