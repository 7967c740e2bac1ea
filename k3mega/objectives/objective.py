"""An objective turns each token's log-probability into its loss. It does not import torch."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

ADVANTAGE, SAMPLED_LOG_PROB, IS_FRESH, TEACHER_LOG_PROB = (
    "advantage",
    "sampled_log_prob",
    "is_fresh",
    "teacher_log_prob",
)
"""The extras of an episode's tokens. A token is fresh if the current weights drew it."""


@dataclass(frozen=True)
class Predictions:
    """Of any T tokens of the batch. Each tensor has T entries."""

    log_probs: "Tensor"
    """Of the targets. It has a gradient."""
    log_normalisers: "Tensor"
    """The log-sum-exp of each token's logits. It has a gradient."""
    targets: "Tensor"
    extras: Mapping[str, "Tensor"]
    """The examples' own."""
    metrics: dict[str, "Tensor"] = field(default_factory=dict)
    """For the objective to fill, with one entry for each of its `metric_names`."""


class Objective(ABC):
    """k3mega weighs the tokens' losses, and divides their sum by the weight of the whole global batch."""

    name: str | None = None
    """A run resumes only with an objective of the same name. None takes the class's."""
    metric_names: tuple[str, ...] = ()
    """Each is logged as `objective/NAME`: the weighted mean of its values over the global batch."""
    skips_spikes = False
    """Whether `optim.loss_spike` and `optim.grad_spike` apply. They suit only a loss that stays well above 0."""

    @abstractmethod
    def losses(self, predictions: Predictions) -> "Tensor":
        """[T]. A token's loss must depend on its own entries alone, since the layout decides which come together."""
