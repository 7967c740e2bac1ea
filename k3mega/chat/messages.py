"""Reads lists of messages as OpenAI, ShareGPT, Anthropic, LangChain, Hermes and ms-swift write them."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, get_args

from k3mega.chat import tags
from k3mega.chat.columns import Columns
from k3mega.chat.conversation import BadConversationError, Call, Message, Role, Tools
from k3mega.chat.fields import CallFields, Fields, MessageFields, ResultFields, TextFields
from k3mega.chat.tools import as_declaration, without_filled_nulls
from k3mega.chat.values import as_flag, as_structure, from_json, from_json_or_python, is_empty, kind_of

_CALL_ROLES = ("function_call", "tool_call")
"""The roles of a message whose content is a call, or a list of them."""
ROLES: dict[str, Role] = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bard", "bing", "model", "ai", "bot", *_CALL_ROLES), "assistant"),
    "chatbot": "assistant",
    **dict.fromkeys(("tool", "function", "observation", "function_response", "tool_response", "ipython"), "tool"),
    "environment": "tool",
}
WHOLE_ENDINGS = ("stop", "tool_calls", "function_call", "eos", "eos_token", "stop_sequence", "end_turn", "tool_use")
"""Each `finish_reason` that says that the model itself ended its reply."""
_MOST_WEIGHT = 1e6
_TEXT_TYPES = ("text", "input_text", "output_text")
_PART_TYPES = (*_TEXT_TYPES, "image", "image_url", "input_image", "input_audio")
_INLINE_MEDIA = re.compile(r"(?:Picture|Audio) \d+: ?<(img|audio)>[^<>\n]+</\1>")  # Qwen-VL's and Qwen-Audio's
_PYTHON_CALLS = re.compile(r"\[[\w ./-]+\((\w+ ?=.*)?\)\]", re.DOTALL)


@dataclass(frozen=True)
class Rules:
    """How strictly messages are read. By default they are a request's: text stays text, and other keys are ignored."""

    is_dataset: bool = False
    """Whether unknown keys are refused, and tools and their calls are brought into the plain form."""
    thinking_tags: bool = False
    """Whether `<think>` in an assistant's text marks its thinking."""
    call_tags: bool = False
    """Whether `<tool_call>` and `<tool_response>` mark calls and results."""
    columns: Columns = field(default_factory=Columns)
    """The user's settings, which name the unknown keys to ignore."""


DATASET = Rules(is_dataset=True, thinking_tags=True, call_tags=True)


def read_tools(value: Any, rules: Rules) -> Tools | None:
    """Reads a list of tools. One text in it may declare several, between `<tools>` tags or one to a line."""
    tools = []
    for each in as_structure(value, list, "`tools`"):
        several = tags.declared_tools(f"<tools>{each}</tools>") if rules.is_dataset and isinstance(each, str) else []
        tools += [as_structure(tool, dict, "a tool") for tool in several or [each]]
    if not all(tools):
        raise BadConversationError("a tool is empty")
    return (list(map(as_declaration, tools)) if rules.is_dataset else tools) or None


def _unwrapped(fields: dict[str, Any]) -> dict[str, Any]:
    """Takes a message out of the wrappers of LangChain's `messages_to_dict` and `dumpd`."""
    if fields.get("lc") and isinstance(fields.get("kwargs"), dict) and isinstance(fields.get("id"), list):
        fields = {"type": str(fields["id"][-1]).removesuffix("Message")} | fields["kwargs"]
    elif fields.keys() == {"type", "data"} and isinstance(fields["data"], dict):
        fields = {"type": fields["type"]} | fields["data"]
    if isinstance(more := fields.get("additional_kwargs"), dict):
        # The provider's own copy of what LangChain has parsed, such as the calls, gives way to the parsed one.
        missing = {key: value for key, value in more.items() if is_empty(fields.get(key))}
        fields = fields | missing | {"additional_kwargs": None}
    return fields


def _from_an_item(fields: dict[str, Any]) -> dict[str, Any]:
    """Makes a message of a call or a result of OpenAI's Responses API, where they are items with no role."""
    if fields.get("role") or not fields.get("call_id"):
        return fields
    if fields.get("type") == "function_call":
        return {"role": "function_call", "content": fields | {"id": None}}  # a result names the `call_id`, not this
    if fields.get("type") == "function_call_output" and is_empty(fields.get("content")):
        others = {key: each for key, each in fields.items() if key not in ("type", "call_id", "output")}
        return others | {"role": "tool", "tool_call_id": fields["call_id"], "content": fields.get("output")}
    return fields


