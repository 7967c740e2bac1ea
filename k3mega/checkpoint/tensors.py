"""Tensors in megatron-core's distributed checkpoint format.

Each is stored whole under `<kind>/<Moonshot's name>`, whichever ranks held its blocks. The kind is `weights`,
in fp32, or the name of an optimiser's state.
"""

from collections.abc import Iterable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch.distributed.checkpoint as dcp
from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing.core import CheckpointingConfig, save_config
from megatron.core.dist_checkpointing.mapping import ShardedTensor
from megatron.core.dist_checkpointing.strategies.torch import (
    MCoreSavePlanner,
    TorchDistLoadShardedStrategy,
    TorchDistSaveShardedStrategy,
    _replace_state_dict_keys_with_sharded_keys,
    mcore_to_pyt_state_dict,
)
from torch.distributed import ProcessGroup
from torch.distributed.checkpoint import FileSystemWriter

from k3mega.base.errors import UserError
from k3mega.checkpoint.metadata import WEIGHTS, tensor_shapes
from k3mega.model.shards import Box

__all__ = ["WEIGHTS", "load_tensors", "save_tensors"]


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


class _OnOwnGroup(TorchDistSaveShardedStrategy):
    """megatron-core's own saves use training's process group, or else need nvidia-resiliency-ext."""

    def __init__(self, group: ProcessGroup) -> None:
        super().__init__()
        self._group = group

    def async_save(self, sharded: Any, folder: str) -> Any:
        """The caller is already in the background."""
        tensors = mcore_to_pyt_state_dict(_replace_state_dict_keys_with_sharded_keys(sharded, True)[0], False)
        planner = MCoreSavePlanner(
            dedup_replicated_tensors=False, flatten_state_dict=False, flatten_sharded_tensors=False
        )
        writer = _Writer(folder, per_thread_copy_ahead=0)
        dcp.save(tensors, storage_writer=writer, planner=planner, process_group=self._group)
        if self._group.rank() == 0:
            save_config(CheckpointingConfig(self.backend, self.version), folder)
        return SimpleNamespace(finalize_fns=[])


def save_tensors(path: Path, boxes: Iterable[tuple[str, Box]], group: ProcessGroup) -> None:
    """Every rank calls it, with the blocks of which it has the first copy. It uses no group but `group`."""
    # megatron-core's check handles only regular grids. PyTorch checks that the blocks cover each tensor.
    dist_checkpointing.save(
        _sharded(boxes), str(path), _OnOwnGroup(group), validate_access_integrity=False, async_sharded_save=True
    )


def load_tensors(path: Path, boxes: Iterable[tuple[str, Box]]) -> None:
    """Fills the blocks in place. Every rank calls it."""
    sharded, stored = _sharded(boxes), tensor_shapes(path)
    if missing := [entry.key for entry in sharded.values() if entry.key not in stored]:
        raise UserError(f"{path} has no tensor {missing[0]}. Use a checkpoint of this model and optimiser.")
    # `dist_checkpointing.load` would also unpickle the checkpoint's common state.
    TorchDistLoadShardedStrategy().load(sharded, path)
