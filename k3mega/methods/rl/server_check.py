"""Stops a run, before its update, if a server's log-probabilities show that it does not hold the trainer's weights.

Only tokens that the current weights should have drawn are compared, so the staleness of partial rollouts adds nothing.
Each server is judged alone, since the good ones would hide a bad one in the mean.
"""

import math

import torch
import torch.distributed as dist
from torch import Tensor

from k3mega.config.rl import RlConfig
from k3mega.objectives.objective import (
    IS_FRESH,
    SAMPLED_LOG_PROB,
    SERVER,
    Objective,
    Predictions,
    SequenceObjective,
    Sequences,
)
from k3mega.train.loop import BuiltIn
from k3mega.utils.errors import DivergedError

# Rounding gives a rare token a large gap, so a mean counts only once it is clearly over the limit.
_LEAST_TOKENS = 16
_STANDARD_ERRORS = 3


class GapMeasuringObjective(Objective):
    """Gives another objective's losses, and adds up each server's gaps on the way."""

    def __init__(self, objective: Objective, servers: int, device: torch.device) -> None:
        self._objective = objective
        self.metric_names = objective.metric_names
        self.skips_spikes = objective.skips_spikes
        self.uses_reference = objective.uses_reference
        self.sums = torch.zeros(servers, 3, dtype=torch.float64, device=device)
        """For each server: the count of this rank's fresh tokens, the sum of their gaps, and that of the squares."""

    def losses(self, predictions: Predictions) -> Tensor:
        extras = predictions.extras
        is_fresh = extras[IS_FRESH] != 0
        gaps = (predictions.log_probs.detach() - extras[SAMPLED_LOG_PROB]).abs().where(is_fresh, 0).double()
        self.sums.index_add_(0, extras[SERVER].long(), torch.stack([is_fresh.double(), gaps, gaps.square()], dim=1))
        return self._objective.losses(predictions)


class _GapMeasuringSequenceObjective(GapMeasuringObjective, SequenceObjective):
    """A `GapMeasuringObjective` around a `SequenceObjective`, whose group losses it passes on."""

    def __init__(self, objective: SequenceObjective, servers: int, device: torch.device) -> None:
        super().__init__(objective, servers, device)
        self._group_losses = objective.group_losses
        self.group_metric_names = objective.group_metric_names

    def group_losses(self, sequences: Sequences) -> Tensor:
        return self._group_losses(sequences)


def measuring_gaps(objective: Objective, servers: int, device: torch.device) -> GapMeasuringObjective:
    """Returns an objective with the same losses, which also measures the gaps of that many servers."""
    if isinstance(objective, SequenceObjective):
        return _GapMeasuringSequenceObjective(objective, servers, device)
    return GapMeasuringObjective(objective, servers, device)


def is_clearly_over(limit: float, tokens: float, gap_sum: float, square_sum: float) -> bool:
    """Returns whether the mean of some tokens' gaps is over `limit` by more than chance explains."""
    if tokens < _LEAST_TOKENS:
        return False
    mean = gap_sum / tokens
    standard_error = math.sqrt(max(0.0, square_sum / tokens - mean**2) / (tokens - 1))
    return mean - _STANDARD_ERRORS * standard_error > limit


class ServerCheck(BuiltIn):
    """Raises an error on every rank if a server's gap is over `rl.max_logprob_gap`."""

    def __init__(self, objective: GapMeasuringObjective, settings: RlConfig) -> None:
        self._sums = objective.sums
        self._settings = settings

    def before_update(self) -> None:
        totals = self._sums * self.run.model.reports_losses
        self._sums.zero_()
        dist.all_reduce(totals)
        limit = self._settings.max_logprob_gap or math.inf
        findings = [
            f"{url} has a logprob_gap of {gap_sum / tokens:.2f} over {tokens:,.0f} tokens."
            for url, (tokens, gap_sum, square_sum) in zip(self._settings.servers, totals.tolist(), strict=True)
            if is_clearly_over(limit, tokens, gap_sum, square_sum)
        ]
        if findings:
            raise DivergedError(
                f"Step {self.run.steps_done + 1} was not taken, because a server does not seem to hold the trainer's "
                f"weights. {' '.join(findings)} The limit is rl.max_logprob_gap={limit}.\n"
                "Check that the address leads to one server, that no other run reloads it, and that vLLM has "
                "--logprobs-mode processed_logprobs. Then resume the run."
            )
