"""The learning rate, as a function of tokens alone, so that batch size and phases do not bend it."""

import math

from k3mega.config.schema import OptimConfig


def learning_rate(optim: OptimConfig, tokens: int, total: int) -> float:
    """For the step that brings the run to `tokens` of `total`."""
    progress = min(1.0, tokens / total)
    if progress <= optim.warmup:
        return optim.lr * progress / optim.warmup
    if optim.schedule == "cosine":
        height = (1 + math.cos(math.pi * (progress - optim.warmup) / (1 - optim.warmup))) / 2
    else:
        height = min(1.0, (1 - progress) / optim.decay) if optim.decay else 1.0
    return optim.lr * (optim.final_lr_ratio + (1 - optim.final_lr_ratio) * height)
