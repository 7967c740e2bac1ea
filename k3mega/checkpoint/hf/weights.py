"""Reads a Hugging Face folder's tensors, each rank only its own slices."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch.nn.functional as F
from safetensors import SafetensorError, safe_open
from torch import Tensor

from k3mega.checkpoint.hf import mxfp4
from k3mega.config.errors import UserError
from k3mega.config.files import read_json
from k3mega.model.shards import Box

_TEXT_PREFIX = "language_model."
_VISION_PREFIXES = ("vision_tower.", "mm_projector.")


def _open_files(folder: Path) -> list[Any]:
    index = folder / "model.safetensors.index.json"
    names = sorted(set(read_json(index).get("weight_map", {}).values())) if index.exists() else ["model.safetensors"]
    files = []
    for name in names:
        try:
            files.append(safe_open(folder / name, "pt"))
        except FileNotFoundError:
            raise UserError(f"{folder / name} is missing. Download or copy the whole folder again.") from None
        except (SafetensorError, OSError) as error:
            raise UserError(f"{folder / name} is damaged ({error}). Download or copy it again.") from None
    return files


class HuggingFaceWeights:
    """Names are Moonshot's, without the `language_model.` that the nested layout puts before them."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._stored = {}
        for file in _open_files(folder):
            keys = file.keys()
            self._stored.update({key.removeprefix(_TEXT_PREFIX): (file, key) for key in keys})
        self.set_aside = [name for name in self._stored if name.startswith(_VISION_PREFIXES)]

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of each text weight as it is stored, or for MXFP4 as it is once unpacked."""
        shapes = {}
        for name in self._stored.keys() - self.set_aside:
            shape = tuple(self._slice(name).get_shape())
            if name.endswith(".weight_packed") and name.replace("_packed", "_scale") in self._stored:
                shapes[name.removesuffix("_packed")] = (*shape[:-1], 2 * shape[-1])
            elif not (name.endswith(".weight_scale") and name.replace("_scale", "_packed") in self._stored):
                shapes[name] = shape
        return shapes

    def fits(self, name: str, stored: tuple[int, ...], wanted: tuple[int, ...]) -> bool:
        if not name.endswith(".A_log"):
            return stored == wanted
        # Kimi Linear stores it as [1, 1, heads, 1], and K3 pads it with zeros.
        return math.prod(stored) >= wanted[0] and not self._slice(name)[:].flatten()[wanted[0] :].any()

    def read_into(self, boxes: Iterable[Box]) -> None:
        for box in boxes:
            if box.name.endswith(".A_log"):
                values = self._slice(box.name)[:].flatten()[box.index]
            elif box.name in self._stored:
                values = self._slice(box.name)[box.index]
            else:
                values = mxfp4.dequantise(*(self._slice(box.name + end)[:] for end in ("_packed", "_scale")))[box.index]
            box.data.copy_(values)

    def as_stored(self, name: str, values: Tensor) -> tuple[str, Tensor]:
        """A tensor of the model under the name and in the shape that this folder gives it."""
        key = self._stored.get(name, self._stored.get(name + "_packed", (None, name)))[1].removesuffix("_packed")
        if not name.endswith(".A_log"):
            return key, values
        shape = self._slice(name).get_shape()
        return key, F.pad(values, (0, math.prod(shape) - len(values))).view(shape)

    def _slice(self, name: str) -> Any:
        file, key = self._stored[name]
        return file.get_slice(key)
