"""Real training steps on CPU ranks, measured and set beside the plan."""

import gc
from collections import Counter
from dataclasses import dataclass

from k3mega.plan.estimate import Estimate
from k3mega.plan.setup import set_up
from tests.support.live_bytes import LiveBytes
from tests.support.traffic import Traffic
from tests.support.training import batches, from_all_ranks, with_trainer

MOCK_RUN = ["train", "cluster=cpu", "data.mock=true", "logging.mlflow=false", "run.dir=run"]


@dataclass
class Measured:
    estimate: Estimate
    peaks: list
    """By pipeline rank: the most bytes that any of its ranks held in tensors."""
    handed: dict
    """Bytes that all ranks handed to collectives, by kind of parallelism."""


def _kind(transfer):
    """None for what the plan leaves out: whole numbers, QK-clip's maxima, and the step's scalars."""
    if transfer.operation == "send" or transfer.group == "embd":
        return "pp"
    if (
        not transfer.is_values
        or transfer.group == "other"
        or ((transfer.group, transfer.operation) == ("dp_cp", "allreduce_") and transfer.bytes < 512)
    ):
        return None
    return "dp" if "dp" in transfer.group else transfer.group[:2]


def measure(*overrides):
    """Of the second step, which starts with all that the first leaves behind."""

    def run(trainer):
        first, second = batches(trainer, 2)
        trainer.step(first)
        live = LiveBytes()
        live.follow_what_exists()
        with live, Traffic(trainer.model.groups) as traffic:
            trainer.step(second)
        ranks = from_all_ranks([(trainer.model.groups.pp.rank(), live.peak, traffic.transfers)])
        return set_up(trainer.config, trainer.phase), ranks

    # The ranks are forked, and must not count the tensors of other tests.
    gc.freeze()
    try:
        setup, ranks = with_trainer([*MOCK_RUN, *overrides], run)
    finally:
        gc.unfreeze()
    peaks = [max(peak for stage, peak, _ in ranks if stage == wanted) for wanted in range(setup.layout.pp)]
    handed, left_out = Counter(), 0
    for transfer in (transfer for *_, own in ranks for transfer in own):
        handed[_kind(transfer)] += transfer.bytes
        left_out += transfer.bytes * (transfer.is_values and _kind(transfer) is None)
    assert left_out < 512 * len(ranks), "more than scalars went uncounted"
    del handed[None]
    return Measured(Estimate(setup), peaks, dict(handed))
