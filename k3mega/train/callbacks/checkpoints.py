"""Saves when a checkpoint is due."""

from k3mega.base.console import say
from k3mega.train.loop import Callback, Metrics


class Checkpoints(Callback):
    def after_step(self, metrics: Metrics) -> None:
        trainer, saver = self.trainer, self.trainer.saver
        saver.poll()
        if trainer.checkpoint_is_due:
            trainer.start_save()
        if trainer.is_last_step:
            saver.wait()
            saver.close()
            say(f"Saved step {metrics['step']} in {saver.whole_seconds:.1f} s.")
