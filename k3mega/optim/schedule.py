"""The learning rate, as a function of tokens alone, so that batch size and phases do not bend it."""

import math
from collections.abc import Callable

from k3mega.config.schema import Config, OptimConfig

# From the share of a decay that is done, the share of the fall that is still to come.
_SHAPES: dict[str, Callable[[float], float]] = {
    "linear": lambda done: 1 - done,
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
    "1-sqrt": lambda done: 1 - math.sqrt(done),
}


def learning_rate(config: Config, tokens: int, total: int) -> float:
    """For the step that brings the run to `tokens` of `total`."""
    if not config.init.cooldown_tokens:
        return scheduled_rate(config.optim, tokens, total)
    parent, final = config.init.parent, final_rate(config.optim)
    done = min(1.0, (tokens - parent.tokens) / (total - parent.tokens))
    return final + (parent.lr - final) * _SHAPES[config.init.cooldown_shape](done)


def final_rate(optim: OptimConfig) -> float:
    return optim.lr * optim.final_lr_ratio


def warm_up_share(optim: OptimConfig, total: int) -> float:
    return optim.warmup if optim.warmup_tokens is None else optim.warmup_tokens / total


def scheduled_rate(optim: OptimConfig, tokens: int, total: int) -> float:
    progress, warmup = min(1.0, tokens / total), warm_up_share(optim, total)
    if progress <= warmup:
        return optim.lr * progress / warmup
    if optim.schedule == "cosine":
        height = (1 + math.cos(math.pi * (progress - warmup) / (1 - warmup))) / 2
    else:
        height = min(1.0, (1 - progress) / optim.decay) if optim.decay else 1.0
    return optim.lr * (optim.final_lr_ratio + (1 - optim.final_lr_ratio) * height)
