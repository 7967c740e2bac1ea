"""Says once in each phase, and after each resume, how the planner's memory compares with the real."""

from k3mega.base.console import is_first_rank, say
from k3mega.train.loop import Callback, Metrics, Trainer


class PeakMemory(Callback):
    """It waits for the second step, which is the first to start with all that an update leaves behind."""

    def __init__(self, trainer: Trainer) -> None:
        super().__init__(trainer)
        self._steps, self._seen = 0, trainer.progress.tokens

    def after_step(self, metrics: Metrics) -> None:
        self._steps += 1
        if self._steps == 2 or (self._steps == 1 and self.trainer.is_last_step):
            line = self.trainer.memory.report(self.trainer.phase.batch_tokens(self._seen))
            say(line)
            if is_first_rank():
                with (self.trainer.job.folder / "train.log").open("a") as log:
                    log.write(f"{line}\n")
