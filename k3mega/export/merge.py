"""Measures how much of what a model has learnt survives an export's rounding, and chooses a rounding that keeps it.

A LoRA adapter's update, scale * B @ A, is known exactly, and so is the share of it that is kept. Any other small
update is recognised from the weights alone, as `checkpoint.rounding` describes.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from k3mega.checkpoint import rounding
from k3mega.checkpoint.derived import AdaptedWeights, Weights, adapters_and_base
from k3mega.checkpoint.rounding import first_rows, sample_of, stochastic_bf16
from k3mega.config.model import ModelConfig
from k3mega.export.writer import Reader
from k3mega.hf.names import Shape
from k3mega.model_description.weight import Weight
from k3mega.model_description.weights import find_weight, released_weights
from k3mega.utils.errors import UserError
from k3mega_kernels.mxfp4 import reference as mxfp4

LEAST_KEPT = 0.9
MOST_NOISE = 0.5
_LEAST_KEPT_BY_MXFP4 = 0.5
_MOST_KEPT = 1.5
_KEEP_EXPERTS = "Leave out --quantize, or train with qat=mxfp4."

Rounding = Callable[[str, Tensor], Tensor]
"""Rounds an fp32 weight, given its name and its values."""


def nearest_bf16(name: str, values: Tensor) -> Tensor:
    return values.bfloat16()


def nearest_mxfp4(name: str, values: Tensor) -> Tensor:
    return mxfp4.dequantise(*mxfp4.quantise(values))


def rounding_stochastically(read: Reader, model: ModelConfig, quantised: bool) -> Reader:
    """Returns a reader that rounds to bf16 stochastically. A weight that is bf16 already stays as it is."""

    def read_rounded(name: str, shape: Shape, dtype: torch.dtype) -> Tensor:
        # An expert that will be packed is read in bf16 only in order to round it exactly as QAT did.
        if dtype == torch.bfloat16 and not (quantised and find_weight(model, name).is_routed_expert):
            return stochastic_bf16(name, read(name, shape, torch.float32))
        return read(name, shape, dtype)

    return read_rounded


@dataclass(frozen=True)
class Survival:
    """What rounding leaves of an update U. With E the rounding's error, the stored update is U + E."""

    kept: float
    """The stored update's projection onto U, as a share of U."""
    noise: float
    """The norm of the rest of the stored update, as a share of U's."""

    @property
    def is_intact(self) -> bool:
        return self.kept >= LEAST_KEPT and self.noise <= MOST_NOISE

    def __str__(self) -> str:
        if self.kept > _MOST_KEPT:  # rounding errors that happen to point along the update
            return f"adds rounding noise of {math.hypot(self.kept - 1, self.noise):.0%} of the update's size"
        return f"keeps {max(self.kept, 0):.0%} of the update, with rounding noise of {self.noise:.0%} of its size"


class Updates:
    """The updates in the mean of an export's sources. Usually there is one source."""

    def __init__(self, model: ModelConfig, sources: list[Weights], with_mtp: bool) -> None:
        self._sources = sources
        self._model = model
        self._matrices = list(rounding.layer_matrices(model))
        chains = [adapters_and_base(source)[0] for source in sources]
        # An adapter's base may itself be a LoRA run. At depth 0 are the sources' own adapters.
        self._adapters = [[x[depth] for x in chains if depth < len(x)] for depth in range(max(map(len, chains)))]
        self._adapted = [
            [weight for weight in released_weights(model, with_mtp) if any(x.lora_qat.factors(weight) for x in group)]
            for group in self._adapters
        ]

    def _mean(self, weight: Weight) -> Tensor:
        """Returns the first rows of a weight of the export, as fp32 [rows, inputs]."""
        first, *others = (first_rows(source, weight) for source in self._sources)
        return first + sum(other - first for other in others) / len(self._sources)  # equal weights stay exact

    def _survival(
        self, how: Rounding, weights: list[Weight], update_of: Callable[[Weight, Tensor], Tensor]
    ) -> Survival | None:
        """Measures a rounding on a sample of these weights. Returns None if their update is zero."""
        update_square = error_square = overlap = 0.0
        for weight, count in sample_of(weights):
            mean = self._mean(weight)
            update = update_of(weight, mean)
            error = how(weight.name, mean).float() - mean
            stands_for = count * weight.shape[0] / len(mean)
            update_square += stands_for * update.square().sum().item()
            error_square += stands_for * error.square().sum().item()
            overlap += stands_for * (error * update).sum().item()
        if not update_square > 0 or not math.isfinite(error_square):  # the writer refuses what is not finite
            return None
        along = overlap / update_square
        return Survival(1 + along, math.sqrt(max(0, error_square / update_square - along**2)))

    def of_adapters(self, how: Rounding, is_included: Callable[[Weight], bool]) -> dict[str, Survival]:
        """Measures a rounding on the included weights of each adapter. The keys name the adapters for the user."""
        found = {}
        for depth, (group, adapted) in enumerate(zip(self._adapters, self._adapted, strict=True)):

            def update_of(weight: Weight, mean: Tensor, group: list[AdaptedWeights] = group) -> Tensor:
                updates = [each.update(weight, len(mean)) for each in group if each.lora_qat.factors(weight)]
                return torch.stack(updates).sum(0) / len(self._sources)

            if survival := self._survival(how, list(filter(is_included, adapted)), update_of):
                found["the " + "base's " * depth + "adapter"] = survival
        return found

    def is_copied(self, weight: Weight) -> bool:
        """Returns whether the source has a weight in MXFP4 already, and training left it alone."""
        return len(self._sources) == 1 and self._sources[0].is_packed(weight.name)

    def sample(self, is_included: Callable[[Weight], bool]) -> Iterator[Tensor]:
        """Yields the first rows of a sample of the included matrices."""
        return (self._mean(weight) for weight, _ in sample_of(list(filter(is_included, self._matrices))))

    def has_other_small_update(self, is_included: Callable[[Weight], bool]) -> bool:
        """Returns whether the nearest bf16 values would damage an update that is not an adapter's."""
        if any(map(rounding.is_marked, self._sources)):
            return True
        adapted = {weight.name for group in self._adapted for weight in group}
        others = self.sample(lambda weight: is_included(weight) and weight.name not in adapted)
        if any(rounding.may_be_fp32(each, self._model) for each in self._sources) and rounding.lie_near_bf16(others):
            return True
        if len(self._sources) == 1:
            return False
        # For a mean, the update is its difference from the first source.
        weights = list(filter(is_included, self._matrices))
        survival = self._survival(nearest_bf16, weights, lambda x, mean: mean - first_rows(self._sources[0], x))
        return survival is not None and not survival.is_intact


