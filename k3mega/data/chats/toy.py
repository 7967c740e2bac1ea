"""The conversations of `recipe=tiny_sft`: reverse some digits, or ask a tool for a key's value and pass that on."""

import json
import random
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

from k3mega.base.files import write_atomically

TOOLS = [{"type": "function", "function": {"name": "get"}}]
_DIGITS = "0123456789"


def reversal(digits: str) -> dict[str, Any]:
    return {"messages": [{"role": "user", "content": f"flip {digits}"}, {"role": "assistant", "content": digits[::-1]}]}


def look_up(key: str, value: str) -> dict[str, Any]:
    call = {"id": "1", "type": "function", "function": {"name": "get", "arguments": {"key": key}}}
    messages = [
        {"role": "user", "content": f"get {key}"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": value},
        {"role": "assistant", "content": value},
    ]
    return {"messages": messages, "tools": TOOLS}


def prompts(length: int, held_out: bool) -> list[str]:
    """A tenth of them, those whose digits add up to a multiple of ten, are in no conversation."""
    every = map("".join, product(_DIGITS, repeat=length))
    return [digits for digits in every if (sum(map(int, digits)) % 10 == 0) == held_out]


def conversations() -> Iterator[dict[str, Any]]:
    rng = random.Random(0)
    yield from map(reversal, prompts(4, held_out=False))
    for key in prompts(2, held_out=False) * 6:
        yield look_up(key, _DIGITS[int(10 * rng.random())])  # only `random()` is the same in every Python


def write_toy_chats(path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, "".join(json.dumps(each) + "\n" for each in conversations()))
