"""Finds out whether weights hold an update that rounding would lose, and rounds them so as to keep it.

A fine-tune's update is often far smaller than the gap between two bf16 values. If the weights began as bf16 values,
rounding each to the nearest one gives the original model back.
"""

import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from k3mega.checkpoint.derived import Weights, adapters_and_base
from k3mega.checkpoint.history import is_marked_as_needing_fp32
from k3mega.checkpoint.reader import CheckpointReader
from k3mega.checkpoint.store import open_checkpoint
from k3mega.checkpoint.stored_model import of_checkpoint
from k3mega.config.model import ModelConfig
from k3mega.hf.weights import HuggingFaceWeights
from k3mega.model.shards import Box
from k3mega.model_description.lora_qat import is_adapter
from k3mega.model_description.weight import Weight
from k3mega.model_description.weights import find_weight, released_weights
from k3mega_kernels.mxfp4 import GROUP
from k3mega_kernels.mxfp4 import reference as mxfp4

# Every measure takes a sample, so that its cost does not grow with the model.
_SAMPLED_WEIGHTS = 128
_SAMPLED_ROWS = 128
_FEWEST_VALUES = 1000
_VALUES_AT_ONCE = 1 << 20
# Values with no relation to a format lie on average a quarter of a gap from its nearest value. Under a normally
# distributed update, rounding keeps about 80% of it at the first of these distances, and about half at the second.
_NEAR_BF16 = 0.225
_NEAR_MXFP4 = 0.19


def stochastic_bf16(name: str, values: Tensor) -> Tensor:
    """Rounds each value up or down, with the odds that make it right on average. The name is the seed."""
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    rounded = torch.empty(values.shape, dtype=torch.bfloat16, device="cpu")
    for piece, out in zip(*(x.view(-1).split(_VALUES_AT_ONCE) for x in (values, rounded)), strict=True):
        # bf16 is the upper half of fp32. A random lower half carries into it as often as the value's own is large.
        bits = torch.randint(1 << 16, piece.shape, generator=generator, dtype=torch.int32, device="cpu")
        moved = bits.add_(piece.view(torch.int32)).bitwise_and_(-(1 << 16)).view(torch.float32)
        out.copy_(moved.where(piece.isfinite(), piece))
    return rounded


def sample_of(weights: list[Weight]) -> Iterator[tuple[Weight, float]]:
    """Yields an even sample of the weights, each with the number of weights that it stands for."""
    for is_expert in (False, True):  # experts are so many that one even sample might hold nothing else
        group = [weight for weight in weights if weight.is_routed_expert == is_expert]
        count = min(len(group), _SAMPLED_WEIGHTS)
        yield from ((group[number * len(group) // count], len(group) / count) for number in range(count))


def first_rows(weights: Weights, weight: Weight) -> Tensor:
    """Returns the first rows of a matrix, as fp32 [rows, inputs]."""
    rows = min(weight.shape[0], _SAMPLED_ROWS)
    # An expert that QAT rounds is merged only as a whole.
    is_whole = weight.is_routed_expert and any(each.lora_qat.qat for each in adapters_and_base(weights)[0])
    values = torch.empty(weight.shape if is_whole else (rows, weight.shape[1]))
    weights.read_into([Box(weight.name, weight.shape, (0, 0), values, is_first_copy=True)])
    return values[:rows]


def layer_matrices(model: ModelConfig) -> Iterator[Weight]:
    """Yields the matrices of the model's layers that are not always kept in fp32."""
    in_layers = (weight for weight in released_weights(model) if weight.name.startswith("model.layers."))
    return (weight for weight in in_layers if len(weight.shape) == 2 and not weight.fp32)


def _are_near(distances: Iterable[Tensor], limit: float) -> bool:
    """Returns whether the mean of the distances that are not zero is under the limit."""
    total = 0.0
    count = 0
    for each in distances:
        total += each.sum().item()
        count += int(each.count_nonzero())
    return count >= _FEWEST_VALUES and total < limit * count


def lie_near_bf16(samples: Iterable[Tensor]) -> bool:
    """Returns whether fp32 values differ from bf16 values by far less than chance would have them.

    That shows a small update to a bf16 model, with no need of that model.
    """
    fractions = ((values.view(torch.int32) & 0xFFFF) / (1 << 16) for values in samples)
    return _are_near((each.minimum(1 - each) for each in fractions), _NEAR_BF16)


def lie_near_mxfp4(samples: Iterable[Tensor]) -> bool:
    """Returns whether matrices differ from MXFP4 values by far less than chance would have them."""

    def distances(values: Tensor) -> Tensor:
        scales = torch.exp2(mxfp4.quantise(values)[1].float() - 127).repeat_interleave(GROUP, dim=1)
        sizes = values.abs() / scales
        in_gaps = sizes / torch.where(sizes < 2, 0.5, torch.where(sizes < 4, 1.0, 2.0))
        return (in_gaps - in_gaps.round()).abs()

    return _are_near(map(distances, samples), _NEAR_MXFP4)


def is_marked(weights: Weights) -> bool:
    """Returns whether the weights, or the base under their adapters, are an export that is marked as needing fp32."""
    base = adapters_and_base(weights)[1]
    return isinstance(base, HuggingFaceWeights) and is_marked_as_needing_fp32(base.folder)


def may_be_fp32(weights: Weights, model: ModelConfig) -> bool:
    """Returns whether the weights, or the base under their adapters, may be stored in fp32."""
    base = adapters_and_base(weights)[1]
    if isinstance(base, CheckpointReader):
        return of_checkpoint(open_checkpoint(base.folder)).lora_qat.dtype == "float32"
    return isinstance(base, HuggingFaceWeights) and not base.is_bf16(next(layer_matrices(model)).name)


def may_hold_small_update(weights: Weights, model: ModelConfig) -> bool:
    """Returns whether reading the weights as the nearest bf16 values could lose what an earlier run learnt."""
    adapters, base = adapters_and_base(weights)
    if any(each.is_merged for each in adapters) or is_marked(weights):
        return True
    if not may_be_fp32(weights, model):
        return False
    unpacked = [weight for weight in layer_matrices(model) if not base.is_packed(weight.name)]
    return lie_near_bf16(first_rows(base, weight) for weight, _ in sample_of(unpacked))


def read_stochastically(
    read_into: Callable[[list[Box]], None], model: ModelConfig, has_qat: bool, boxes: list[Box]
) -> None:
    """Fills boxes with `read_into`, and rounds those of bf16 stochastically.

    Each weight is rounded whole, so that every layout gets the same values. A run's own adapter is read as it is. So
    are the experts under QAT, whose export must round them exactly as the trainer did.
    """
    as_they_are = []
    for box in boxes:
        is_rounded = box.data.dtype == torch.bfloat16 and not is_adapter(box.name)
        if not is_rounded or (has_qat and find_weight(model, box.name).is_routed_expert):
            as_they_are.append(box)
            continue
        whole = torch.empty(box.whole_shape, dtype=torch.float32, device="cpu")
        read_into([replace(box, offset=(0,) * whole.dim(), data=whole)])
        box.data.copy_(stochastic_bf16(box.name, whole)[box.index])
    read_into(as_they_are)
