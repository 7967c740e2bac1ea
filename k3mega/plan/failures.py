"""What failures and checkpoints cost: the share of a job's time that goes into steps that are kept."""

import math
from dataclasses import dataclass
from functools import cached_property

from k3mega.config.schema import Config
from k3mega.model_description.costs import FP32
from k3mega.model_description.counts import total_parameters
from k3mega.plan.estimate import Estimate
from k3mega.plan.speeds import pcie_seconds
from k3mega.runtime.watchdog import answer_seconds, step_limit

# Measured on two CPU cores by `k3mega bench scale`, at K3's size. A rate is the slower of its two figures.
_START_UP_S = 21.0  # the program, the later check of the corpus, the rank's start and the checkpoint's table
_TABLE_S = 0.9
_FIRST_TABLE_S = 7.0
_CHECKSUM_RATE, _LOAD_RATE, _SAVE_RATE = 1.9e9, 0.56e9, 0.29e9  # bytes a second, on one rank
_K3_CHECKPOINT_BYTES = 22.3e12
# Estimated from the time that Triton takes to compile each kernel's configurations, without and with `cp`.
_WARM_UP_S = {False: 84.0, True: 445.0}
_CRASH_NOTICED_S = 10.0  # slurm/task.sh's wait for the task that failed first


@dataclass(frozen=True)
class Failures:
    """The predicted cost of failures and checkpoints in a phase that would take `phase_s` seconds without them."""

    config: Config
    estimate: Estimate
    phase_s: float

    @property
    def _ranks(self) -> int:
        return self.estimate.setup.layout.ranks

    @property
    def _between_failures_s(self) -> float:
        cluster = self.config.cluster
        return 3600 * cluster.hours_between_failures * cluster.failure_gpus / self._ranks

    @cached_property
    def _bytes(self) -> int:
        return self.estimate.checkpoint_bytes

    def _storage_s(self, size: float, rank_rate: float) -> float:
        return size / min(self.config.cluster.storage_gb_per_s * 1e9, rank_rate * self._ranks)

    @property
    def save_s(self) -> float:
        """The seconds until a checkpoint is whole. Training goes on meanwhile."""
        return self._storage_s(self._bytes, _SAVE_RATE)

    @property
    def pause_s(self) -> float:
        """The seconds that training waits for a checkpoint's copy to the host, and for its table."""
        copying = pcie_seconds(self.config.cluster, self._bytes / self._ranks)
        return copying + _TABLE_S * self._bytes / _K3_CHECKPOINT_BYTES

    def _whole_steps(self, seconds: float) -> float:
        """Rounds an interval between checkpoints to whole steps. A save waits for the one before it."""
        step = self.estimate.step_seconds
        return step * max(1, math.ceil(max(seconds, self.save_s) / step - 1e-9))

    @property
    def interval_s(self) -> float:
        """The seconds between checkpoints, as the run's settings give them."""
        settings = self.config.checkpoint
        by_steps = settings.every * self.estimate.step_seconds
        by_clock = 60 * (settings.every_minutes or 0)
        return self._whole_steps(min(filter(None, (by_steps, by_clock, self.phase_s))))

    @property
    def best_interval_s(self) -> float:
        """Young's interval between checkpoints, at which the pauses cost as much as the steps that are lost."""
        return self._whole_steps(math.sqrt(2 * self.pause_s * self._between_failures_s))

    def costs(self, interval_s: float) -> dict[str, float]:
        """Returns the seconds that one failure costs, by cause, with a checkpoint every `interval_s`."""
        cluster, train, setup = self.config.cluster, self.config.train, self.estimate.setup
        hang = step_limit(train.hang_seconds, train.hang_factor, self.estimate.step_seconds)
        hang += answer_seconds(train.hang_seconds, train.hang_factor)
        # The weights are read for the model, and again as the optimiser's masters.
        per_weight = 17 / 32 if setup.lora_qat.lora.pack_experts else FP32
        loaded = self._bytes + per_weight * total_parameters(setup.model)
        return {
            "detection": cluster.hang_share * hang + (1 - cluster.hang_share) * _CRASH_NOTICED_S,
            "requeue": cluster.requeue_seconds,
            "start_up": _START_UP_S + cluster.connect_seconds + _FIRST_TABLE_S * self._bytes / _K3_CHECKPOINT_BYTES,
            "warm_up": _WARM_UP_S[setup.layout.cp > 1] if setup.gpu else 0.0,
            "checksums": loaded / self._ranks / _CHECKSUM_RATE,
            "loading": self._storage_s(loaded, _LOAD_RATE),
            "lost_steps": interval_s / 2 + self.save_s,
        }

    def useful_share(self, interval_s: float) -> float:
        """Returns the share of the job's time that goes into steps that are kept."""
        working = max(0.0, 1 - sum(self.costs(interval_s).values()) / self._between_failures_s)
        return working * interval_s / (interval_s + self.pause_s)

    def summary(self) -> dict[str, float | dict[str, float]]:
        """Returns the `failures` entry of a phase in the plan."""
        return {
            "hours_between": self._between_failures_s / 3600,
            "cost_s": self.costs(self.interval_s),
            "pause_s": self.pause_s,
            "checkpoint_interval_s": self.interval_s,
            "useful_share": self.useful_share(self.interval_s),
            "best_checkpoint_interval_s": self.best_interval_s,
            "best_useful_share": self.useful_share(self.best_interval_s),
        }
