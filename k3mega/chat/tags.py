"""Finds the thinking, tool calls and results that datasets write into a message's text, in other models' tags.

A tag between backticks is being talked about, and stays text.
"""

import ast
import json
import re
from contextlib import suppress
from typing import Any

from k3mega.chat.conversation import BadConversationError
from k3mega.chat.values import from_json, from_json_or_python

_THINKING = {
    "<think>": "</think>",
    "<thinking>": "</thinking>",
    "<seed:think>": "</seed:think>",
    "<Thought>": "</Thought>",
    "<|begin_of_thought|>": "<|end_of_thought|>",
    "◁think▷": "◁/think▷",
    "[THINK]": "[/THINK]",
}
_THINKING_TAG = re.compile("|".join(map(re.escape, [*_THINKING, *_THINKING.values()])))
_SOLUTIONS = {"<|begin_of_solution|>": "<|end_of_solution|>", "<Output>": "</Output>"}
_WRAPPED_ANSWER = re.compile(r"<answer>((?:(?!</answer>).)*+)</answer>", re.DOTALL)
_STOP_TOKENS = ("<|im_end|>", "<|eot_id|>", "<|endoftext|>", "<|end_of_text|>", "<|end|>", "<end_of_turn>", "</s>")
_CALLS = {"<tool_call>": "</tool_call>", "<TOOLCALL>": "</TOOLCALL>"}  # Hermes's and Nemotron's
_OTHER_CALLS = re.compile(
    r"<functioncall>|<function_calls?>|<function=|<tool_calls>|<TOOLCALL>|\[TOOL_CALLS\]|<\|python_tag\|>"
    r"|<\|tool_calls?(_section)?_(begin|start)\|>|<\|channel\|>|<\uff5ctool▁calls▁begin\uff5c>"
)


def _outside_code(text: str) -> str:
    """Blanks what stands between backticks, and keeps every other character's place."""
    return re.sub(r"```.*?```|`[^`\n]*`", lambda found: " " * len(found[0]), text, flags=re.DOTALL)


def without_stop_token(text: str) -> str:
    """Removes another model's stop token from the end of a reply. A `</s>` that closes an `<s>` is HTML, and stays."""
    end = text.rstrip()
    for token in _STOP_TOKENS:
        if end.endswith(token):
            return text if token == "</s>" and "<s>" in text else end.removesuffix(token).rstrip()
    return text


def split_thinking(text: str) -> tuple[str, str]:
    """Returns the thinking at the start of an assistant's text, and the reply that follows it."""
    thinking = ""
    start = text.lstrip()
    if opening := next((tag for tag in _THINKING if start.startswith(tag)), None):
        thinking, closing, text = start.removeprefix(opening).partition(_THINKING[opening])
        if not closing:
            raise BadConversationError(f"its {opening} is never closed, so the reply may have been cut short")
        text = text.lstrip()
        if wrapper := next((tag for tag in _SOLUTIONS if text.startswith(tag)), None):
            text = text.removeprefix(wrapper).rstrip().removesuffix(_SOLUTIONS[wrapper]).strip()
    elif "</think>" in text and "<think>" not in text and (end := _outside_code(text).find("</think>")) >= 0:
        # Some templates put the opening tag in the prompt, so the stored reply lacks it.
        thinking, text = text[:end], text[end:].removeprefix("</think>").lstrip()
    for opening, closing in _THINKING.items():
        if closing in text and closing in _outside_code(text):
            raise BadConversationError(f"it has {opening} tags after its reply has begun, and thinking comes first")
    return thinking.strip(), text


def split_unasked_format(thinking: str, reply: str, prompt: str) -> tuple[str, str]:
    """Takes a leading `<reasoning>` as thinking, and removes an `<answer>` around the reply that follows thinking.

    A prompt that names one of these tags asks for that format, so the tag then stays in the reply.
    """
    if not thinking and reply.lstrip().startswith("<reasoning>") and "<reasoning>" not in prompt:
        thinking, closing, reply = reply.lstrip().removeprefix("<reasoning>").partition("</reasoning>")
        if not closing:
            raise BadConversationError("its <reasoning> is never closed, so the reply may have been cut short")
        thinking = thinking.strip()
        reply = reply.lstrip()
    if thinking and "<answer>" not in prompt and (found := _WRAPPED_ANSWER.fullmatch(reply.strip())):
        reply = found[1].strip()
    return thinking, reply


