"""Reads a Hugging Face folder's tensors, each rank only its own slices."""

import math
from collections.abc import Iterable
from functools import lru_cache, partial
from pathlib import Path

import torch.nn.functional as F
from torch import Tensor

from k3mega.hf.files import SINGLE_FILE, open_safetensors, read_weight_map
from k3mega.hf.names import VISION, Place, Shape, from_folder
from k3mega.model.shards import Box
from k3mega.utils.errors import UserError
from k3mega_kernels.mxfp4 import GROUP, PACKED, SCALE
from k3mega_kernels.mxfp4 import reference as mxfp4

_MOST_OPEN_FILES = 16  # K3 in bf16 has more shards than a process may hold open
_FLOATS = ("BF16", "F16", "F32", "F64")


class HuggingFaceWeights:
    """Reads a folder's weights under the model's own names, however the folder spells them."""

    def __init__(self, folder: Path, streaming: bool = False, files: dict[str, str] | None = None) -> None:
        """Lists the folder's tensors. Given another instance's `files`, it opens only those that it reads from.

        One file is mapped at a time, so that a slice costs only its own pages. With `streaming` none stays mapped.
        """
        self.folder = folder
        self.set_aside: list[str] = []
        self.files = files or {}
        """The file that holds each tensor, by the tensor's name."""
        self._stored: dict[str, tuple[Path, Place]] = {}
        self._streaming = streaming
        opener = partial(open_safetensors, backend="pread" if streaming else "mmap")
        self._file = lru_cache(_MOST_OPEN_FILES if streaming else 1)(opener)
        if not files:
            weight_map = read_weight_map(folder)
            for name in sorted(set(weight_map.values())) if weight_map else [SINGLE_FILE]:
                self._list(name)

    def _list(self, file: str) -> None:
        """Records the tensors of one file."""
        for key in self._file(self.folder / file).offset_keys():
            if key.startswith(VISION):
                self.set_aside.append(key)
            else:
                self._add(file, key)

    def _place(self, name: str) -> tuple[Path, Place]:
        if name not in self._stored:
            self._list(self.files[name])
        return self._stored[name]

    def _own_name(self, name: str) -> str:
        """Returns the name under which a weight is listed, which for MXFP4 is that of its codes."""
        return name if name in self.files else name + PACKED

    def _add(self, file: str, key: str) -> None:
        header = self._file(path := self.folder / file).get_slice(key)
        if header.get_dtype() not in (("U8",) if key.endswith((PACKED, SCALE)) else _FLOATS):
            raise UserError(
                f"{key} in {self.folder} is {header.get_dtype()}. k3mega reads plain floats and MXFP4. "
                "Use a copy of the model that is not quantised in another way."
            )
        for name, place in from_folder(key, tuple(header.get_shape())):
            if name in self._stored:
                raise UserError(f"{self.folder} holds {name} twice. Keep only one model's files in the folder.")
            self._stored[name], self.files[name] = (path, place), file

    def shapes(self) -> dict[str, Shape]:
        """Returns the shape of each text weight as it is stored, or for MXFP4 as it is once unpacked."""
        shapes = {name: place.shape for name, (_, place) in self._stored.items()}
        for name in [name.removesuffix(PACKED) for name in shapes if name.endswith(PACKED)]:
            if name + SCALE in shapes and name not in shapes:
                packed = shapes.pop(name + PACKED)
                scales = shapes.pop(name + SCALE)
                if len(scales) != 2 or packed != (scales[0], scales[1] * GROUP // 2):
                    raise UserError(
                        f"{name + SCALE} in {self.folder} is {list(scales)}, which is not one scale for each "
                        f"{GROUP // 2} bytes of {list(packed)}. Download or copy the folder again."
                    )
                shapes[name] = (packed[0], 2 * packed[1])
        return shapes

    def fits(self, name: str, stored: Shape, wanted: Shape) -> bool:
        """Returns whether a tensor of the `stored` shape can fill a weight of the `wanted` one."""
        if not name.endswith(".A_log"):
            return stored == wanted
        # Kimi Linear stores it as [1, 1, heads, 1], and K3 pads it with zeros.
        return math.prod(stored) >= wanted[0] and not self._read(name).flatten()[wanted[0] :].any()

    def read_into(self, boxes: Iterable[Box]) -> None:
        """Fills each box with its slice of a weight, unpacking MXFP4."""
        for box in sorted(boxes, key=lambda box: self.files[self._own_name(box.name)]):
            if box.name.endswith(".A_log"):
                values = self._read(box.name).flatten()[box.index]
            elif box.name in self.files:
                values = self._read(box.name, box.index)
            else:
                rows, columns = box.index
                values = mxfp4.dequantise(*(self._read(box.name + end, (rows,)) for end in (PACKED, SCALE)))[:, columns]
            box.data.copy_(values)

    def is_packed(self, name: str) -> bool:
        return name + PACKED in self.files

    def is_bf16(self, name: str) -> bool:
        path, place = self._place(name)
        return self._file(path).get_slice(place.key).get_dtype() == "BF16"

    def as_stored(self, name: str, values: Tensor) -> tuple[str, Tensor]:
        """Returns a tensor under the name and in the shape that this folder gives it, unless it is fused."""
        _, place = self._place(self._own_name(name))
        if name.endswith(".A_log"):
            values = F.pad(values, (0, math.prod(place.shape) - len(values))).view(place.shape)
        return place.key.removesuffix(PACKED) if place.is_whole else name, values

    def _read(self, name: str, block: tuple[slice, ...] | None = None) -> Tensor:
        path, place = self._place(name)
        # A block may leave out its last axes, which are then whole.
        if block is None or (place.is_whole and block == tuple(slice(0, size) for size in place.shape[: len(block)])):
            return self._file(path).get_tensor(place.key)
        # Unless the file is mapped, safetensors reads all of a fused tensor for each expert in it.
        file = open_safetensors(path, "mmap") if self._streaming else self._file(path)
        return file.get_slice(place.key)[place.index(block)]
