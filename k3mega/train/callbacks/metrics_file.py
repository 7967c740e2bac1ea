"""Writes `metrics.jsonl`."""

import os

from k3mega.tracking.metrics_log import METRICS, encode, end_of_step
from k3mega.train.callback import Metrics
from k3mega.train.loop import BuiltIn


class MetricsFile(BuiltIn):
    first_rank_only = True

    def start(self) -> None:
        trainer = self.run
        self._file = (trainer.folder / METRICS).open("a")
        # Steps after the checkpoint are about to run again.
        self._file.truncate(end_of_step(trainer.folder, trainer.progress.step))

    def after_step(self, metrics: Metrics) -> None:
        self._file.write(encode(metrics))
        self._file.flush()
        if self.run.checkpoint_is_due:
            os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()