def _one_for_each_call(result: Message, calls: int) -> list[Message]:
    """Splits Dolci's `environment` message, which has a line for each call of the turn before it."""
    if len(lines := "".join(result.parts).strip().split("\n")) != calls:
        raise BadConversationError(f"it answers {calls} calls in {len(lines)} lines. Give a message for each result")
    return [replace(result, parts=(line,)) for line in lines]


def _is_a_part(value: Any) -> bool:
    """Tells a part of a content from an object in a tool's result that happens to have a `type` or a `text`."""
    if not isinstance(value, dict):
        return False
    keys = {key for key in value if value[key] is not None} - {"cache_control", "annotations"}
    return keys == {"text"} or (value.get("type") in _PART_TYPES and len(keys) <= 2)


def _weight(fields: MessageFields, role: Role) -> float:
    weight = fields.weight
    if not is_empty(fields.train):
        if (is_learnt := as_flag(fields.train)) is None:
            raise BadConversationError(f"its `train`, `loss` or `loss_mask` is {kind_of(fields.train)}, not 0 or 1")
        weight = weight if is_learnt and weight is not None else int(is_learnt)
    if weight is None:
        return 1.0
    if not isinstance(weight, int | float) or not 0 <= weight <= _MOST_WEIGHT:
        found = f"the text {weight[:40]!r}" if isinstance(weight, str) else str(weight)[:40]
        raise BadConversationError(f"its weight is {found}, and should be a number from 0 to a million")
    if weight and role != "assistant":
        raise BadConversationError(f"it has a weight of {weight}, and only an assistant's messages are learnt")
    return abs(float(weight)) if role == "assistant" else 1.0  # a cache of tags by weight cannot tell -0.0 from 0.0


def _is_unfit(fields: MessageFields) -> bool:
    """Whether a log, such as WildChat, marks a reply as toxic or as not ended by the model."""
    is_toxic = not is_empty(fields.toxic) and as_flag(fields.toxic) is not False
    return is_toxic or str(fields.finish_reason or "stop").lower() not in WHOLE_ENDINGS


def _speaker(fields: MessageFields, is_strict: bool) -> str:
    speaker = fields.role or fields.type
    if (role := ROLES.get(speaker.lower())) is None:
        found = f"its role is {speaker[:40]!r}" if speaker else "it has no role"
        raise BadConversationError(f"{found}. Give one of {', '.join(get_args(Role))}")
    if is_strict and fields.type not in ("", "message", "text") and ROLES.get(fields.type.lower()) != role:
        raise BadConversationError(f"its `type` is {fields.type[:40]!r}, which k3mega does not know")
    return speaker.lower()


