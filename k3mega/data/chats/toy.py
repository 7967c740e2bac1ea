"""The data of the tiny recipes.

`recipe=tiny_sft` has conversations: reverse some digits, or ask a tool for a key's value and pass that on.
`recipe=tiny_dpo` has pairs: a hotel's guest is answered politely or curtly.
"""

import json
from collections.abc import Iterable, Iterator
from itertools import product
from pathlib import Path
from typing import Any

from k3mega.utils.files import write_atomically

TOOLS = [{"type": "function", "function": {"name": "get"}}]
DIGITS = "0123456789"


def reversal(digits: str) -> dict[str, Any]:
    return {"messages": [{"role": "user", "content": f"rev {digits}"}, {"role": "assistant", "content": digits[::-1]}]}


def look_up(key: str, value: str) -> dict[str, Any]:
    call = {"id": "1", "type": "function", "function": {"name": "get", "arguments": {"key": key}}}
    messages = [
        {"role": "user", "content": f"get {key}"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": value},
        {"role": "assistant", "content": value},
    ]
    return {"messages": messages, "tools": TOOLS}


def prompts(held_out: bool) -> list[str]:
    """Returns the digits to reverse.

    A tenth, those whose digits add up to a multiple of ten, are in no conversation.
    """
    every = map("".join, product(DIGITS, repeat=4))
    return [digits for digits in every if (sum(map(int, digits)) % 10 == 0) == held_out]


def conversations() -> Iterator[dict[str, Any]]:
    yield from map(reversal, prompts(held_out=False))
    yield from (look_up(key, value) for key, value in [*product(DIGITS, DIGITS)] * 8)


def pairs() -> Iterator[dict[str, Any]]:
    """Yields the toy preference pairs. The chosen reply is polite, and the rejected one is curt."""
    for number in range(1000):
        yield {"prompt": f"Hi, this is room {number}", "chosen": "Hello!", "rejected": "What?"}


def both_replies() -> Iterator[dict[str, Any]]:
    """Yields a conversation with each reply of each of the `pairs`, and some that ask for one of the two.

    Without those, the head would learn the same weights for both replies' first tokens, and DPO could only spoil the
    rest of the rejected one.
    """
    for pair in pairs():
        for side, request in (("chosen", "Greet me"), ("rejected", "Be curt, as if you had not heard")):
            yield from ({"prompt": prompt, "completion": pair[side]} for prompt in (pair["prompt"], request))


def toy_records(are_preferences: bool) -> Iterator[dict[str, Any]]:
    """Yields the records that a run trains on if it is given no `data.path`."""
    return pairs() if are_preferences else conversations()


def write_records(path: Path, records: Iterable[dict[str, Any]]) -> None:
    """Writes records as JSON Lines."""
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, "".join(json.dumps(each) + "\n" for each in records))
