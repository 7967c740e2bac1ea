"""Loads a SOURCE's weights into a model, once they are known to fit it."""

import torch.distributed as dist

from k3mega.checkpoint.hf.weights import HuggingFaceWeights
from k3mega.checkpoint.source import Source
from k3mega.checkpoint.tensors import CheckpointWeights
from k3mega.config.errors import UserError
from k3mega.model.rank_model import RankModel
from k3mega.runtime.console import say

Weights = HuggingFaceWeights | CheckpointWeights


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def _whole_model_shapes(model: RankModel) -> dict[str, tuple[int, ...]]:
    everyone: list[dict[str, tuple[int, ...]]] = [{}] * dist.get_world_size()
    dist.all_gather_object(everyone, {box.name: box.whole_shape for box in model.boxes() if box.is_first_copy})
    return {name: shape for shapes in everyone for name, shape in shapes.items()}


def load_weights(model: RankModel, source: Source) -> Weights:
    """An MTP layer that only the source has is left out; one that only the model has keeps its values."""
    weights = CheckpointWeights(source.folder) if source.is_checkpoint else HuggingFaceWeights(source.folder)
    stored, wanted = weights.shapes(), _whole_model_shapes(model)
    mtp = f"model.layers.{source.architecture.layers}."
    if not (source.architecture.mtp.enabled and model.architecture.mtp.enabled):
        stored, wanted = ({n: s for n, s in shapes.items() if not n.startswith(mtp)} for shapes in (stored, wanted))
        if model.architecture.mtp.enabled:
            say(f"{source.folder} has no MTP layer, so that layer starts from its initial values.")

    misshapen = [
        f"{name} is {list(stored[name])}, not {list(shape)}"
        for name, shape in wanted.items()
        if name in stored and not weights.fits(name, stored[name], shape)
    ]
    problems = {
        "missing": sorted(wanted.keys() - stored.keys()),
        "unexpected": sorted(stored.keys() - wanted.keys()),
        "misshapen": misshapen,
    }
    if found := [f"  {kind}: {_some(names)}" for kind, names in problems.items() if names]:
        fix = "Check that its configuration belongs to these weights, and that no model.* override changes a shape."
        raise UserError("\n".join([f"The tensors in {source.folder} do not fit the model.", *found, fix]))
    if weights.set_aside:
        say(f"Set aside {len(weights.set_aside)} vision tensors: k3mega runs the text model.")
    weights.read_into(box for box in model.boxes() if box.name in wanted)
    model.weights_were_loaded()
    return weights
