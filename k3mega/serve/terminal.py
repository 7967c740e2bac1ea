"""What `k3mega generate` does with an engine."""

import json
import sys
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from k3mega.base.errors import UserError
from k3mega.engine.replies import Reply
from k3mega.engine.request import Request
from k3mega.serve.codec import Codec

if TYPE_CHECKING:
    from k3mega.engine.engine import Engine


def _within(context: int, sampling: Request, prompt: list[int]) -> Request:
    """A huge --max-tokens means: until the model stops."""
    return replace(sampling, prompt=prompt, max_tokens=max(1, min(sampling.max_tokens, context - len(prompt))))


def continue_text(text: str, sampling: Request, engine: "Engine", codec: Codec) -> None:
    engine.check((reply := codec.continuing(_within(engine.context, sampling, codec.encode(text)))).request)
    print(text, end="", flush=True)
    for _, deltas in engine.read([reply]):
        print("".join(delta.text for delta in deltas), end="", flush=True)
    print()


def _typed_lines() -> Iterable[str]:
    while True:
        print("> " * sys.stdin.isatty(), end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        yield from filter(None, [line.strip()])


def converse(first: str | None, sampling: Request, engine: "Engine", codec: Codec) -> None:
    """Thinking goes to stderr. With no `first` message, each line of stdin is a turn."""
    messages: list[dict[str, Any]] = []
    for text in _typed_lines() if first is None else [first]:
        messages.append({"role": "user", "content": text})
        ids, options = codec.render({"messages": messages})
        reply, was_thinking = codec.replying(_within(engine.context, sampling, ids), options), False
        for field, piece in (delta for _, deltas in engine.read([reply]) for delta in deltas):
            print("\n" * (was_thinking and field == "content"), end="", file=sys.stderr, flush=True)
            was_thinking = field != "content"
            print(piece, end="", file=sys.stderr if was_thinking else sys.stdout, flush=True)
        print(flush=True)
        messages.append(message := reply.message())
        for call in message.get("tool_calls", []):
            print(json.dumps(call["function"], ensure_ascii=False), flush=True)
        if problem := message.get("format_error") or "it reached --max-tokens" * (reply.finish_reason == "length"):
            print(f"Warning: The reply ends early: {problem}.", file=sys.stderr)


def read_prompts(path: Path) -> dict[int, dict[str, Any]]:
    """By line."""
    try:
        lines = path.read_text("utf-8-sig").split("\n")
    except (OSError, UnicodeError) as error:
        raise UserError(f"--prompts {path} cannot be read: {error}. Give JSON Lines in UTF-8.") from None
    records = {}
    for number, line in ((number, line) for number, line in enumerate(lines, 1) if line.strip()):
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", "It is too large")
            raise UserError(f"{path}, line {number}: this is no JSON object. {reason}.") from None
        if not isinstance(record, dict) or not (record.get("messages") or isinstance(record.get("prompt"), str)):
            raise UserError(f"{path}, line {number}: this is no JSON object with `messages`, or with `prompt` as text.")
        records[number] = record
    if not records:
        raise UserError(f"--prompts {path} is empty. Give a JSON object on each line.")
    return records


def _reply_to(record: dict[str, Any], as_chat: bool, sampling: Request, codec: Codec, context: int) -> Reply:
    if not (record.get("messages") or as_chat):
        return codec.continuing(_within(context, sampling, codec.encode(record["prompt"])))
    asked = record.get("messages") or [{"role": "user", "content": record["prompt"]}]
    ids, options = codec.render({key: record.get(key) for key in ("system", "tools", "options")} | {"messages": asked})
    return codec.replying(_within(context, sampling, ids), options)


def answer_all(
    path: Path, records: dict[int, dict[str, Any]], as_chat: bool, sampling: Request, engine: "Engine", codec: Codec
) -> None:
    """Prints each record with its answer, in the file's order."""
    replies, waiting = [], list(records.values())
    for place, (number, record) in enumerate(records.items()):
        try:
            own = replace(sampling, seed=(sampling.seed + place) % 2**63)
            replies.append(_reply_to(record, as_chat, own, codec, engine.context))
            engine.check(replies[-1].request)
        except UserError as error:
            raise UserError(f"{path}, line {number}: {error}") from None
    printed = 0
    for _ in engine.read(replies):
        while printed < len(replies) and (reply := replies[printed]).finish_reason:
            answer = {key: x for key, x in reply.message().items() if key != "role"}
            print(json.dumps({"input": waiting[printed], **answer, "finish_reason": reply.finish_reason}), flush=True)
            printed += 1
