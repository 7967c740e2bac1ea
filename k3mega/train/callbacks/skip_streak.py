"""Stops a run that has stopped learning."""

from k3mega.base.errors import DivergedError
from k3mega.train.callback import Metrics
from k3mega.train.loop import BuiltIn


class SkipStreak(BuiltIn):
    name = "SkipStreak"

    def after_step(self, metrics: Metrics) -> None:
        if metrics["step"] in self.run.config.data.skip_steps:
            return
        streak = self.state["steps"] = self.state.get("steps", 0) + 1 if metrics["skipped"] else 0
        if streak < self.run.config.train.max_skipped_steps:
            return
        self.run.saver.wait()
        good = self.run.saver.store.before(metrics["step"] - streak + 1)
        advice = f"The last good checkpoint is {good}." if good else "There is no checkpoint from before that."
        raise DivergedError(
            f"Steps {metrics['step'] - streak + 1} to {metrics['step']} were all skipped, so the run has diverged. "
            f"{advice} Try a lower optim.lr, or data.skip_steps, in a branch: "
            "init.from=CHECKPOINT init.branch=true run.dir=NEW."
        )
