"""Activation recomputation that modules can notice, so that they count each token once."""

from collections.abc import Callable
from contextlib import nullcontext
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

_replaying = ContextVar("replaying", default=False)


class _Replay:
    """A class, because nested recomputation enters the same context more than once."""

    def __enter__(self) -> None:
        self._token = _replaying.set(True)

    def __exit__(self, *_: Any) -> None:
        _replaying.reset(self._token)


def is_counted(module: nn.Module) -> bool:
    """Whether this pass is training's first over its tokens: not a validation, and not a recomputation."""
    return module.training and not _replaying.get()


def run(function: Callable[..., Tensor], *args: Any, recompute: bool) -> Tensor:
    """Calls `function`. With `recompute` it keeps only the arguments, and backward calls it again."""
    if not (recompute and torch.is_grad_enabled()):
        return function(*args)
    # Stopping early could skip a collective on some ranks only.
    with set_checkpoint_early_stop(False):
        return checkpoint(
            function,
            *args,
            use_reentrant=False,
            preserve_rng_state=False,
            context_fn=lambda: (nullcontext(), _Replay()),
        )
