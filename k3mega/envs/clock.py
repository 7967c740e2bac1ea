"""`env.timeout` is for an environment that hangs. A wait with a limit of its own, as on the agent's code, is apart."""

from collections.abc import Callable
from contextvars import ContextVar

RESTART: ContextVar[Callable[[float], None] | None] = ContextVar("restart", default=None)


def allow(seconds: float) -> None:
    """The current episode's clock starts again, after that long."""
    if restart := RESTART.get():
        restart(seconds)
