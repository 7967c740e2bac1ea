"""megatron-core's process groups for a layout."""

from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.process_groups_config import ProcessGroupCollection
from torch.distributed import ProcessGroup

from k3mega.config.layout import Layout
from k3mega.runtime.process import device
from k3mega.runtime.timeouts import group_timeout


def _split_by_node(layout: Layout, groups: Any) -> tuple[ProcessGroup, ProcessGroup]:
    """Of this rank's expert-parallel group: those with its place in other nodes, and those in its own node."""
    near, alone = layout.ep_in_node, groups.expt_tp
    if near in (1, layout.ep):
        return (groups.ep, alone) if near == 1 else (alone, groups.ep)
    ranks = np.arange(layout.ranks).reshape(-1, layout.ep // near, near)
    across, within = (
        dist.new_subgroups_by_enumeration(members.reshape(-1, members.shape[-1]).tolist(), group_timeout())[0]
        for members in (ranks.swapaxes(1, 2), ranks)
    )
    return across, within


def make_groups(layout: Layout) -> ProcessGroupCollection:
    """Replaces any earlier groups. Experts are never split by tp: they fold over tp x cp x dp instead."""
    parallel_state.destroy_model_parallel()
    groups = parallel_state.initialize_model_parallel(
        tensor_model_parallel_size=layout.tp,
        pipeline_model_parallel_size=layout.pp,
        virtual_pipeline_model_parallel_size=layout.vpp if layout.vpp > 1 else None,
        context_parallel_size=layout.cp,
        expert_model_parallel_size=layout.ep,
        expert_tensor_parallel_size=1,
        create_gloo_process_groups=False,
        distributed_timeout_minutes=int(group_timeout().total_seconds()) // 60,
    )
    groups.ep_across, groups.ep_within = _split_by_node(layout, groups)
    # NCCL opens a group on its first use, which must involve all its ranks. A pipeline's first send does not.
    dist.all_reduce(torch.zeros((), device=device()), group=groups.pp)
    return groups
