"""Opens a SOURCE's weights, and loads them into a model once they are known to fit it."""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch import Tensor

from k3mega.base.console import say
from k3mega.base.errors import UserError
from k3mega.checkpoint.reader import CheckpointReader
from k3mega.checkpoint.stored_model import StoredModel
from k3mega.checkpoint.verify import agreeing_on_damage, require_whole
from k3mega.config.weights import released_weights
from k3mega.hf.hub import WEIGHT_FILES
from k3mega.hf.names import Shape
from k3mega.hf.weights import HuggingFaceWeights
from k3mega.model.shards import Box, shards_of
from k3mega.runtime.launch import on_first_rank

if TYPE_CHECKING:  # export and generation start without megatron-core
    from k3mega.model.rank_model import RankModel

Weights = HuggingFaceWeights | CheckpointReader


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def open_weights(stored: StoredModel, with_mtp: bool = False, streaming: bool = False) -> Weights:
    """Every rank calls it. The first checks that the source holds its architecture's tensors, and no others."""
    if stored.is_checkpoint:
        require_whole(stored.folder)
        reader = CheckpointReader(stored.folder)
        on_first_rank(lambda: _check(reader, stored, with_mtp))
        return reader

    def survey() -> dict[str, str]:
        stored.fetch(WEIGHT_FILES)
        _check(whole := HuggingFaceWeights(stored.folder, streaming=True), stored, with_mtp)
        return whole.files

    return HuggingFaceWeights(stored.folder, streaming, on_first_rank(survey))


def _check(weights: Weights, stored: StoredModel, with_mtp: bool) -> None:
    folder, wanted = stored.folder, {each.name: each.shape for each in released_weights(stored.architecture, with_mtp)}
    found = weights.shapes()
    # Only an MTP layer has this tensor.
    for mtp in (
        name.removesuffix("eh_proj.weight") for name in found.keys() - wanted.keys() if "eh_proj.weight" in name
    ):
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


def read_whole(weights: Weights, name: str, shape: Shape, dtype: torch.dtype) -> Tensor:
    values = torch.empty(shape, dtype=dtype)
    weights.read_into([Box(name, shape, (0,) * len(shape), values, is_first_copy=True)])
    return values


def fill(model: "RankModel", read_into: Callable[[list[Box]], None], skipping: str | None = None) -> None:
    """Of the ranks that hold the same parameter, one reads it and passes it on. K3 has 64 copies of most."""
    tensors = [x for x in model.tensors() if not (skipping and shards_of(x)[0].weight.name.startswith(skipping))]
    shared = [(tensor, model.replicas_of(tensor)) for tensor in sorted(tensors, key=Tensor.numel, reverse=True)]
    loads = {group: [0] * group.size() for _, group in shared}
    readers = []
    for tensor, group in shared:
        readers.append(loads[group].index(min(loads[group])))
        loads[group][readers[-1]] += tensor.numel()
    own = [tensor for (tensor, group), reader in zip(shared, readers, strict=True) if reader == group.rank()]
    agreeing_on_damage(lambda: read_into(list(model.boxes(tensors=own))))
    for (tensor, group), reader in zip(shared, readers, strict=True):
        if group.size() > 1:
            dist.broadcast(tensor.detach(), group=group, group_src=reader)
    model.weights_were_loaded()


def load_weights(model: "RankModel", stored: StoredModel) -> Weights:
    """An MTP layer that only the source has is left out; one that only the model has keeps its values."""
    architecture, skipping = model.architecture, None
    if architecture.mtp.enabled and not stored.architecture.mtp.enabled:
        skipping = f"model.layers.{architecture.layers}."
        say(f"{stored.folder} has no MTP layer, so that layer starts from its initial values.")
    weights = open_weights(replace(stored, architecture=architecture), architecture.mtp.enabled and not skipping)
    fill(model, weights.read_into, skipping)
    return weights
