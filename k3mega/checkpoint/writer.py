"""Writes tensors in megatron-core's distributed checkpoint format, and k3mega's table of them.

Each is stored whole under `<kind>/<Moonshot's name>`, whichever ranks held its blocks. The kind is `weights`,
in fp32, or the name of an optimiser's state. PyTorch's own `save` sends each block's plan and result through the first
rank as Python objects, on every save, even with its plan cache. That would hold that rank's interpreter for a minute.
"""

import io
import os
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import torch
from megatron.core.dist_checkpointing.core import CheckpointingConfig, save_config

from k3mega.checkpoint.metadata import as_metadata
from k3mega.checkpoint.store import Checksums, checksums
from k3mega.checkpoint.table import METADATA, TABLE, Block, Table, as_rows
from k3mega.model.shards import Box
from k3mega.runtime.collector import collector_paused
from k3mega.utils.files import replacing


class Written(NamedTuple):
    """What one rank wrote: its rows of the table, its file's checksum, and where its common state lies."""

    rows: np.ndarray
    files: Checksums
    common_state: tuple[str, int, int]


class _Summing(io.RawIOBase):
    """A file that takes checksums of what is written to it, so that nothing need be read back."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.size = self.crc = self._part_crc = 0

    def write(self, data: Any) -> int:
        self.crc = zlib.crc32(data, self.crc)
        self._part_crc = zlib.crc32(data, self._part_crc)
        size = self._file.write(data)
        self.size += size
        return size

    def save(self, part: Any) -> tuple[int, int, int]:
        """Writes one object with `torch.save`, and returns its start, length and CRC-32."""
        start = self.size
        self._part_crc = 0
        try:
            torch.save(part, self)  # type: ignore[arg-type]
        except RuntimeError as error:  # it hides the disk's error behind one of its own
            raise error.__context__ or error from None
        return start, self.size - start, self._part_crc


def save_blocks(folder: Path, boxes: Iterable[tuple[str, Box]], rank: int) -> Written:
    """Writes one rank's file. Every rank calls it, with the blocks of which it has the first copy."""
    name = f"__{rank}_0.distcp"
    blocks = []
    with (folder / name).open("wb") as file:
        out = _Summing(file)
        common_state = name, *out.save([{}])[:2]
        for kind, box in boxes:
            # torch.save writes all the memory that a view is a part of.
            values = box.data if box.data.untyped_storage().nbytes() == box.data.nbytes else box.data.clone()
            shapes = box.whole_shape, box.offset, tuple(values.shape)
            dtype = str(values.dtype).removeprefix("torch.")
            blocks.append(Block(f"{kind}/{box.name}", dtype, *shapes, name, *out.save(values)))
        file.flush()
        os.fsync(file.fileno())
    return Written(as_rows(blocks), {name: [out.size, out.crc]}, common_state)


class TableWriter:
    """Writes a checkpoint's two tables, on the first rank.

    In one layout every save puts each block in the same place, so `.metadata` is made only once.
    """

    def __init__(self) -> None:
        self._places: int | None = None
        self._metadata = b""

    def write(self, folder: Path, everyone: list[Written]) -> Checksums:
        """Writes the tables of what the ranks wrote, and returns the checksums of all the files so far."""
        table = Table.of([each.rows for each in everyone])
        assert not (incomplete := table.incomplete()), f"The ranks' blocks do not make up {incomplete[:3]}."
        with replacing(folder / TABLE) as file:
            np.lib.format.write_array_header_1_0(file, np.lib.format.header_data_from_array_1_0(table.rows))
            file.write(table.rows.view(np.uint8).data)  # np.save would not say that the disk is full
        table.rows["crc"] = 0
        if (places := zlib.crc32(table.rows.view(np.uint8).data)) != self._places:
            with collector_paused():  # it would walk through the millions of new objects again and again
                self._metadata = as_metadata(table, everyone[0].common_state)
            self._places = places
        with replacing(folder / METADATA) as file:
            file.write(self._metadata)
        save_config(CheckpointingConfig("torch_dist", 1), str(folder))
        return {name: found for each in everyone for name, found in each.files.items()} | checksums(
            [folder / TABLE, folder / METADATA]
        )
