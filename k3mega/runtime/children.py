"""What a process that k3mega starts does first."""

import ctypes
import gc
import signal
import sys

from k3mega.runtime.collector import note_our_program

_PR_SET_PDEATHSIG = 1


def die_with_parent() -> None:
    """Has Linux kill this process when its parent dies, even if the parent was killed outright."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def begin_as_a_child() -> None:
    """Prepares a process that `multiprocessing` has started: it dies with its parent, and collects none of its objects.

    Collecting one of the parent's old process groups would wait for threads that a fork lacks. The collector would also
    touch, and so copy, every page that a fork shares with its parent.
    """
    gc.freeze()
    die_with_parent()
    note_our_program()
