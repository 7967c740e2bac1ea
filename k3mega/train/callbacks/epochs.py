"""Reports when a source starts over."""

from k3mega.base.console import say
from k3mega.train.loop import Callback, Metrics


class Epochs(Callback):
    def after_step(self, metrics: Metrics) -> None:
        for name in self.trainer.mixture.streams:
            epoch = metrics[f"epoch/{name}"] = self.trainer.progress.data[name]["cursor"]["epoch"]
            # Only at powers of two, since a very small source starts over on every step.
            if epoch.bit_length() > self.state.get(name, 0).bit_length():
                say(f"Step {metrics['step']}: the source {name} is used up and starts over (epoch {epoch}).")
            self.state[name] = epoch
