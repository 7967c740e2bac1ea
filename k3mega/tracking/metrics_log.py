"""`metrics.jsonl`: one line for each optimiser step. It does not import torch."""

import io
import json
import os
import re
import sys
from collections.abc import Iterator
from itertools import pairwise, takewhile
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from k3mega.base.console import note
from k3mega.base.errors import UserError

METRICS = "metrics.jsonl"
_START = re.compile(rb'\{"step": ')
_TAIL_BYTES = 1 << 20


def encode(metrics: dict[str, Any]) -> str:
    """JSON has no NaN or infinity, so they become null."""
    plain = json.loads(json.dumps(metrics, default=_as_numbers), parse_constant=lambda _: None)
    return json.dumps(plain) + "\n"


def _as_numbers(value: Any) -> Any:
    """A callback may add tensors and NumPy's values."""
    if not hasattr(value, "tolist"):
        raise UserError(f"A callback added a {type(value).__name__} to the metrics. Add numbers, strings or lists.")
    return value.tolist()


def _parsed(line: bytes) -> dict[str, Any] | None:
    try:
        metrics = from_json(line)  # three times as fast as `json`
    except ValueError:
        return None
    return metrics if isinstance(metrics, dict) and isinstance(metrics.get("step"), int) else None


def _records(line: bytes) -> list[tuple[int, dict[str, Any] | None]]:
    """With where each starts. Damage that takes a newline joins two lines, and one of them may still be whole."""
    if metrics := _parsed(line):
        return [(0, metrics)]
    starts = sorted({0, *(found.start() for found in _START.finditer(line))})
    return [(start, _parsed(line[start:end])) for start, end in pairwise([*starts, len(line)])]


def _warn(folder: Path, after: int | None) -> None:
    where = "at its start" if after is None else f"after step {after}"
    message = f"Warning: {folder / METRICS} has a damaged line {where}. It stays, and the other lines are read."
    print(message, file=sys.stderr, flush=True)  # stdout may be JSON
    note(message)


def read_metrics(folder: Path, offset: int = 0) -> Iterator[tuple[dict[str, Any], int]]:
    """Each step from byte `offset` on, with the offset of its line's end. It warns of damage, and reads on."""
    if not (folder / METRICS).exists():
        return
    with (folder / METRICS).open("rb") as file:
        file.seek(offset)
        step, has_warned = None, False
        for line in takewhile(lambda line: line.endswith(b"\n"), file):  # the last may still be being written
            offset += len(line)
            for _, metrics in _records(line) if line.strip() else []:
                if metrics:
                    step = metrics["step"]
                    yield metrics, offset
                elif not has_warned:
                    _warn(folder, step)
                    has_warned = True


def _backwards(folder: Path) -> Iterator[tuple[int, dict[str, Any] | None]]:
    """From the last record to the first, with where each starts. A start needs only the end of a gigabyte."""
    if not (folder / METRICS).exists():
        return
    with (folder / METRICS).open("rb") as file:
        end, size = file.seek(0, os.SEEK_END), _TAIL_BYTES
        while end:
            start = file.seek(max(0, end - size))
            lines = io.BytesIO(file.read(end - start)).readlines()[bool(start) :]  # the first may be cut
            size *= 1 if lines else 2
            for line in reversed(lines):
                end -= len(line)
                yield from ((end + at, metrics) for at, metrics in reversed(_records(line)) if line.strip())


def last_line(folder: Path) -> dict[str, Any]:
    return next((metrics for _, metrics in _backwards(folder) if metrics), {})


def end_of_step(folder: Path, step: int) -> int:
    """The byte offset at which the steps after `step` begin."""
    end = (folder / METRICS).stat().st_size if (folder / METRICS).exists() else 0
    for start, metrics in _backwards(folder):
        if metrics and metrics["step"] <= step:
            break
        end = start if metrics else end
    return end


def rewind(folder: Path, step: int) -> None:
    """Drops the steps after `step`, which are about to run again, and a last line that a crash tore."""
    if not (folder / METRICS).exists():
        return
    end = end_of_step(folder, step) if step else 0
    with (folder / METRICS).open("r+b") as file:
        file.truncate(end)
        file.seek(max(0, end - 1))
        if file.read(1) not in (b"", b"\n"):
            start, metrics = next(_backwards(folder), (0, None))
            if metrics is None:
                file.truncate(start)
                file.seek(max(0, start - 1))
            if metrics or file.read(1) not in (b"", b"\n"):
                file.write(b"\n")
    is_damaged = False
    for _, metrics in takewhile(lambda record: record[0] > end - 4 * _TAIL_BYTES, _backwards(folder)):
        if metrics and is_damaged:
            return _warn(folder, metrics["step"])
        is_damaged |= not metrics
    return _warn(folder, None) if is_damaged else None
