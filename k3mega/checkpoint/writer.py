"""Writes tensors in megatron-core's distributed checkpoint format.

Each is stored whole under `<kind>/<Moonshot's name>`, whichever ranks held its blocks. The kind is `weights`,
in fp32, or the name of an optimiser's state.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp
from megatron.core.dist_checkpointing.core import CheckpointingConfig, save_config
from megatron.core.dist_checkpointing.mapping import ShardedObject, ShardedTensor
from megatron.core.dist_checkpointing.strategies.torch import (
    MCoreSavePlanner,
    _replace_state_dict_keys_with_sharded_keys,
    mcore_to_pyt_state_dict,
)
from torch.distributed import ProcessGroup
from torch.distributed.checkpoint import FileSystemWriter

from k3mega.model.shards import Box


def _sharded(boxes: Iterable[tuple[str, Box]]) -> dict[str, ShardedTensor]:
    return {
        str(index): ShardedTensor(
            key=f"{kind}/{box.name}",
            data=box.data,
            dtype=box.data.dtype,
            local_shape=tuple(box.data.shape),
            global_shape=box.whole_shape,
            global_offset=box.offset,
            axis_fragmentations=None,  # blocks may differ in size
        )
        for index, (kind, box) in enumerate(boxes)
    }


class _Writer(FileSystemWriter):
    def write_data(self, *args: Any) -> Any:
        try:
            return super().write_data(*args)
        except RuntimeError as error:
            # torch.save hides the disk's error behind one of its own, and only the outer one reaches other ranks.
            raise error.__context__ or error from None


def save_tensors(path: Path, boxes: Iterable[tuple[str, Box]], group: ProcessGroup) -> None:
    """Every rank calls it, with the blocks of which it has the first copy.

    It writes what megatron-core's `save` does. That one uses training's process group, and this only `group`.
    """
    common = ShardedObject("common_state", {}, global_shape=(1,), global_offset=(0,), replica_id=group.rank())
    by_key, *_ = _replace_state_dict_keys_with_sharded_keys(_sharded(boxes) | {common.key: common}, True)
    planner = MCoreSavePlanner(dedup_replicated_tensors=False, flatten_state_dict=False, flatten_sharded_tensors=False)
    writer = _Writer(path, per_thread_copy_ahead=0)
    dcp.save(mcore_to_pyt_state_dict(by_key, False), storage_writer=writer, planner=planner, process_group=group)
    if group.rank() == 0:
        save_config(CheckpointingConfig("torch_dist", 1), str(path))