@dataclass(frozen=True)
class Precision:
    """How an export's weights are rounded, and what to tell the user about it."""

    dtype: str
    """`bf16` or `fp32`."""
    is_stochastic: bool = False
    needs_fp32: bool = False
    """Whether a program that loads the export in bf16 would damage the update."""
    messages: tuple[str, ...] = ()


def _of_unpacked(updates: Updates, is_unpacked: Callable[[Weight], bool], asked: str | None) -> Precision:
    """Chooses the precision of the weights that are not packed in MXFP4."""
    nearest = updates.of_adapters(nearest_bf16, is_unpacked)
    messages = [f"Merging {name} into bf16 {survival}." for name, survival in nearest.items()]
    has_other_update = updates.has_other_small_update(is_unpacked)
    if has_other_update:
        messages.append("The weights hold an update that is too small for the nearest bf16 values to keep.")
    is_damaged = has_other_update or not all(each.is_intact for each in nearest.values())
    if asked == "fp32" or (asked is None and is_damaged):
        messages += ["fp32 keeps it whole."] if messages else []
        return Precision("fp32", needs_fp32=is_damaged, messages=tuple(messages))

    is_stochastic = has_other_update or any(each.kept < LEAST_KEPT for each in nearest.values())
    written = updates.of_adapters(stochastic_bf16, is_unpacked) if is_stochastic else nearest
    if is_stochastic:
        messages += [f"For {name}, stochastic rounding {survival}." for name, survival in written.items()]
    if has_other_update:
        messages.append("Stochastic rounding keeps that update on average.")
    if has_other_update or not all(each.is_intact for each in written.values()):
        messages.append(
            "Warning: the rounding noise may hide what was learnt. Evaluate this export before you rely on it. "
            "--dtype fp32 has no such noise."
        )
    return Precision("bf16", is_stochastic, messages=tuple(messages))


def _check_packed_experts(updates: Updates) -> list[str]:
    """Refuses to pack experts whose update MXFP4 would mostly erase, and otherwise returns what to tell the user.

    Stochastic rounding is no remedy here: MXFP4's gaps are so wide that its noise would damage the model itself.
    """

    def is_packed_anew(weight: Weight) -> bool:
        return weight.is_routed_expert and not updates.is_copied(weight)

    messages = []
    for name, survival in updates.of_adapters(nearest_mxfp4, is_packed_anew).items():
        measured = f"Merging {name} into MXFP4 experts {survival}."
        # A group's largest value that grows at all may double the group's scale, which moves its others far.
        if not _LEAST_KEPT_BY_MXFP4 <= survival.kept <= _MOST_KEPT:
            raise UserError(f"{measured} {_KEEP_EXPERTS}")
        messages.append(measured if survival.is_intact else f"Warning: {measured} {_KEEP_EXPERTS}")
    if rounding.lie_near_mxfp4(updates.sample(is_packed_anew)):
        raise UserError(
            "The experts have moved only a little from MXFP4 values, so packing them again would erase most of what "
            f"they learnt. {_KEEP_EXPERTS} If a run was trained with it, export that run."
        )
    return messages


def choose_precision(updates: Updates, asked: str | None, quantised: bool, has_qat: bool) -> Precision:
    """Chooses a rounding that keeps what the model has learnt.

    By default that is bf16 if it leaves every update intact, and otherwise fp32. If bf16 is `asked` for, and the
    nearest values would lose an update, it rounds stochastically.
    """
    # With QAT the trainer itself multiplied by the rounded experts, so the export loses nothing of what it computed.
    of_experts = _check_packed_experts(updates) if quantised and not has_qat else []
    precision = _of_unpacked(updates, lambda weight: not (quantised and weight.is_routed_expert), asked)
    return replace(precision, messages=(*precision.messages, *of_experts))
