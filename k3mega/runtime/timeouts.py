"""How long a rank waits for another: longer than the watchdog, which alone can tell who is at fault."""

import os
from datetime import timedelta

# NCCL's monitor counts milliseconds in 32 bits, which last 24 days.
LONGEST = timedelta(days=20)
_MARGIN_SECONDS = 600.0
_patience = 1800.0


def bounded(hang_seconds: float) -> float:
    return min(hang_seconds, LONGEST.total_seconds() - _MARGIN_SECONDS)


def outlast(hang_seconds: float) -> None:
    """Call it before the ranks connect."""
    global _patience
    _patience = max(_patience, bounded(hang_seconds))


def patience() -> float:
    """The most seconds that a watchdog may be given."""
    return _patience


def group_timeout() -> timedelta:
    return timedelta(minutes=-(-(_patience + _MARGIN_SECONDS) // 60))  # megatron-core takes whole minutes


def hold_back_nccl_monitor() -> None:
    """It aborts a rank whose CUDA calls block for 8 minutes, as they may behind a collective that waits."""
    name = "TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC"
    os.environ[name] = str(max(int(group_timeout().total_seconds()), int(os.environ.get(name) or 0)))
