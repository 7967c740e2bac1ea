"""megatron-core's process groups for a layout."""

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.process_groups_config import ProcessGroupCollection

from k3mega.config.layout import Layout
from k3mega.runtime.process import device
from k3mega.runtime.timeouts import group_timeout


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
    # NCCL opens a group on its first use, which must involve all its ranks. A pipeline's first send does not.
    dist.all_reduce(torch.zeros((), device=device()), group=groups.pp)
    return groups
