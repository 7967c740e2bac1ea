"""Writes sharded safetensors, with one weight in memory at a time."""

import json
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from k3mega.base.console import progress_bar
from k3mega.base.errors import UserError
from k3mega.base.files import replacing
from k3mega.config.weights import Weight
from k3mega.hf.names import FolderForm, Shape, to_folder
from k3mega.hf.weights import INDEX
from k3mega_kernels.mxfp4 import GROUP, PACKED, SCALE
from k3mega_kernels.mxfp4 import reference as mxfp4

SHARD_BYTES = 5 * 10**9
_DTYPES = {torch.float32: "F32", torch.bfloat16: "BF16", torch.uint8: "U8"}

Reader = Callable[[str, Shape, torch.dtype], Tensor]


@dataclass(frozen=True)
class Entry:
    """One weight of the model, and the tensors that it becomes."""

    name: str
    shape: Shape
    stored: dict[str, Shape]
    dtype: torch.dtype
    rounded_from: torch.dtype = torch.float32
    """If it is packed."""

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.stored.values())) * self.dtype.itemsize

    def tensors(self, read: Reader) -> tuple[Tensor, ...]:
        is_packed = self.dtype == torch.uint8
        values = read(self.name, self.shape, self.rounded_from if is_packed else self.dtype)
        # Unlike `isfinite`, this makes no copy.
        if not all(extreme.isfinite() for extreme in values.aminmax()):
            raise UserError(f"{self.name} holds values that are not finite. Export an earlier checkpoint.")
        return mxfp4.quantise(values) if is_packed else (values,)


def plan_entries(
    weights: Iterable[Weight],
    form: FolderForm,
    dtype: torch.dtype,
    quantised: bool,
    rounded_from: torch.dtype = torch.float32,
) -> Iterator[Entry]:
    for weight in weights:
        name, shape = weight.name, weight.shape
        key, stored = to_folder(name, shape, form)
        if quantised and weight.is_routed_expert:
            rows, columns = shape
            pair: dict[str, Shape] = {key + PACKED: (rows, columns // 2), key + SCALE: (rows, columns // GROUP)}
            yield Entry(name, shape, pair, torch.uint8, rounded_from)
        else:
            yield Entry(name, shape, {key: stored}, torch.float32 if weight.fp32 else dtype)


def into_shards(entries: Iterable[Entry]) -> dict[str, list[Entry]]:
    """By the names of their files."""
    shards: list[list[Entry]] = []
    room = 0
    for entry in entries:
        if entry.size > room:
            shards.append([])
            room = SHARD_BYTES
        shards[-1].append(entry)
        room -= entry.size
    # The format allows no gaps, so the widest elements go first to keep every tensor aligned.
    return {
        f"model-{number:05d}-of-{len(shards):05d}.safetensors": sorted(shard, key=lambda entry: -entry.dtype.itemsize)
        for number, shard in enumerate(shards, 1)
    }


def _header(shard: list[Entry]) -> bytes:
    """safetensors' own writer needs a whole shard in memory. The format is this header, and then the bytes."""
    table: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for entry in shard:
        for key, shape in entry.stored.items():
            start, end = end, end + math.prod(shape) * entry.dtype.itemsize
            table[key] = {"dtype": _DTYPES[entry.dtype], "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(table, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def file_size(shard: list[Entry]) -> int:
    return len(_header(shard)) + sum(entry.size for entry in shard)


def write_shards(shards: dict[str, list[Entry]], read: Reader, folder: Path) -> None:
    """A shard has its name only once it is whole."""
    done = 0
    with progress_bar("Exporting", sum(entry.size for shard in shards.values() for entry in shard)) as show:
        for number, (name, shard) in enumerate(shards.items(), 1):
            with replacing(folder / name) as file:
                file.write(_header(shard))
                for entry in shard:
                    file.writelines(tensor.view(torch.uint8).numpy().data for tensor in entry.tensors(read))
                    done += entry.size
                    show(done, f"shard {number} of {len(shards)}")


def write_index(shards: dict[str, list[Entry]], folder: Path) -> None:
    weight_map = {key: name for name, shard in shards.items() for entry in shard for key in entry.stored}
    total = sum(entry.size for shard in shards.values() for entry in shard)
    index = {"metadata": {"total_size": total}, "weight_map": weight_map}
    (folder / INDEX).write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")
