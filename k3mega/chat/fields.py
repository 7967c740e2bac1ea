"""The keys that a message, a tool call and a part of a content may have, with the spellings of other trainers."""

from functools import cache
from typing import Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from k3mega.chat.columns import Columns
from k3mega.chat.conversation import BadConversationError
from k3mega.chat.values import is_empty, kind_of

HARMLESS = {
    *("id", "index", "timestamp", "created_at", "model", "lang", "language", "usage", "logprobs"),  # of a log
    *("annotations", "citations", "cache_control", "signature", "is_error"),  # OpenAI's and Anthropic's
    *("response_metadata", "usage_metadata", "example", "artifact", "status"),  # LangChain's
    *("country", "state", "hashed_ip", "header", "redacted", "turn_identifier", "created", "openai_id"),  # WildChat's
    *("temperature", "top_p", "token_counter", "system_fingerprint"),
}
"""Keys that change neither what a model sees nor what it learns."""
_AM_INFO = {"source", "reference_answer", "test_case", "think_content", "answer_content"}
"""The fields of `info` in AM-DeepSeek-R1-Distilled, which label a message or repeat it."""


def _is_harmless(key: str, value: Any) -> bool:
    if key == "info" and isinstance(value, dict):
        return value.keys() <= _AM_INFO
    return is_empty(value) or key in HARMLESS


class Fields(BaseModel):
    """The base of the objects that are read from a record, under any spelling of their keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)
    spellings: ClassVar[dict[str, str]] = {}
    """For each other spelling of a key, the field that it fills."""

    @classmethod
    @cache
    def _names(cls) -> dict[str, str]:
        """Returns the field that each known key fills."""
        return {name: name for name in cls.model_fields} | cls.spellings

    @classmethod
    def read(cls, given: dict[str, Any], what: str, is_strict: bool, columns: Columns) -> Self:
        """Validates an object. If `is_strict`, an unknown key that holds something is refused, unless it is ignored."""
        fields: dict[str, Any] = {}
        keys: dict[str, str] = {}
        unknown = []
        names = cls._names()
        for key, value in given.items():
            if (name := names.get(key)) is None:
                if is_strict and not (_is_harmless(key, value) or columns.is_ignored(key)):
                    unknown.append(key)
            elif value is not None and is_empty(fields.get(name)):
                fields[name], keys[name] = value, key
            elif is_strict and not is_empty(value) and value != fields[name]:
                raise BadConversationError(f"{what} has both `{keys[name]}` and `{key}`, and they differ. Remove one")
        if unknown:
            raise BadConversationError(
                f"{what} has {' and '.join(f'the key `{key[:40]}`' for key in unknown[:8])}, which k3mega does not "
                f"know. If the model need not see or learn that, add {columns.advice_to_ignore(*unknown[:8])}"
            )
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            name = str(error.errors()[0]["loc"][0])
            found = repr(fields[name][:40]) if isinstance(fields[name], str) else kind_of(fields[name])
            expected = error.errors()[0]["msg"].removeprefix("Input ").replace("a valid string", "text")
            raise BadConversationError(f"{what} has {found} as its `{keys[name]}`, which {expected}") from None


class CallFields(Fields):
    spellings = {"args": "arguments", "parameters": "arguments", "input": "arguments", "call_id": "id"}
    type: Literal["function", "function_call", "tool_call", "tool_use", ""] = "function"
    id: str | None = None
    name: str = ""
    arguments: Any = None


class TextFields(Fields):
    """A part that holds text or thinking."""

    spellings = {"thinking": "text", "reasoning": "text"}
    type: str = "text"
    text: str = ""


class ResultFields(Fields):
    """Anthropic's `tool_result` part."""

    type: str
    tool_use_id: str | None = None
    content: Any = ""


class MessageFields(Fields):
    spellings = {
        "from": "role",
        **dict.fromkeys(("value", "text", "parts"), "content"),
        **dict.fromkeys(("reasoning_content", "reasoning"), "thinking"),
        **dict.fromkeys(("loss_scale", "loss_weight"), "weight"),
        **dict.fromkeys(("loss", "loss_mask", "training", "trainable"), "train"),
    }
    role: str = ""
    type: str = ""
    """LangChain's name for the role."""
    content: Any = None
    name: str | None = None
    thinking: str = ""
    tool_calls: Any = None
    function_call: Any = None
    tool_call_id: str | None = None
    tool: str | None = None
    tools: Any = None
    weight: Any = None
    train: Any = None
    toxic: Any = None
    finish_reason: Any = None
