"""Time and memory of one piece of work, in a process that has done nothing else."""

import multiprocessing
import re
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path
from typing import Any

from k3mega.runtime.children import begin_as_a_child

Figures = dict[str, float]


def timed[T](work: Callable[[], T]) -> tuple[T, float]:
    """Returns the result of `work`, and the seconds that it took."""
    started = time.perf_counter()
    return work(), time.perf_counter() - started


def megabytes(*fields: str) -> float:
    """Returns the sum of these memory fields of /proc/self/status."""
    sizes = dict(re.findall(r"(\w+):\s+(\d+) kB", Path("/proc/self/status").read_text()))
    return sum(int(sizes[field]) for field in fields) * 1024 / 1e6


def with_peak(work: Callable[[], Any]) -> tuple[float, float]:
    """Runs `work`, and returns its seconds and the megabytes by which it raised peak memory."""
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    before = megabytes("VmRSS")
    return timed(work)[1], megabytes("VmHWM") - before


def _quietly[T](function: Callable[..., T], *arguments: Any) -> T:
    with redirect_stdout(StringIO()):
        return function(*arguments)


def in_a_fork[T](function: Callable[..., T], *arguments: Any) -> T:
    """Calls a function in a forked process, which has this one's imports and leaves no memory or limit behind."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork"), begin_as_a_child) as process:
        return process.submit(_quietly, function, *arguments).result()
