"""A conversation in one form, whichever form its record had."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np

from k3mega.config.settings import Effort

Role = Literal["system", "user", "assistant", "tool"]
Tools = list[dict[str, Any]]


class BadConversationError(ValueError):
    """A record or request that cannot be read. Its message goes after the name of a file and a line."""


@dataclass(frozen=True)
class Call:
    """One tool call."""

    tool: str
    arguments: dict[str, Any] | str
    """The parsed arguments, or their text if that is not valid JSON."""
    id: str | None = None


@dataclass(frozen=True)
class Message:
    """One message of a conversation."""

    role: Role
    parts: tuple[str, ...] = ()
    """The texts of its content. Each is tokenised alone."""
    name: str | None = None
    """The speaker's name, or for a result the tool's."""
    thinking: str = ""
    calls: tuple[Call, ...] = ()
    call_id: str | None = None
    """The id of the call that a result answers."""
    tools: Tools | None = None
    """The tools that a system message adds."""
    weight: float = 1.0
    """The weight of an assistant's message in the loss."""


@dataclass(frozen=True)
class Options:
    """The options that change how a conversation is rendered."""

    thinking: bool = True
    thinking_effort: Effort | None = "max"
    tool_choice: Literal["required", "none"] | None = None
    response_format: Literal["json_object", "json_schema"] | None = None
    response_schema: Any = None
    add_generation_prompt: bool = False


@dataclass(frozen=True)
class Conversation:
    messages: tuple[Message, ...]
    tools: Tools | None = None
    options: Options = Options()


class Segment(NamedTuple):
    """Text that is tokenised alone, or one marker."""

    text: str
    weight: float = 0.0
    is_marker: bool = False


@dataclass(frozen=True)
class Rendered:
    """A conversation as text and token ids, with a loss weight for each segment."""

    segments: list[Segment]
    pieces: list[Any]
    """Each segment's ids."""

    @property
    def text(self) -> str:
        return "".join(segment.text for segment in self.segments)

    @cached_property
    def ids(self) -> np.ndarray:
        return np.concatenate(self.pieces, dtype=np.int64, casting="unsafe")

    @cached_property
    def weights(self) -> np.ndarray:
        """The loss weight of predicting each id. The first is never predicted."""
        weights = np.array([segment.weight for segment in self.segments]).repeat(list(map(len, self.pieces)))
        weights[:1] = 0
        return weights