class MessageReader:
    """Reads the messages of one record, whose declared `tools` show what a call may hold."""

    def __init__(self, rules: Rules, tools: Tools | None = None) -> None:
        self._rules = rules
        self._is_strict = rules.is_dataset
        declared = [tool["function"] for tool in tools or []] if rules.is_dataset else []
        self._schemas = {str(function["name"]): function.get("parameters") for function in declared}
        self._has_tools = bool(declared)
        self.functions: Tools = []
        """The tools that Dolci's messages have declared for the whole conversation."""

    def read(self, value: Any, column: str) -> list[Message]:
        messages: list[Message] = []
        for number, each in enumerate(as_structure(value, list, f"`{column}`"), 1):
            try:
                given = _unwrapped(as_structure(each, dict, "it"))
                given = self._from_dolci(_from_an_item(given)) if self._is_strict else given
                fields = self._fields(MessageFields, given, "it")
                speaker = _speaker(fields, self._is_strict)
                found = self._messages(fields, speaker)
                if speaker == "environment" and len(found) == 1 and messages and len(messages[-1].calls) > 1:
                    found = _one_for_each_call(found[0], len(messages[-1].calls))
                if self._is_strict and speaker in _CALL_ROLES and messages and messages[-1].role == "assistant":
                    found = [_joined(messages.pop(), *found)]
            except BadConversationError as error:
                raise BadConversationError(f"in message {number} of `{column}`, {error}") from None
            messages += found
        return messages

    def _from_dolci(self, fields: dict[str, Any]) -> dict[str, Any]:
        """Takes Dolci's `functions` out of a message, and reads its `function_calls` as `tool_calls`."""
        if fields.get("functions") and not self._rules.columns.is_ignored("functions"):
            self.functions += read_tools(fields["functions"], self._rules) or []
            fields = fields | {"functions": None}
        if isinstance(calls := fields.get("function_calls"), str) and is_empty(fields.get("tool_calls")):
            fields = fields | {"tool_calls": list(map(json.dumps, tags.python_calls(calls))), "function_calls": None}
        return fields

    def _fields[T: Fields](self, kind: type[T], given: dict[str, Any], what: str) -> T:
        return kind.read(given, what, self._is_strict, self._rules.columns)

    def _messages(self, fields: MessageFields, speaker: str) -> list[Message]:
        """Reads one message of a record.

        It may give several, since some layouts keep all of a turn's results in one.
        """
        role = ROLES[speaker]
        content = fields.content
        listed = as_structure(fields.tool_calls, list, "`tool_calls`") or [*filter(None, [fields.function_call])]
        message = Message(
            role,
            name=(fields.tool if role == "tool" else None) or fields.name or None,
            thinking=fields.thinking,
            calls=tuple(map(self._call, listed)),
            call_id=fields.tool_call_id if role == "tool" else None,
            tools=read_tools(fields.tools, self._rules),
            weight=0.0 if self._is_strict and role == "assistant" and _is_unfit(fields) else _weight(fields, role),
        )
        if (role != "assistant" and (message.calls or message.thinking)) or (message.tools and role != "system"):
            raise BadConversationError(
                "only an assistant has thinking and tool calls, and only a system message has tools"
            )
        if content is None and not (message.calls or message.thinking or message.tools):
            raise BadConversationError("it has no content")
        if speaker in _CALL_ROLES and not is_empty(content):
            return [self._with_calls_as_content(message, content)]
        if role == "tool":
            return self._tagged_results(message, content) or [self._result(message, content)]
        if role == "user" and (results := self._tagged_results(Message("tool"), content)):
            return results
        *results, message = self._with_parts(message, content)
        if role == "assistant":
            return [self._with_tags_read(message)]
        if self._is_strict and (media := _INLINE_MEDIA.search("".join(message.parts))):
            raise BadConversationError(f"it has a picture or a sound in <{media[1]}> tags. Only text is trained on")
        if role == "system" and "function" in "".join(message.parts):
            self._has_tools = True
        return results if results and not message.parts else [*results, message]

    def _call(self, value: Any) -> Call:
        given = as_structure(value, dict, "a tool call")
        function = as_structure(given.get("function"), dict, "a call's `function`")
        outer = {key: each for key, each in given.items() if key != "function"}
        inner = {key: each for key, each in function.items() if not is_empty(each)}
        call = self._fields(CallFields, outer | inner, "a tool call")
        if not call.name:
            raise BadConversationError("a tool call has no name")
        arguments = call.arguments
        if isinstance(arguments, str):
            try:
                arguments = from_json(arguments) if arguments.strip() else None
            except ValueError:
                return Call(call.name, call.arguments, call.id)
        elif not isinstance(value, str):  # what was kept as text has not been through a table
            arguments = without_filled_nulls(arguments, self._schemas.get(call.name))
        if not isinstance(arguments, dict | None):
            raise BadConversationError(
                f"the arguments of {call.name[:60]} are {kind_of(arguments)}, and should be an object"
            )
        return Call(call.name, arguments or {}, call.id)

    def _calls_in(self, value: Any) -> tuple[Call, ...]:
        """Reads one call or a list of them."""
        if isinstance(value, str) and value.lstrip().startswith("["):
            value = list(map(json.dumps, as_structure(value, list, "its list of calls")))
        return tuple(map(self._call, value if isinstance(value, list) else [value]))

    def _with_calls_as_content(self, message: Message, content: Any) -> Message:
        if isinstance(content, str):
            message = self._with_tagged_thinking(replace(message, parts=(content,)))
            if (tagged := self._with_tagged_calls(message)).calls != message.calls:
                return tagged
            content = "".join(message.parts)
        return _with_calls(replace(message, parts=()), self._calls_in(content))

    def _with_parts(self, message: Message, content: Any) -> list[Message]:
        """Returns any results among the parts of a content, and last the message with its other parts."""
        texts: list[str] = []
        calls: list[Call] = []
        results: list[Message] = []
        thinking = ""
        for part in content if isinstance(content, list) else [content]:
            if not isinstance(part, dict | str | None):
                raise BadConversationError(f"its content is {kind_of(part)}, and should be text")
            part = part if isinstance(part, dict) else {"text": part or ""}
            kind = part.get("type") or "text"
            if self._is_strict and kind in ("text", "reasoning") and part.keys() == {"type", "value"}:
                part = {"type": kind, "text": part["value"]}  # LLaMA-Factory's
            if kind in ("thinking", "reasoning") and message.role == "assistant":
                thinking += self._fields(TextFields, part, "a part of its content").text
            elif kind in ("tool_use", "tool_call") and message.role == "assistant":
                calls.append(self._call(part))
            elif kind == "tool_result" and message.role == "user":
                result = self._fields(ResultFields, part, "a result in its content")
                results.append(self._result(Message("tool", call_id=result.tool_use_id), result.content))
            elif kind in _TEXT_TYPES and isinstance(part.get("text"), str):
                if calls and part["text"].strip():
                    raise BadConversationError("it has text after a call, and a turn ends with its calls")
                texts.append(self._fields(TextFields, part, "a part of its content").text)
            else:
                found = f"is {str(kind)[:40]}" if part.get("type") else f"has {', '.join(part)[:80]}"
                limit = "Only text is trained on" if self._is_strict else "The model reads only text"
                raise BadConversationError(f"a part of its content {found}, with no `text`. {limit}")
        message = self._with_thinking(replace(message, parts=tuple(filter(None, texts))), thinking)
        return [*results, _with_calls(message, tuple(calls))]

    def _result(self, message: Message, content: Any) -> Message:
        is_parts = isinstance(content, list) and content and all(map(_is_a_part, content))
        if isinstance(content, str | None) or is_parts:
            return self._with_parts(message, content)[-1]
        return replace(message, parts=(json.dumps(content, ensure_ascii=False),))

    def _tagged_results(self, message: Message, content: Any) -> list[Message]:
        found = tags.split_results(content) if self._rules.call_tags and isinstance(content, str) else []
        return [self._result(replace(message, name=name or message.name), body) for name, body in found]

    def _with_thinking(self, message: Message, thinking: str) -> Message:
        if self._is_strict and thinking and message.thinking.strip() not in ("", thinking.strip()):
            raise BadConversationError("it has thinking both in its content and beside it, and they differ")
        return replace(message, thinking=thinking) if thinking and not message.thinking else message

    def _with_tags_read(self, message: Message) -> Message:
        try:
            return self._with_tagged_calls(self._with_tagged_thinking(message))
        except BadConversationError as error:
            if not message.weight:  # a reply that was cut short or malformed, and is only context
                return message
            raise BadConversationError(
                f'{error}. To learn it as text, give the row "options": {{"tags": false}}'
            ) from None

    def _with_tagged_thinking(self, message: Message) -> Message:
        if not self._rules.thinking_tags:
            return message
        text = "".join(message.parts)
        thinking, reply = tags.split_thinking(tags.without_stop_token(text))
        return message if reply == text else self._with_thinking(_with_text(message, reply), thinking)

    def _with_tagged_calls(self, message: Message) -> Message:
        if not self._rules.call_tags:
            return message
        text = "".join(message.parts)
        reply, calls = tags.split_calls(text)
        if calls:
            return _with_calls(_with_text(message, reply), tuple(x for call in calls for x in self._calls_in(call)))
        if self._is_only_calls(text):
            return _with_calls(replace(message, parts=()), self._calls_in(text))
        if self._has_tools and _PYTHON_CALLS.fullmatch(text.strip()):
            raise BadConversationError("its text is a list of calls in Python's syntax. Give them as `tool_calls`")
        return message

    def _is_only_calls(self, text: str) -> bool:
        """Whether a reply is nothing but the JSON of calls to declared tools."""
        with suppress(ValueError):
            if self._schemas and text.lstrip().startswith(("{", "[")):
                parsed = from_json_or_python(text)
                listed = parsed if isinstance(parsed, list) else [parsed]
                names = [each.get("name") if isinstance(each, dict) else None for each in listed]
                return bool(names) and all(isinstance(name, str) and name in self._schemas for name in names)
        return False


def _with_text(message: Message, text: str) -> Message:
    return replace(message, parts=(text,) if text else ())


def _with_calls(message: Message, calls: tuple[Call, ...]) -> Message:
    """Adds the calls found in a content. Some libraries repeat those under `tool_calls`."""
    if not calls:
        return message
    own, found = ([(call.tool, call.arguments) for call in each] for each in (message.calls, calls))
    if own and own != found:
        raise BadConversationError("it has calls both in its content and under `tool_calls`, and they differ")
    return replace(message, calls=message.calls or calls)


def _joined(turn: Message, calling: Message) -> Message:
    """Adds a message of calls to the assistant's turn before it, as ms-swift does."""
    if turn.weight != calling.weight:
        raise BadConversationError("its calls belong to the turn before it, which has another weight")
    parts = turn.parts + calling.parts
    thinking = turn.thinking + calling.thinking
    return replace(turn, parts=parts, thinking=thinking, calls=turn.calls + calling.calls)
