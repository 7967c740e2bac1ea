"""Keeps the records from which `k3mega documents` works."""

from k3mega.data.cursor_log import write_record
from k3mega.train.loop import Callback, Metrics, Trainer


class DataLog(Callback):
    def __init__(self, trainer: Trainer) -> None:
        super().__init__(trainer)
        self._write()

    def after_step(self, metrics: Metrics) -> None:
        if self.trainer.checkpoint_is_due:
            self._write()

    def _write(self) -> None:
        write_record(self.trainer.job.folder, self.trainer.config, self.trainer.progress)
