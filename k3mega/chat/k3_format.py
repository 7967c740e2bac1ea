"""K3's chat format. Elements nest, and only four markers are special tokens.

    element      <|open|>tag key="value"...<|sep|> body <|close|>tag<|sep|>
    message      element `message`, and <|end_of_msg|>
    assistant    in its message: [think] response [tools: call...]
    call         argument..., or `json` for arguments that do not parse

The wording of the messages that announce options is Moonshot's, and part of the format.
"""

import json
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Any, Protocol

import numpy as np

from k3mega.chat.conversation import Call, Conversation, Message, Options, Rendered, Segment

MARKERS = END_OF_MESSAGE, OPEN, CLOSE, SEP = "<|end_of_msg|>", "<|open|>", "<|close|>", "<|sep|>"

TOOLS = "# Tools\nHere are the available tools, described in JSONSchema.\n\n"
MORE_TOOLS = (
    "## New Tools Available\nThe system dynamically extends the toolset via lazy-loading.\n"
    "You have access to all existing and extended tools.\nHere are the specs for the extended tools.\n\n"
)
EFFORT = (
    "`thinking_effort` guides on how much to think in your thinking channel (not including the response channel), "
    "supported values include `low`, `medium`, `high`, and `max`.\nNow the system is invoked with `thinking_effort={}`."
)
TOOL_CHOICES = {
    "required": "The system is invoked with `tool_choice=required`.\nYou MUST call tools in the next message.",
    "none": "The system is invoked with `tool_choice=none`.\nYou MUST NOT call any tools in the next message.",
}
RESPONSE_FORMAT = (
    "The system is invoked with `response_format={}`.\n"
    "Your response must be raw JSON data without markdown code blocks (```json) or any additional formatting."
)
SCHEMA = "\nThe JSON data must match the following schema:\n"
TYPES = {
    str: "string",
    bool: "boolean",
    int: "number",
    float: "number",
    type(None): "null",
    list: "array",
    dict: "object",
}
_SHORT_CHARS = 512  # tags and option messages, which come again and again


class Vocabulary(Protocol):
    """What the chat format needs of a tokenizer."""

    vocab_size: int

    def encode(self, texts: list[str]) -> list[Any]:
        """Tokenises each text, and never gives a special token."""

    def decode(self, ids: list[int]) -> str: ...

    def id_of(self, token: str) -> int | None: ...


@lru_cache(256)
def _open(tag: str, weight: float = 0.0, **attributes: str | int | None) -> tuple[Segment, ...]:
    texts = [tag]
    for key, value in attributes.items():
        if value is not None:
            texts += f" {key}", '="', str(value).replace("&", "&amp;").replace('"', "&quot;"), '"'
    return Segment(OPEN, weight, is_marker=True), *_texts(texts, weight), Segment(SEP, weight, is_marker=True)


@lru_cache(256)
def _close(tag: str, weight: float = 0.0) -> tuple[Segment, ...]:
    return Segment(CLOSE, weight, is_marker=True), Segment(tag, weight), Segment(SEP, weight, is_marker=True)


def _texts(texts: Iterable[str], weight: float) -> list[Segment]:
    return [Segment(text, weight) for text in texts]


def _element(tag: str, *texts: str, weight: float = 0.0, **attributes: str | int | None) -> list[Segment]:
    return [*_open(tag, weight, **attributes), *_texts(texts, weight), *_close(tag, weight)]


def _plain_message(*texts: str, **attributes: str | int | None) -> list[Segment]:
    return [*_element("message", *texts, weight=0.0, **attributes), Segment(END_OF_MESSAGE, is_marker=True)]


def _option(kind: str, text: str) -> list[Segment]:
    return _plain_message(text, role="system", type=kind)


def _json_block(value: Any) -> str:
    return f"```json\n{json.dumps(value, ensure_ascii=False, separators=(',', ':'), sort_keys=True)}\n```"


def _call(call: Call, index: int, weight: float) -> Iterator[Segment]:
    yield from _open("call", weight, tool=call.tool, index=index)
    if isinstance(call.arguments, str):
        yield from _element("json", call.arguments, type="object")  # the model must not learn to write this
    else:
        for key, value in call.arguments.items():
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            yield from _element("argument", text, weight=weight, key=key, type=TYPES[type(value)])
    yield from _close("call", weight)


def _generation_prompt(options: Options, name: str | None = None) -> list[Segment]:
    return [*_open("message", role="assistant", name=name), *_open("think" if options.thinking else "response")]


