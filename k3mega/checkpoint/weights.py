"""Opens a SOURCE's weights, and loads them into a model once they are known to fit it."""

from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch import Tensor

from k3mega.base.console import say
from k3mega.base.errors import UserError
from k3mega.checkpoint.reader import CheckpointWeights
from k3mega.checkpoint.stored_model import StoredModel
from k3mega.hf.hub import WEIGHT_FILES
from k3mega.hf.names import Shape
from k3mega.hf.weights import HuggingFaceWeights
from k3mega.model.shards import Box
from k3mega.runtime.launch import on_first_rank

if TYPE_CHECKING:  # export and generation start without megatron-core
    from k3mega.model.rank_model import RankModel

Weights = HuggingFaceWeights | CheckpointWeights


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def open_weights(stored: StoredModel, wanted: dict[str, Shape], streaming: bool = False) -> Weights:
    """Every rank calls it. The source must hold just the tensors `wanted`, and maybe an MTP layer besides."""
    on_first_rank(lambda: stored.fetch(WEIGHT_FILES))
    folder = stored.folder
    weights = CheckpointWeights(folder) if stored.is_checkpoint else HuggingFaceWeights(folder, streaming)
    found, mtp = weights.shapes(), f"model.layers.{stored.architecture.layers}."
    if f"{mtp}eh_proj.weight" in found.keys() - wanted.keys():  # only an MTP layer has this tensor
        found = {name: shape for name, shape in found.items() if not name.startswith(mtp)}

    misshapen = [
        f"{name} is {list(found[name])}, not {list(shape)}"
        for name, shape in wanted.items()
        if name in found and not weights.fits(name, found[name], shape)
    ]
    problems = {
        "missing": sorted(wanted.keys() - found.keys()),
        "unexpected": sorted(found.keys() - wanted.keys()),
        "misshapen": misshapen,
    }
    if lines := [f"  {kind}: {_some(names)}" for kind, names in problems.items() if names]:
        fix = "Check that its configuration belongs to these weights, and that no model.* override changes a shape."
        raise UserError("\n".join([f"The tensors in {folder} do not fit the model.", *lines, fix]))
    if weights.set_aside:
        say(f"Set aside {len(weights.set_aside)} vision tensors: k3mega runs the text model.")
    return weights


def read_whole(weights: Weights, name: str, shape: Shape, dtype: torch.dtype) -> Tensor:
    values = torch.empty(shape, dtype=dtype)
    weights.read_into([Box(name, shape, (0,) * len(shape), values, is_first_copy=True)])
    return values


def _whole_model_shapes(model: "RankModel") -> dict[str, Shape]:
    everyone: list[dict[str, Shape]] = [{}] * dist.get_world_size()
    dist.all_gather_object(everyone, {box.name: box.whole_shape for box in model.boxes() if box.is_first_copy})
    return {name: shape for shapes in everyone for name, shape in shapes.items()}


def load_weights(model: "RankModel", stored: StoredModel) -> Weights:
    """An MTP layer that only the source has is left out; one that only the model has keeps its values."""
    wanted = _whole_model_shapes(model)
    if model.architecture.mtp.enabled and not stored.architecture.mtp.enabled:
        own = f"model.layers.{model.architecture.layers}."
        wanted = {name: shape for name, shape in wanted.items() if not name.startswith(own)}
        say(f"{stored.folder} has no MTP layer, so that layer starts from its initial values.")
    weights = open_weights(stored, wanted)
    weights.read_into(box for box in model.boxes() if box.name in wanted)
    model.weights_were_loaded()
    return weights
