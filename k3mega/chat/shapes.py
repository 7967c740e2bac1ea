"""Reads a record as people have it: OpenAI's `messages`, ShareGPT, or a prompt and a completion.

A null counts as a missing field, and any list or object may come as JSON text, as it must in a CSV file.
"""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any, get_args

from k3mega.chat.conversation import BadConversationError, Call, Conversation, Message, Options, Role, Tools
from k3mega.config.settings import Effort

KEYS = ("messages", "conversations", "conversation", "completion")
"""A record with one of these is a conversation."""
FIELDS = (*KEYS, "prompt", "system", "tools", "functions", "options", "reasoning_content", "weight", "image", "images")
_ROLES: dict[str, Role] = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bard", "bing", "model", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "function_response"), "tool"),
}
_MOST_WEIGHT = 1e6
_PART_TYPES = ("text", "input_text", "output_text", "image", "image_url", "input_image", "input_audio")


def _kind(value: Any) -> str:
    kinds = {type(None): "missing", str: "text", list: "a list", dict: "an object", bool: "true or false"}
    return kinds.get(type(value), "a number" if isinstance(value, int | float) else type(value).__name__)


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON")


def from_json(text: str) -> Any:
    value = json.loads(text, parse_constant=_refuse_constant)
    if "\\u" in text:
        json.dumps(value, ensure_ascii=False).encode()  # raises a ValueError for half a surrogate pair
    return value


def _structure[T](value: Any, kind: type[T], what: str) -> T:
    if value is None or value == "":
        return kind()
    if isinstance(value, str):
        try:
            value = from_json(value)
        except ValueError:
            raise BadConversationError(f"{what} is text that is not JSON, and should be {_kind(kind())}") from None
    if not isinstance(value, kind | None):  # type: ignore[operator]
        raise BadConversationError(f"{what} is {_kind(value)}, and should be {_kind(kind())}")
    return value or kind()


def _first(fields: dict[str, Any], *names: str) -> Any:
    return next((fields[name] for name in names if fields.get(name) not in (None, "", [])), None)


def _text(value: Any, what: str) -> str | None:
    if not isinstance(value, str | None):
        raise BadConversationError(f"{what} is {_kind(value)}, and should be text")
    return value


def _id(value: Any) -> str | None:
    return None if value is None else str(value)


def _tools(value: Any) -> Tools | None:
    tools = [_structure(tool, dict, "a tool") for tool in _structure(value, list, "`tools`")]
    if not all(tools):
        raise BadConversationError("a tool is empty")
    return tools or None


def _call(value: Any) -> Call:
    call = _structure(value, dict, "a tool call")
    function = _structure(call.get("function"), dict, "a call's `function`") or call
    if not (name := _text(function.get("name"), "a call's name")):
        raise BadConversationError("a tool call has no name")
    arguments = function.get("arguments")
    if isinstance(arguments, str):
        try:
            arguments = from_json(arguments) if arguments.strip() else None
        except ValueError:
            return Call(name, function["arguments"], _id(call.get("id")))
    if not isinstance(arguments, dict | None):
        raise BadConversationError(f"the arguments of {name[:60]} are {_kind(arguments)}, and should be an object")
    return Call(name, arguments or {}, _id(call.get("id")))


def _is_a_part(value: Any) -> bool:
    """And not an object of a tool's result that happens to have a `type` or a `text`."""
    if not isinstance(value, dict):
        return False
    keys = {key for key in value if value[key] is not None} - {"cache_control", "annotations"}
    return keys == {"text"} or (value.get("type") in _PART_TYPES and len(keys) <= 2)


def _content(value: Any, role: Role) -> tuple[list[str], str]:
    """Its parts, and any thinking among them."""
    is_parts = isinstance(value, list) and all(map(_is_a_part, value))
    if role == "tool" and not (isinstance(value, str | None) or (is_parts and value)):
        return [json.dumps(value, ensure_ascii=False)], ""
    parts, thinking = [], ""
    for part in value if isinstance(value, list) else [value]:
        if not isinstance(part, dict):
            parts.append(_text(part, "its content") or "")
        elif (kind := part.get("type") or "text") in ("thinking", "reasoning") and role == "assistant":
            thinking += _text(_first(part, kind, "text"), "its thinking") or ""
        elif kind in ("text", "input_text", "output_text") and isinstance(part.get("text"), str):
            parts.append(part["text"])
        else:
            raise BadConversationError(
                f"a part of its content is {str(kind)[:40]}, with no `text`. Only text is trained on"
            )
    return [part for part in parts if part], thinking


