"""Stops a run that has stopped learning."""

from k3mega.base.errors import DivergedError
from k3mega.train.loop import Callback, Metrics


class SkipStreak(Callback):
    def after_step(self, metrics: Metrics) -> None:
        if metrics["step"] in self.trainer.config.data.skip_steps:
            return
        streak = self.state["steps"] = self.state.get("steps", 0) + 1 if metrics["skipped"] else 0
        if streak < self.trainer.config.train.max_skipped_steps:
            return
        self.trainer.saver.wait()
        good = self.trainer.job.store.before(metrics["step"] - streak + 1)
        advice = f"The last good checkpoint is {good}." if good else "There is no checkpoint from before that."
        raise DivergedError(
            f"Steps {metrics['step'] - streak + 1} to {metrics['step']} were all skipped, so the run has diverged. "
            f"{advice} Try a lower optim.lr, or data.skip_steps, in a branch: "
            "init.from=CHECKPOINT init.branch=true run.dir=NEW."
        )
