"""How a model's own chat template writes tool calls, learnt from a turn that the template has rendered.

    opening NAME middle ARGUMENTS [between NAME middle ARGUMENTS]... closing

ARGUMENTS is a JSON object. Kimi's template and Hermes-style ones, such as Qwen's, have this shape:

    <|tool_calls_section_begin|><|tool_call_begin|>functions.NAME:0<|tool_call_argument_begin|>{...}<|tool_call_end|>...
    <tool_call>{"name": "NAME", "arguments": {...}}</tool_call>
"""

import json
import re
from dataclasses import dataclass

from k3mega.chat.conversation import Call
from k3mega.chat.values import from_json

TOOL_NAME = re.compile(r"[\w.-]+")
INDEX = "70007"
"""The placeholder in `middle` for the number in a call's id, if the template writes ids."""
_SPACE = r"\s*"
_NAMES = ("probefirst", "probesecond")
_ARGUMENTS = r'\{\s*"probekey"\s*:\s*1\s*\}'


def call_id(tool: str, index: int | str) -> str:
    """Returns a call's id in Kimi's form. Kimi's template writes only the id, so the id has to name the tool."""
    return f"functions.{tool}:{index}"


PROBE_CALLS = tuple(Call(name, {"probekey": 1}, call_id(name, INDEX)) for name in _NAMES)


@dataclass(frozen=True)
class CallSyntax:
    """The fixed texts around the names and arguments of a turn's calls."""

    separator: str
    """The white space between a turn's text and its calls."""
    opening: str
    middle: str
    between: str | None
    """The text between two calls, or None if a turn can have only one."""
    closing: str

    @property
    def has_ids(self) -> bool:
        return INDEX in self.middle

    def read(self, text: str) -> tuple[list[Call], str | None]:
        """Returns the whole calls in a text that starts with `opening`, and what is wrong after them, if anything.

        Each call's arguments are the JSON text that the model wrote.
        """
        calls: list[Call] = []
        middle = _loosely(self.middle).replace(INDEX, r"(?P<index>[0-9]{1,9})")
        before: str | None = self.opening
        position = 0
        while not (calls and re.compile(_loosely(self.closing)).fullmatch(text, position)):
            header = before and re.compile(f"{_loosely(before)}({TOOL_NAME.pattern}){middle}").match(text, position)
            if not header:
                return calls, f"{text[position : position + 60]!r} neither begins a tool call nor ends the calls"
            try:
                position = json.JSONDecoder().raw_decode(text, header.end())[1]
                arguments = text[header.end() : position]
                is_object = isinstance(from_json(arguments), dict)
            except (ValueError, RecursionError):
                is_object = False
            if not is_object:
                return calls, f"the arguments of {header[1][:60]} are not a JSON object"
            calls.append(Call(header[1], arguments, call_id(header[1], header["index"]) if self.has_ids else None))
            before = self.between
        return calls, None

    def patterns(self) -> tuple[str, str]:
        """Returns patterns for what comes before a call's arguments and after them, for transformers' parser.

        The first has the group `name`, and the group `id` if the template writes the id that `call_id` gives.
        """
        name = f"(?P<name>{TOOL_NAME.pattern})"
        starts = [self.opening, *([self.between] if self.between else [])]
        middle = self.middle
        before_name, after_name = call_id(_NAMES[0], INDEX).split(_NAMES[0])
        if all(start.endswith(before_name) for start in starts) and middle.startswith(after_name):
            name = f"(?P<id>{re.escape(before_name)}{name}{re.escape(after_name)})"
            starts = [start.removesuffix(before_name) for start in starts]
            middle = middle.removeprefix(after_name)
        # White space before the first call is content, but for the separator.
        first = f"(?:{re.escape(self.separator)})?" + _loosely(starts[0]).removeprefix(_SPACE)
        later = list(map(_loosely, starts[1:]))
        header = f"(?:{'|'.join([first, *later])}){name}{_loosely(middle)}".replace(INDEX, "[0-9]+")
        ends = [*(f"(?={start})" for start in later), *([_loosely(self.closing)] if self.closing.strip() else [])]
        return header, "|".join(ends)


def _loosely(text: str) -> str:
    """Returns a pattern for `text` that allows any white space at its ends, and wherever it has some."""
    return _SPACE + "".join(re.escape(part) + _SPACE for part in text.split())


def infer_syntax(turn: str) -> CallSyntax | None:
    """Learns the syntax from a turn with the first of `PROBE_CALLS` or both. Returns None if it has another shape."""
    first, second = _NAMES
    pattern = rf"(\s*)(.+?){first}(.+?){_ARGUMENTS}(?:(.+?){second}\3{_ARGUMENTS})?(.*)"
    if not (found := re.fullmatch(pattern, turn, re.DOTALL)):
        return None
    separator, opening, middle, between, closing = found.groups()
    fixed = opening + (between or "") + closing
    if INDEX in fixed or "probe" in fixed + middle:
        return None
    return CallSyntax(separator, opening, middle, between, closing)