def _weight(value: Any, role: Role) -> float:
    if value is None:
        return 1.0
    if not isinstance(value, int | float) or not 0 <= value <= _MOST_WEIGHT:
        found = f"the text {value[:40]!r}" if isinstance(value, str) else str(value)[:40]
        raise BadConversationError(f"its weight is {found}, and should be a number from 0 to a million")
    if value and role != "assistant":
        raise BadConversationError(f"it has a weight of {value}, and only an assistant's messages are learnt")
    return float(value) if role == "assistant" else 1.0


def _message(value: Any) -> Message:
    fields = _structure(value, dict, "it")
    speaker = _text(_first(fields, "role", "from"), "its role")
    if (role := _ROLES.get(str(speaker).lower())) is None:
        found = f"its role is {speaker[:40]!r}" if speaker else "it has no role"
        raise BadConversationError(f"{found}. Give one of {', '.join(get_args(Role))}")
    content = next((fields[key] for key in ("content", "value") if fields.get(key) is not None), None)
    calls = _structure(fields.get("tool_calls"), list, "`tool_calls`") or [*filter(None, [fields.get("function_call")])]
    if speaker == "function_call":  # ShareGPT has the call, or a list of them, in place of text
        is_list = isinstance(content, list) or str(content).lstrip().startswith("[")
        calls, content = _structure(content, list, "its calls") if is_list else [content], None
    parts, thinking = _content(content, role)
    thinking = _text(_first(fields, "reasoning_content", "reasoning", "thinking"), "its thinking") or thinking
    tools = _tools(fields.get("tools"))
    if (role != "assistant" and (calls or thinking)) or (tools and role != "system"):
        raise BadConversationError("only an assistant has thinking and tool calls, and only a system message has tools")
    if content is None and not (calls or thinking or tools):
        raise BadConversationError("it has no content")
    name = _text(_first(fields, *["tool"] * (role == "tool"), "name"), "its name")
    call_id = _id(fields.get("tool_call_id")) if role == "tool" else None
    is_context = any(fields.get(key) is False for key in ("loss", "train", "training"))  # other trainers' spellings
    weight = _weight(0 if is_context else fields.get("weight"), role)
    return Message(role, tuple(parts), name, thinking, tuple(map(_call, calls)), call_id, tools, weight)


def _messages(value: Any, field: str) -> list[Message]:
    messages = []
    for number, each in enumerate(_structure(value, list, f"`{field}`"), 1):
        try:
            messages.append(_message(each))
        except BadConversationError as error:
            raise BadConversationError(f"in message {number} of `{field}`, {error}") from None
    return messages


def _messages_in(value: Any) -> Any:
    """JSON text of one or more messages gives those. Anything else stays as it is."""
    with suppress(ValueError):
        parsed = from_json(value) if isinstance(value, str) and value.lstrip()[:1] in ("[", "{") else None
        listed = parsed if isinstance(parsed, list) else [parsed]
        if listed and all(isinstance(x, dict) and str(_first(x, "role", "from")).lower() in _ROLES for x in listed):
            return listed
    return value


def _side(record: dict[str, Any], field: str, role: Role) -> list[Message]:
    if (value := record.get(field)) is None:
        raise BadConversationError(f"it has no `messages`, no `conversations`, and no `{field}`")
    if not isinstance(value := _messages_in(value), str):
        return _messages([value] if isinstance(value, dict) else value, field)
    if role == "user":
        return [Message(role, (value,) * bool(value))]
    thinking = _text(record.get("reasoning_content"), "`reasoning_content`") or ""
    # An empty cell is how CSV writes a missing value.
    return [Message(role, (value,) * bool(value), thinking=thinking, weight=float(bool(value)))]


