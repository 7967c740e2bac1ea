"""One optimiser step over one global batch."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from k3mega.batch.micro_batch import RankBatch
from k3mega.batch.row import HASH_MODULUS
from k3mega.model.auxiliary_loss import auxiliary_means
from k3mega.model.rank_model import RankModel
from k3mega.model_description.mixers import auxiliary_loss_names
from k3mega.objectives.accumulator import ObjectiveAccumulator
from k3mega.objectives.groups import GroupLosses
from k3mega.objectives.next_token import NextToken
from k3mega.objectives.objective import Objective, SequenceObjective
from k3mega.optim.optimiser import Optimiser
from k3mega.train.reference import FrozenModel

_HALF_HASH = math.isqrt(HASH_MODULUS)
_NEXT_TOKEN = NextToken()


@dataclass(frozen=True)
class StepResult:
    """What one step measured, the same on every rank. Each loss is a weighted mean over the global batch."""

    loss: float
    """The next token's cross-entropy, whatever the objective."""
    mtp_loss: float | None
    grad_norm: float
    clipped_heads: int
    data_hash: str
    skipped: bool
    objective_metrics: dict[str, float]
    auxiliary_losses: dict[str, float]
    """The token mixers' own losses, such as `indexer_loss`. Each is a mean over layers and tokens, without the pads."""

    @property
    def objective_loss(self) -> float:
        return self.objective_metrics.get("objective/loss", self.loss)

    def metrics(self) -> dict[str, Any]:
        own = {key: value for key, value in vars(self).items() if not isinstance(value, dict | None)}
        return own | self.objective_metrics | self.auxiliary_losses


def accumulate_gradients(
    model: RankModel, batch: RankBatch, objective: Objective, reference: FrozenModel | None = None
) -> tuple[Tensor, ObjectiveAccumulator]:
    """Runs a batch's forward and backward passes, and leaves the objective's gradient in the model.

    Returns this rank's share of the two heads' cross-entropies, and of the objective's loss and metrics.
    """
    if reference:
        batch = reference.score(batch)
    groups = preview = None
    if isinstance(objective, SequenceObjective):
        groups = GroupLosses(objective, batch.totals, model)
        if batch.totals.splits_groups:
            groups.see_whole_batch(batch.micro_batches)
        else:
            preview = groups.see_micro_batch
    accumulator = ObjectiveAccumulator(objective, model.device, groups)
    return model.backward(batch, accumulator.token_losses, preview), accumulator


def measure_groups(
    model: RankModel, batch: RankBatch, objective: SequenceObjective, reference: FrozenModel | None = None
) -> dict[str, float]:
    """Returns the mean of a batch's group losses, and its group metrics. It runs forward only, on every rank."""
    groups = GroupLosses(objective, batch.totals, model)
    groups.see_whole_batch((reference.score(batch) if reference else batch).micro_batches)
    sums = groups.sums.flatten() * model.reports_losses
    dist.all_reduce(sums)
    return groups.means(sums.tolist())


def train_step(
    model: RankModel,
    optimiser: Optimiser,
    batch: RankBatch,
    lr: float,
    objective: Objective = _NEXT_TOKEN,
    limits: tuple[float, float] = (math.inf, math.inf),
    before_update: Callable[[], None] = lambda: None,
    reference: FrozenModel | None = None,
) -> StepResult:
    """Accumulates gradients over a batch's micro-batches, and updates the weights.

    The update is skipped if the batch weighs nothing, or if the loss or the gradient norm is not finite or is past its
    entry in `limits`.
    """
    routers = model.routers
    biases = [router.expert_bias.clone() for router in routers]
    for router in routers:
        router.load.zero_()

    optimiser.zero_grad()
    sums, accumulator = accumulate_gradients(model, batch, objective, reference)

    groups = model.groups
    clipped = optimiser.qk_clip.measure() * (groups.dp_cp.rank() == 0) if optimiser.qk_clip else sums.new_zeros(())
    # The batch's hash is sent in pieces small enough for their sums over all ranks to be exact in fp64.
    own_hash = batch.hash if model.reports_losses and groups.cp.rank() == 0 else 0
    halves = divmod(own_hash, _HALF_HASH)
    whole_numbers = (sums.new_full((), number) for number in halves)
    scalars = torch.stack([clipped, optimiser.squared_gradient_norm(), *whole_numbers])
    auxiliary = model.auxiliary_sums()
    totals = torch.cat([sums, scalars, auxiliary, accumulator.own_share() * model.reports_losses])
    dist.all_reduce(totals)
    # The one place where the step waits for the device: it decides whether to take the update.
    loss, mtp_loss, clipped_heads, squared_norm, high, low, *rest = totals.tolist()
    auxiliary_totals = rest[: len(auxiliary)]
    objective_metrics = rest[len(auxiliary) :]
    before_update()

    weight = batch.totals.weight or math.nan
    result = StepResult(
        loss=loss / weight,
        mtp_loss=mtp_loss / (batch.totals.mtp_weight or 1) if model.architecture.mtp.enabled else None,
        grad_norm=math.sqrt(squared_norm),
        clipped_heads=int(clipped_heads),
        data_hash=f"{(int(high) * _HALF_HASH + int(low)) % HASH_MODULUS:012x}",
        skipped=False,
        objective_metrics=accumulator.means(objective_metrics, weight),
        auxiliary_losses=auxiliary_means(auxiliary_totals, auxiliary_loss_names(model.architecture)),
    )
    is_finite = math.isfinite(result.loss + result.objective_loss + mtp_loss + result.grad_norm)
    if is_finite and result.objective_loss <= limits[0] and result.grad_norm <= limits[1]:
        optimiser.update(lr, result.grad_norm)
        return result
    for router, bias in zip(routers, biases, strict=True):
        router.expert_bias.copy_(bias)
        router.bias_was_loaded()
    return replace(result, skipped=True)