def _assistant(message: Message, options: Options) -> Iterator[Segment]:
    """Renders an assistant's turn.

    The model would sample all that follows the generation prompt, so all of that is learnt.
    """
    yield from _generation_prompt(options, message.name)
    weight = message.weight
    thinking = message.thinking if message.thinking.strip() else ""
    if options.thinking:
        yield from (Segment(thinking, weight), *_close("think", weight), *_open("response", weight))
    yield from (*_texts(message.parts, weight), *_close("response", weight))
    if message.calls:
        yield from _open("tools", weight)
        for index, call in enumerate(message.calls, 1):
            yield from _call(call, index, weight)
        yield from _close("tools", weight)
    yield from (*_close("message", weight), Segment(END_OF_MESSAGE, weight, is_marker=True))


def _history(messages: Iterable[Message], options: Options) -> Iterator[Segment]:
    results = 0
    for message in messages:
        if message.role == "assistant":
            results = 0
            yield from _assistant(message, options)
        elif message.role == "tool":
            results += 1
            yield from _plain_message(*message.parts, role="tool", tool=message.name, index=results)
        else:
            if message.parts or not message.tools:
                yield from _plain_message(*message.parts, role=message.role, name=message.name)
            if message.tools:
                yield from _option("tool-declare", MORE_TOOLS + _json_block(message.tools))


def segments_of(conversation: Conversation) -> Iterator[Segment]:
    """Yields a whole conversation in K3's format, as texts and markers with their loss weights."""
    messages = conversation.messages
    options = conversation.options
    if conversation.tools:
        yield from _option("tool-declare", TOOLS + _json_block(conversation.tools))
    if options.thinking and options.thinking_effort:
        yield from _option("thinking-effort", EFFORT.format(options.thinking_effort))
    # The next two options bind one reply, and stand just before it. In a finished conversation that is the last.
    before_reply = len(messages) - (messages[-1].role == "assistant" and not options.add_generation_prompt)
    yield from _history(messages[:before_reply], options)
    if options.tool_choice:
        yield from _option("tool-choice", TOOL_CHOICES[options.tool_choice])
    if options.response_format:
        schema = SCHEMA + _json_block(options.response_schema) if options.response_format == "json_schema" else ""
        yield from _option("response-format", RESPONSE_FORMAT.format(options.response_format) + schema)
    yield from _history(messages[before_reply:], options)
    if options.add_generation_prompt:
        yield from _generation_prompt(options)


def marker_ids(vocabulary: Vocabulary) -> dict[str, int]:
    """Returns the id of each marker. A marker that the tokenizer lacks takes the next id after its own."""
    spare = iter(range(vocabulary.vocab_size, vocabulary.vocab_size + len(MARKERS)))
    return {marker: next(spare) if (own := vocabulary.id_of(marker)) is None else own for marker in MARKERS}


class K3Format:
    """Renders conversations in K3's format, with a given tokenizer."""

    name = identity = "k3"

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self.markers = marker_ids(vocabulary)
        self.stop = self.markers[END_OF_MESSAGE]
        self.vocab_size = max(vocabulary.vocab_size, max(self.markers.values()) + 1)
        self._marker_pieces = {marker: np.array([number], np.int64) for marker, number in self.markers.items()}
        self._encode_short = lru_cache(4096)(self._encode)

    def _encode(self, text: str) -> np.ndarray:
        """Tokenises a text. All pieces are arrays of one type, which NumPy joins several times as fast as lists."""
        return np.asarray(self.vocabulary.encode([text])[0], np.int64)

    def render(self, *conversations: Conversation) -> list[Rendered]:
        """Returns one example for each conversation. Shared text, such as a pair's prompt, is tokenised once.

        One example is enough, since past turns stay as they were sampled.
        """
        long_pieces: dict[str, np.ndarray] = {}

        def ids(segment: Segment) -> np.ndarray:
            text = segment.text
            if segment.is_marker:
                return self._marker_pieces[text]
            if len(text) <= _SHORT_CHARS:
                return self._encode_short(text)
            if text not in long_pieces:
                long_pieces[text] = self._encode(text)
            return long_pieces[text]

        each = ([segment for segment in segments_of(conversation) if segment.text] for conversation in conversations)
        return [Rendered(segments, list(map(ids, segments))) for segments in each]

    def decode(self, ids: list[int]) -> str:
        names = {number: marker for marker, number in self.markers.items()}
        text = ""
        start = 0
        for place, token in enumerate(ids):
            if token in names:
                text = text + self.vocabulary.decode(ids[start:place]) + names[token]
                start = place + 1
        return text + self.vocabulary.decode(ids[start:])
