"""Reads the weights of a checkpoint a block at a time. It needs no process group, so one process can stream them."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint import ChunkStorageMetadata, FileSystemReader, LoadPlan, ReadItem
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from k3mega.checkpoint.metadata import WEIGHTS, read_metadata, tensor_shapes
from k3mega.checkpoint.verify import require_whole
from k3mega.model.shards import Box


class _Destination:
    """The part of a load planner that PyTorch's reader calls."""

    def __init__(self, data: Tensor) -> None:
        self._data = data

    def resolve_tensor(self, item: ReadItem) -> Tensor:
        return self._data[tuple(slice(at, at + size) for at, size in zip(item.dest_offsets, item.lengths, strict=True))]

    def commit_tensor(self, item: ReadItem, tensor: Tensor) -> None:
        """It was filled in place."""


class CheckpointWeights:
    """It has the interface of `HuggingFaceWeights`."""

    def __init__(self, folder: Path) -> None:
        require_whole(folder)
        self.folder = folder
        self.set_aside: list[str] = []

    def shapes(self) -> dict[str, tuple[int, ...]]:
        stored, prefix = tensor_shapes(self.folder), f"{WEIGHTS}/"
        return {key.removeprefix(prefix): shape for key, shape in stored.items() if key.startswith(prefix)}

    def fits(self, name: str, stored: tuple[int, ...], wanted: tuple[int, ...]) -> bool:
        return stored == wanted

    def read_into(self, boxes: Iterable[Box]) -> None:
        metadata = read_metadata(self.folder)
        reader: Any = FileSystemReader(self.folder)
        reader.set_up_storage_reader(metadata, is_coordinator=False)
        for box in boxes:
            key, block = f"{WEIGHTS}/{box.name}", ChunkStorageMetadata(torch.Size(box.offset), box.data.shape)
            overlaps = create_read_items_for_chunk_list(key, metadata.state_dict_metadata[key], [block])
            reader.read_data(LoadPlan(overlaps), _Destination(box.data)).wait()

    def as_stored(self, name: str, values: Tensor) -> tuple[str, Tensor]:
        return name, values
