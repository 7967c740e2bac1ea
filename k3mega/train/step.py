"""One optimiser step over one global batch."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed as dist

from k3mega.batch.loader import LoadedBatch
from k3mega.data.mixture import HASH_MODULUS
from k3mega.model.rank_model import RankModel
from k3mega.optim.optimiser import Optimiser

_HALF_HASH = math.isqrt(HASH_MODULUS)


@dataclass(frozen=True)
class StepResult:
    """The same on every rank."""

    loss: float
    mtp_loss: float
    grad_norm: float
    clipped_heads: int
    data_hash: str
    skipped: bool


def train_step(
    model: RankModel,
    optimiser: Optimiser,
    batch: LoadedBatch,
    lr: float,
    limits: tuple[float, float] = (math.inf, math.inf),
    before_update: Callable[[], None] = lambda: None,
) -> StepResult:
    """The step is skipped if its loss or its gradient norm is not finite, or passes its limit."""
    routers = model.routers
    biases = [router.expert_bias.clone() for router in routers]
    for router in routers:
        router.load.zero_()

    optimiser.zero_grad()
    # Gradients are divided by the count of next-token targets, and MTP has slightly fewer.
    targets, mtp_targets = (max(1, count) for count in batch.targets)
    sums = model.backward(batch.micro_batches, model.architecture.mtp.loss_weight * targets / mtp_targets)

    groups = model.groups
    clipped = optimiser.qk_clip.measure() * (groups.dp_cp.rank() == 0) if optimiser.qk_clip else sums.new_zeros(())
    # In halves, whose sums over any number of ranks are exact in fp64.
    halves = divmod(batch.hash * (model.reports_losses and groups.cp.rank() == 0), _HALF_HASH)
    scalars = [clipped, optimiser.squared_gradient_norm(), *(sums.new_full((), half) for half in halves)]
    totals = torch.cat([sums, torch.stack(scalars)])
    dist.all_reduce(totals)
    # The one place where the host waits for the device: it decides whether to take the update.
    loss, mtp_loss, clipped_heads, squared_norm, high, low = totals.tolist()
    grad_norm = math.sqrt(squared_norm)
    before_update()

    skipped = not math.isfinite(loss + mtp_loss + grad_norm) or loss / targets > limits[0] or grad_norm > limits[1]
    if skipped:
        for router, bias in zip(routers, biases, strict=True):
            router.expert_bias.copy_(bias)
            router.bias_was_loaded()
    else:
        optimiser.update(lr, grad_norm)
    digest = f"{(int(high) * _HALF_HASH + int(low)) % HASH_MODULUS:012x}"
    return StepResult(loss / targets, mtp_loss / mtp_targets, grad_norm, int(clipped_heads), digest, skipped)
