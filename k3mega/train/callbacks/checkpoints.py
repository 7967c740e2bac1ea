"""Saves when a checkpoint is due."""

from k3mega.train.trainer import Callback, Metrics


class Checkpoints(Callback):
    def after_step(self, metrics: Metrics) -> None:
        if self.trainer.checkpoint_is_due:
            self.trainer.save()
