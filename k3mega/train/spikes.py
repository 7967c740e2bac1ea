"""Which steps are not learnt from."""

import math
import statistics

from k3mega.checkpoint.progress import Progress
from k3mega.config.schema import Config

_WINDOW, _LEAST = 64, 16


def limits(config: Config, progress: Progress, phase: str) -> tuple[float, float]:
    """The largest loss and gradient norm with which the next step is still taken."""
    if progress.step + 1 in config.data.skip_steps:
        return -math.inf, -math.inf
    recent = progress.recent.get(phase, [])
    if len(recent) < _LEAST:
        return math.inf, math.inf
    loss, norm = (statistics.median(values) or math.inf for values in zip(*recent, strict=True))
    return loss * (config.optim.loss_spike or math.inf), norm * (config.optim.grad_spike or math.inf)


def remember(progress: Progress, phase: str, loss: float, grad_norm: float) -> None:
    """Only steps that were taken. A new phase has other data and another batch, and starts afresh."""
    progress.recent = {phase: [*progress.recent.get(phase, []), [loss, grad_norm]][-_WINDOW:]}
