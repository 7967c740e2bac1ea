"""Keeps Python's garbage collector from walking through the libraries' objects, which live as long as the process.

Importing megatron-core makes very many of them. The collector would spend a second on them meanwhile, and two more
when the program ends.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_is_our_program = False


def note_our_program() -> None:
    """Records that this process runs one of k3mega's programs, and not a user's that calls `k3mega.api`."""
    global _is_our_program
    _is_our_program = True


@contextmanager
def collector_paused() -> Iterator[None]:
    """Keeps the collector from running, for work that makes many objects and little garbage."""
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_collecting:
            gc.enable()


@contextmanager
def importing_libraries() -> Iterator[None]:
    """Pauses the collector. In our own programs, it then leaves out all that exists so far, for good.

    A user's program may hold a model of its own by now, whose cycles must still be freed when it lets go of it.
    """
    with collector_paused():
        try:
            yield
        finally:
            if _is_our_program:
                gc.freeze()
