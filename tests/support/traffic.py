"""Counts what a rank hands to the collectives, at PyTorch's dispatcher."""

from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

# For each operation, which argument is its input.
_INPUTS = {"send": 0, "allreduce_": 0, "alltoall_base_": 1, "_allgather_base_": 1, "_reduce_scatter_base_": 1}
_INPUTS |= {"broadcast_": 0, "allreduce_coalesced_": 0}
_GROUPS = ("ep_across", "ep_within", "tp", "cp", "ep", "pp", "dp_cp", "expt_dp", "embd")


@dataclass(frozen=True)
class Transfer:
    operation: str
    group: str
    shape: tuple
    bytes: int
    is_values: bool
    """Floats, or the bytes that tokens are packed into."""
    leaving_bytes: int
    """Of an all-to-all, those for other ranks."""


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
            sends = group.size() > 1 and (operation != "broadcast_" or args[2] == group.rank())
            for x in tree_leaves(args[_INPUTS.get(operation, 1)]) if sends else []:
                if isinstance(x, torch.Tensor):
                    own = x[: args[4][group.rank()]].nbytes if operation == "alltoall_base_" and args[4] else 0
                    is_values = x.is_floating_point() or x.dtype == torch.uint8
                    self.transfers.append(
                        Transfer(operation, name, tuple(x.shape), x.nbytes, is_values, x.nbytes - own)
                    )
        return function(*args, **(kwargs or {}))