def take_out_thinking(text: str) -> tuple[str, str]:
    """Returns the thinking of a sampled reply, wherever it stands, and the rest. An unclosed tag takes all after it."""
    with suppress(BadConversationError):
        thinking, rest = split_thinking(text)
        if not any(tag in rest for tag in _THINKING):
            return thinking, rest
    thoughts = []
    while found := _THINKING_TAG.search(_outside_code(text)):
        before = text[: found.start()]
        after = text[found.end() :]
        if found[0] in _THINKING:
            thought, _, after = after.partition(_THINKING[found[0]])
        else:
            thought, before = before, ""
        thoughts.append(thought.strip())
        text = before + after.lstrip()
    return "\n\n".join(filter(None, thoughts)), text


def _bodies(text: str, opening: str, closing: str) -> list[str]:
    """Returns what each pair of tags holds, in a text that must consist of nothing else."""
    *blocks, rest = text.split(closing)
    if rest.strip() or not all(block.lstrip().startswith(opening) for block in blocks):
        raise BadConversationError(f"it has text between or after its {opening} tags, or one that is never closed")
    return [block.lstrip().removeprefix(opening).strip() for block in blocks]


def _json_values(text: str) -> list[str]:
    """Splits a text that is several JSON values in a row. Any other text stays whole."""
    values = []
    rest = text
    with suppress(ValueError):
        while rest:
            end = json.JSONDecoder().raw_decode(rest)[1]
            values.append(rest[:end])
            rest = rest[end:].lstrip(", \t\r\n")
    return [text] if rest or not values else values


def python_calls(text: str) -> list[dict[str, Any]]:
    """Reads calls such as `f(a=1)`, one to a line, as Dolci writes them. Nothing is run."""
    constants = {"true": True, "false": False, "null": None}
    calls = []
    try:
        for line in ast.parse(text.strip()).body:
            call = line.value if isinstance(line, ast.Expr) else None
            if not isinstance(call, ast.Call) or call.args or not all(each.arg for each in call.keywords):
                raise ValueError
            arguments = {
                x.arg: constants[x.value.id] if isinstance(x.value, ast.Name) else ast.literal_eval(x.value)
                for x in call.keywords
            }
            calls.append({"name": ast.unparse(call.func), "arguments": from_json(json.dumps(arguments))})
    except (SyntaxError, ValueError, KeyError, TypeError, RecursionError, MemoryError):
        raise BadConversationError(
            "its `function_calls` are not calls such as f(a=1), with named, plain arguments. Give them as `tool_calls`"
        ) from None
    return calls


def split_calls(text: str) -> tuple[str, list[str]]:
    """Returns an assistant's text up to its first `<tool_call>`, and the JSON text of each call."""
    if "<tool_call>" not in text and not _OTHER_CALLS.search(text):
        return text, []
    visible = _outside_code(text)
    for opening, closing in _CALLS.items():
        start = visible.find(opening)
        if start >= 0 and (closing in text or text[start:].removeprefix(opening).lstrip().startswith("{")):
            bodies = _bodies(text[start:], opening, closing)
            return text[:start].rstrip(), [call for body in bodies for call in _json_values(body)]
    if other := _OTHER_CALLS.search(visible):
        raise BadConversationError(f"its text has {other[0]}, which is another model's markup. Give `tool_calls`")
    return text, []


def split_results(text: str) -> list[tuple[str | None, Any]]:
    """Returns the tool's name, if it is given, and the content of each `<tool_response>` that a text consists of."""
    if not text.lstrip().startswith("<tool_response>"):
        return []
    results: list[tuple[str | None, Any]] = []
    for body in _bodies(text, "<tool_response>", "</tool_response>"):
        results.append((None, body))
        with suppress(ValueError):  # Hermes wraps a result in an object that names its tool
            if isinstance(wrapped := from_json_or_python(body), dict) and wrapped.keys() == {"name", "content"}:
                results[-1] = str(wrapped["name"]), wrapped["content"]
    return results


def declared_tools(system: str) -> list[Any]:
    """Returns the tools that a system message lists between `<tools>` tags, as one list or one to a line."""
    for block in system.split("</tools>")[:-1]:
        listing = block.rpartition("<tools>")[2].strip()
        for texts in ([listing], listing.splitlines()):
            with suppress(ValueError):
                found = [from_json_or_python(text) for text in texts]
                if found:
                    return found[0] if isinstance(found[0], list) else found
    return []
