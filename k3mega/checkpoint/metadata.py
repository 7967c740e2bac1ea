"""PyTorch keeps a checkpoint's table of contents as a pickle, which could run code. This reads it safely first."""

import pickle
from functools import lru_cache
from pathlib import Path
from typing import Any

from torch.distributed.checkpoint.metadata import Metadata, TensorProperties, TensorStorageMetadata

from k3mega.base.errors import UserError

WEIGHTS = "weights"
"""The kind of tensor that is not an optimiser's state."""

_ALLOWED = {
    "torch.distributed.checkpoint.metadata": (
        "Metadata TensorStorageMetadata BytesStorageMetadata ChunkStorageMetadata MetadataIndex StorageMeta "
        "TensorProperties _MEM_FORMAT_ENCODING"
    ),
    "torch.distributed.checkpoint.filesystem": "_StorageInfo",
    "torch.serialization": "_get_layout",
    "torch": "Size float32 bfloat16",
    "pathlib": "PosixPath",
    "pathlib._local": "PosixPath",
}


def _read_what_a_newer_torch_wrote() -> None:
    """torch 2.16 stores each tensor's strides too, on which older ones fail. Loading in place has no use for them."""
    restore = TensorProperties.__setstate__
    known = len(TensorProperties().__getstate__())
    TensorProperties.__setstate__ = lambda self, state: restore(self, state[:known])  # type: ignore[method-assign]


_read_what_a_newer_torch_wrote()


class _OnlyData(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in _ALLOWED.get(module, "").split():
            raise pickle.UnpicklingError(f"it would call {module}.{name}")
        return super().find_class(module, name)


@lru_cache(maxsize=1)  # K3 has half a million tensors, and a start asks more than once
def read_metadata(folder: Path) -> Any:
    try:
        with (folder / ".metadata").open("rb") as file:
            metadata = _OnlyData(file).load()
        if not isinstance(metadata, Metadata):
            raise pickle.UnpicklingError("it holds something else")
    except (OSError, EOFError, AttributeError, pickle.UnpicklingError) as error:
        raise UserError(f"{folder / '.metadata'} is not a table that k3mega wrote: {error}. Do not use it.") from None
    return metadata


def tensor_shapes(folder: Path) -> dict[str, tuple[int, ...]]:
    """Entries that are not tensors are pickles too. They are left out, and never loaded."""
    entries = read_metadata(folder).state_dict_metadata
    return {key: tuple(entry.size) for key, entry in entries.items() if isinstance(entry, TensorStorageMetadata)}
