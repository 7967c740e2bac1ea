"""A run's `episodes/` folder: some steps' episodes, as `k3mega rollout` writes them. It does not import torch."""

import json
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from k3mega.base.files import write_atomically

FOLDER = "episodes"
_SHOWN = 32


def path_of(run: Path, step: int) -> Path:
    return run / FOLDER / f"step_{step:08d}.jsonl"


def write_episodes(run: Path, step: int, records: list[dict[str, Any]]) -> None:
    (run / FOLDER).mkdir(exist_ok=True)
    write_atomically(path_of(run, step), "".join(json.dumps(record) + "\n" for record in records))


def forget_after(run: Path, step: int) -> None:
    for path in (run / FOLDER).glob("step_*.jsonl"):
        if path.name > path_of(run, step).name:
            path.unlink()


def _indented(label: str, text: object) -> str:
    """Every line of the model's stands behind a bar, so that none can pass for a heading."""
    return "\n".join([f"  {label}", *(f"    | {line}" for line in str(text).splitlines())])


def _lines(record: dict[str, Any]) -> Iterator[str]:
    yield "{env}, task {task!r}, sample {sample}: reward {reward}, ended by {ending}".format(**record)
    for message in record["messages"]:
        if thinking := message.get("reasoning_content"):
            yield _indented("thinking", thinking)
        if message.get("content") or not message.get("tool_calls"):
            yield _indented(message["role"], message.get("content"))
        for call in message.get("tool_calls") or []:
            yield _indented(f"call of {call['function']['name']!r}", call["function"]["arguments"])
    yield _indented("problem", record["problem"]) + "\n" if "problem" in record else ""


def as_text(path: Path) -> str:
    """Of its first episodes."""
    with path.open("rb") as lines:
        return "\n".join(line for each in islice(lines, _SHOWN) for line in _lines(json.loads(each)))
