"""`metrics.jsonl`: one line for each optimiser step. It does not import torch."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

METRICS = "metrics.jsonl"


def encode(metrics: dict[str, Any]) -> str:
    """JSON has no NaN or infinity, so they become null."""
    finite = {
        key: None if isinstance(value, float) and not math.isfinite(value) else value for key, value in metrics.items()
    }
    return json.dumps(finite) + "\n"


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
