"""Writes `metrics.jsonl`."""

import os

from k3mega.tracking.metrics_log import METRICS, encode, end_of_step
from k3mega.train.loop import Callback, Metrics, Trainer


class MetricsFile(Callback):
    def __init__(self, trainer: Trainer) -> None:
        super().__init__(trainer)
        self._file = (trainer.job.folder / METRICS).open("a")
        # Steps after the checkpoint are about to run again.
        self._file.truncate(end_of_step(trainer.job.folder, trainer.progress.step))

    def after_step(self, metrics: Metrics) -> None:
        self._file.write(encode(metrics))
        self._file.flush()
        if self.trainer.checkpoint_is_due:
            os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()
