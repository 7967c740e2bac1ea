"""`metrics.jsonl`: one line for each optimiser step. It does not import torch."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from k3mega.base.errors import UserError

METRICS = "metrics.jsonl"


def encode(metrics: dict[str, Any]) -> str:
    """JSON has no NaN or infinity, so they become null."""
    plain = json.loads(json.dumps(metrics, default=_as_numbers), parse_constant=lambda _: None)
    return json.dumps(plain) + "\n"


def _as_numbers(value: Any) -> Any:
    """A callback may add tensors and NumPy's values."""
    if not hasattr(value, "tolist"):
        raise UserError(f"A callback added a {type(value).__name__} to the metrics. Add numbers, strings or lists.")
    return value.tolist()


def read_metrics(folder: Path, offset: int = 0) -> Iterator[tuple[dict[str, Any], int]]:
    """Each whole line from byte `offset` on, with the offset of its end."""
    if not (folder / METRICS).exists():
        return
    with (folder / METRICS).open("rb") as file:
        file.seek(offset)
        for line in file:
            try:
                metrics = json.loads(line)
            except ValueError:
                return  # torn by a crash, or still being written
            if not line.endswith(b"\n"):
                return
            offset += len(line)
            yield metrics, offset


def end_of_step(folder: Path, step: int) -> int:
    """The byte offset at which the lines up to `step` end."""
    return max((end for metrics, end in read_metrics(folder) if metrics["step"] <= step), default=0)
