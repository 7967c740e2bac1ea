"""Reads blocks of a checkpoint's tensors. It needs no process group, so one process can stream them."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint import ChunkStorageMetadata, FileSystemReader, LoadPlan, ReadItem
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from k3mega.base.errors import UserError
from k3mega.checkpoint.metadata import WEIGHTS, read_metadata, tensor_shapes
from k3mega.checkpoint.verify import require_whole
from k3mega.model.shards import Box


class _Destinations(dict[int, Tensor]):
    """By the `id` of each read. It has the part of a load planner that PyTorch's reader calls."""

    def resolve_tensor(self, item: ReadItem) -> Tensor:
        block = (slice(at, at + size) for at, size in zip(item.dest_offsets, item.lengths, strict=True))
        return self[id(item)][tuple(block)]

    def commit_tensor(self, item: ReadItem, tensor: Tensor) -> None:
        """It was filled in place."""


def load_tensors(folder: Path, boxes: Iterable[tuple[str, Box]], metadata: Any = None) -> None:
    """Fills each block in place from the tensor of its kind and name. megatron-core's loader would unpickle freely."""
    metadata, reads, destinations = metadata or read_metadata(folder), [], _Destinations()
    for kind, box in boxes:
        key, block = f"{kind}/{box.name}", ChunkStorageMetadata(torch.Size(box.offset), box.data.shape)
        if getattr(entry := metadata.state_dict_metadata.get(key), "size", None) != box.whole_shape:
            raise UserError(
                f"{folder} has no tensor {key} of shape {list(box.whole_shape)}. "
                "Use a checkpoint of this model and optimiser."
            )
        for overlap in create_read_items_for_chunk_list(key, entry, [block]):
            reads.append(overlap)
            destinations[id(overlap)] = box.data
    reader: Any = FileSystemReader(folder)
    reader.set_up_storage_reader(metadata, is_coordinator=False)
    reader.read_data(LoadPlan(reads), destinations).wait()


class CheckpointWeights:
    """It has the interface of `HuggingFaceWeights`."""

    def __init__(self, folder: Path) -> None:
        require_whole(folder)
        self.folder, self._metadata = folder, read_metadata(folder)  # an average reads several in turn
        self.set_aside: list[str] = []

    def shapes(self) -> dict[str, tuple[int, ...]]:
        stored, prefix = tensor_shapes(self.folder), f"{WEIGHTS}/"
        return {key.removeprefix(prefix): shape for key, shape in stored.items() if key.startswith(prefix)}

    def fits(self, name: str, stored: tuple[int, ...], wanted: tuple[int, ...]) -> bool:
        return stored == wanted

    def read_into(self, boxes: Iterable[Box]) -> None:
        load_tensors(self.folder, ((WEIGHTS, box) for box in boxes), self._metadata)

    def as_stored(self, name: str, values: Tensor) -> tuple[str, Tensor]:
        return name, values
