"""Tensors in megatron-core's distributed checkpoint format.

Each is stored whole under `<kind>/<Moonshot's name>`, whichever ranks held its blocks. The kind is `weights`,
in fp32, or the name of an optimiser's state.
"""

from collections.abc import Iterable
from pathlib import Path

from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing.mapping import ShardedTensor
from torch import Tensor

from k3mega.model.shards import Box

WEIGHTS = "weights"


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


def save_tensors(path: Path, boxes: Iterable[tuple[str, Box]]) -> None:
    """Every rank calls it, with its own blocks."""
    first_copies = ((kind, box) for kind, box in boxes if box.is_first_copy)
    # megatron-core's check handles only regular grids. PyTorch checks that the blocks cover each tensor.
    dist_checkpointing.save(_sharded(first_copies), str(path), validate_access_integrity=False)


def load_tensors(path: Path, boxes: Iterable[tuple[str, Box]]) -> None:
    """Fills the blocks in place. Every rank calls it."""
    dist_checkpointing.load(_sharded(boxes), str(path), validate_access_integrity=False)


class CheckpointWeights:
    """The weights alone, with the interface of `HuggingFaceWeights`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.set_aside: list[str] = []

    def shapes(self) -> dict[str, tuple[int, ...]]:
        stored = dist_checkpointing.load_tensors_metadata(str(self.folder))
        prefix = f"{WEIGHTS}/"
        return {
            key.removeprefix(prefix): tuple(entry.global_shape)
            for key, entry in stored.items()
            if key.startswith(prefix)
        }

    def fits(self, name: str, stored: tuple[int, ...], wanted: tuple[int, ...]) -> bool:
        return stored == wanted

    def read_into(self, boxes: Iterable[Box]) -> None:
        load_tensors(self.folder, ((WEIGHTS, box) for box in boxes))

    def as_stored(self, name: str, values: Tensor) -> tuple[str, Tensor]:
        return name, values