def _answers(results: list[Message], calls: tuple[Call, ...], answered: int) -> Iterator[Message]:
    """In the order of their calls, and each with its tool's name. Without ids that match, they are in order already."""
    ids = [call.id for call in calls]
    by_id = len(set(ids)) == len(ids) and all(result.call_id and result.call_id in ids for result in results)
    if not by_id and len(set(ids)) == len(ids) > 1 and any(x.call_id and x.call_id in ids for x in results):
        raise BadConversationError("some of a turn's results name their call by `tool_call_id`, and some name none")
    places = [ids.index(result.call_id) for result in results] if by_id else range(answered, answered + len(results))
    for place, result in sorted(zip(places, results, strict=True), key=lambda pair: pair[0]):
        call = calls[place] if place < len(calls) else None
        if not (name := call.tool if call and (by_id or not result.name) else result.name):
            raise BadConversationError("a tool's result answers no call before it, and has no `name`")
        yield replace(result, name=name, call_id=result.call_id or (call.id if call else None))


def _with_results_in_order(messages: list[Message]) -> Iterator[Message]:
    calls: tuple[Call, ...] = ()
    results, answered = [], 0
    for message in (*messages, None):
        if message and message.role == "tool":
            results.append(message)
            continue
        yield from _answers(results, calls, answered)
        results, answered = [], answered + len(results)
        if message and message.role == "assistant":
            calls, answered = message.calls, 0
        if message:
            yield message


def _one_of(value: Any, name: str, *choices: Any) -> Any:
    if not any(value is choice or (isinstance(value, str) and value == choice) for choice in choices):
        allowed = ", ".join(map(json.dumps, choices))
        raise BadConversationError(f"options.{name} is {str(value)[:40]}, and should be one of {allowed}")
    return value


def _options(value: Any, defaults: Options) -> Options:
    """Only for `thinking_effort` does a null differ from a missing field: it leaves that message out."""
    given = _structure(value, dict, "`options`")
    known = ("thinking", "thinking_effort", "tool_choice", "response_format", "add_generation_prompt")
    if unknown := sorted(given.keys() - set(known)):
        raise BadConversationError(f"there is no option {unknown[0][:40]}. There are {', '.join(known)}")
    flags = {name: _one_of(given[name], name, True, False) for name in known[::4] if given.get(name) is not None}
    effort = _one_of(given.get("thinking_effort", defaults.thinking_effort), "thinking_effort", *get_args(Effort), None)
    choice = _one_of(given.get("tool_choice"), "tool_choice", "auto", "required", "none", None)
    asked = given.get("response_format")
    form = asked if isinstance(asked, dict) else {"type": asked}
    kind = _one_of(form.get("type"), "response_format", "text", "json_object", "json_schema", None)
    schema = _structure(form.get("json_schema"), dict, "options.response_format.json_schema")
    if kind == "json_schema" and not schema:
        raise BadConversationError("options.response_format has no json_schema")
    return replace(
        defaults,
        thinking_effort=effort,
        tool_choice=None if choice == "auto" else choice,
        response_format=None if kind == "text" else kind,
        response_schema=schema.get("schema", schema) if kind == "json_schema" else None,
        **flags,
    )


def read_conversation(record: Any, defaults: Options) -> Conversation:
    if not isinstance(record, dict):
        raise BadConversationError(f"this is {_kind(record)}, and a conversation is an object with `messages`")
    if _first(record, "image", "images"):
        raise BadConversationError("it has a picture. Only text is trained on")
    if record.get("weight") not in (None, "", 1, "1"):
        raise BadConversationError("it has a `weight` of its own. Give that to each assistant message instead")
    if field := next((key for key in KEYS[:3] if record.get(key) not in (None, "")), None):
        messages = _messages(record[field], field)
        if _first(record, "completion") and messages and messages[-1].role != "assistant":
            messages += _side(record, "completion", "assistant")
    else:
        completion = _side(record, "completion", "assistant")
        prompt = (replace(x, weight=0.0) if x.role == "assistant" else x for x in _side(record, "prompt", "user"))
        messages = [*prompt, *completion]
    if not messages:
        raise BadConversationError("it has no messages")
    system = _text(record.get("system"), "`system`")
    if system and (messages[0].role, messages[0].parts) != ("system", (system,)):
        messages.insert(0, Message("system", (system,)))
    tools = _tools(_first(record, "tools", "functions"))
    return Conversation(tuple(_with_results_in_order(messages)), tools, _options(record.get("options"), defaults))
