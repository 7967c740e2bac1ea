"""Writes the grammar of a reply that must follow a schema or call tools, in llguidance's Lark syntax.

`<[7]>` is the token with id 7, and `%json {...}` is JSON that fits a schema. A grammar describes what comes after the
prompt and before the stop token. Every name and value from a request is quoted, so that it stays text.
"""

import json
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from k3mega.chat.call_syntax import INDEX, TOOL_NAME
from k3mega.chat.k3_format import CLOSE, OPEN, SEP, TYPES, K3Format
from k3mega.chat.own_template import OwnTemplate
from k3mega.chat.parser import adds_spaces
from k3mega.serve.schemas import ANNOTATIONS, DEFINITIONS, IDENTIFIERS, Schema, subschemas
from k3mega.utils.errors import UserError

ANY_OBJECT: Schema = {"type": "object"}
# With free white space, a model that is lost can write spaces until its tokens run out.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_DEFINITION = re.compile(r"#/(\$defs|definitions)/[^/~%]+")  # a reference that needs no unescaping
_JSON_TYPES = ("string", "number", "boolean", "null", "array", "object")
_DEEPEST_REFERENCE = 8
# References can make a small schema expand to any size, so both are limited.
_MOST_RULES = 100_000
_MOST_CHARS = 2**24


@dataclass(frozen=True)
class ReplyRules:
    """What a reply may hold."""

    tools: dict[str, Schema | None]
    """The tools that it may call, each with the schema of its arguments, or None if any arguments will do."""
    must_call: bool
    """Whether the reply must have calls and no content."""
    parallel_calls: bool
    content_schema: Schema | None
    """The schema of the reply's content. If there is one, the reply has either content that fits it, or calls."""
    thinking_tokens: int | None = None
    """After this many, thinking must end."""


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def _json(schema: Schema) -> str:
    return "%json " + json.dumps(schema | {"x-guidance": _JSON_STYLE})


def _any_of(alternatives: Iterable[str]) -> str:
    return f"({' | '.join(alternatives)})"


def _any_token_but(excluded: Collection[int], vocab_size: int) -> str:
    """Matches one token. Unlike a pattern it allows invalid UTF-8, so free text is sampled as with no grammar."""
    edges = [-1, *sorted(token for token in excluded if token < vocab_size), vocab_size]
    ranges = (f"{low + 1}-{high - 1}" for low, high in pairwise(edges) if high - low > 1)
    return f"<[{','.join(ranges)}]>"


def _declares_what_it_requires(schema: Schema) -> bool:
    properties = schema.get("properties")
    required = schema.get("required", [])
    if not (isinstance(properties, dict) and isinstance(required, list)):
        return False
    return all(isinstance(key, str) and key in properties for key in required)


def _closed(parameters: Schema) -> Schema:
    """Returns the schema of a call's arguments, with undeclared arguments forbidden unless it says otherwise."""
    is_plain = not {"allOf", "anyOf", "oneOf", "$ref", "patternProperties", "minProperties"} & parameters.keys()
    if is_plain and _declares_what_it_requires(parameters):
        return {"additionalProperties": False} | parameters | ANY_OBJECT
    return parameters | ANY_OBJECT


class _Grammar:
    """Collects rules. Text next to other text goes in one terminal, since llguidance's lexer never backtracks."""

    def __init__(self) -> None:
        self._names: dict[str, str] = {}
        self._rules = 0
        self._chars = 0

    def _named(self, body: str, prefix: str) -> str:
        self._rules += 1
        self._chars += len(body)
        if self._rules > _MOST_RULES or self._chars > _MOST_CHARS:
            raise UserError("The schemas are too large to enforce. Give fewer tools, or simpler ones.")
        return self._names.setdefault(body, f"{prefix}{len(self._names)}")

    def rule(self, body: str) -> str:
        """Returns the name of a rule with this body."""
        return self._named(body, "rule")

    def terminal(self, body: str) -> str:
        """Returns the name of a terminal with this body, which holds only texts and patterns."""
        return self._named(body, "TEXT")

    def finish(self, start: str) -> str:
        return "\n".join([f"start: {start}", *(f"{name}: {body}" for body, name in self._names.items())])


class _NoElementError(Exception):
    """A schema says something that K3's `argument` elements cannot enforce."""


class K3Grammar(_Grammar):
    """The grammar of one reply in K3's format."""

    def __init__(self, chat: K3Format, stop_tokens: Collection[int]) -> None:
        super().__init__()
        self._open, self._close, self._sep = (f"<[{chat.markers[marker]}]>" for marker in (OPEN, CLOSE, SEP))
        self._any_token = _any_token_but({*chat.markers.values(), *stop_tokens}, chat.vocab_size)
        # Such a tokenizer writes a space before each piece, and drops that space when it decodes a value.
        has_spaces = adds_spaces(chat.vocabulary)
        self._gap = ' " "? ' if has_spaces else " "
        self._space = '" " ' if has_spaces else ""

    def write(self, rules: ReplyRules, in_thinking: bool) -> str:
        """Returns the grammar. The prompt has opened `think` if `in_thinking`, and otherwise `response`."""
        thinking = ""
        if in_thinking:
            count = "*" if rules.thinking_tokens is None else f"{{0,{max(1, rules.thinking_tokens)}}}"
            thinking = f"{self._any_token}{count} {self._end('think')} {self._start('response')}"
        end = self._end("response")
        calls = self._calls(rules) if rules.tools else None
        if rules.must_call:
            answer = f"{end} {calls}"
        elif rules.content_schema is not None:
            answer = f"{self._gap}{self.rule(_json(rules.content_schema))} {end}"
            answer = _any_of([answer, f"{end} {calls}"]) if calls else answer
        else:
            answer = f"{self._any_token}* {end}" + (f" {calls}?" if calls else "")
        return self.finish(f"{thinking} {answer} {self._end('message')}")

    def _header(self, tag: str, attributes: dict[str, str]) -> str:
        pieces = [_quoted(tag)]
        for key, pattern in attributes.items():
            pieces += [_quoted(f" {key}"), _quoted('="'), pattern, _quoted('"')]
        return self.terminal(self._gap + self._gap.join(pieces))

    def _start(self, tag: str, **attributes: str) -> str:
        """Matches an opening tag. Each attribute is given as a pattern."""
        return f"{self._open} {self._header(tag, attributes)} {self._sep}"

    def _end(self, tag: str) -> str:
        return f"{self._close} {self._header(tag, {})} {self._sep}"

    def _element(self, tag: str, body: str, **attributes: str) -> str:
        return self.rule(f"{self._start(tag, **attributes)} {body} {self._end(tag)}")

    @staticmethod
    def _attribute(value: str) -> str:
        return _quoted(value.replace("&", "&amp;").replace('"', "&quot;")) if value else "/.{0}/"

    def _calls(self, rules: ReplyRules) -> str:
        call = _any_of(
            self._element("call", self._arguments(schema), tool=self._attribute(name), index="/[1-9][0-9]{0,2}/")
            for name, schema in rules.tools.items()
        )
        return self._element("tools", call + ("+" if rules.parallel_calls else ""))

    def _arguments(self, parameters: Schema | None) -> str:
        """Matches `argument` elements, or for a schema that they cannot enforce, the format's `json` element."""
        if parameters is None:
            return self._any_arguments()
        schema = _closed(parameters)
        try:
            return self._declared_arguments(schema)
        except _NoElementError:
            return self._element("json", self.rule(_json(schema)), type=_quoted("object"))

    def _any_arguments(self) -> str:
        return self._argument('/[^"]+/', {}, {}) + "*"

    def _declared_arguments(self, schema: Schema) -> str:
        keywords = schema.keys() - ANNOTATIONS - set(DEFINITIONS)
        if keywords == {"type"}:
            return self._any_arguments()
        is_plain = keywords <= {"type", "properties", "required", "additionalProperties"}
        # Each argument's schema is compiled alone, with the root's definitions. Other references would change meaning.
        needs_root = any(
            IDENTIFIERS & each.keys() or ("$ref" in each and not _DEFINITION.fullmatch(str(each["$ref"])))
            for each in subschemas(schema)
        )
        if needs_root or not (is_plain and _declares_what_it_requires(schema)):
            raise _NoElementError
        required = schema.get("required", [])
        if not schema["properties"] and schema["additionalProperties"] is not False:
            raise _NoElementError
        definitions = {key: schema[key] for key in DEFINITIONS if key in schema}
        return " ".join(
            self._argument(self._attribute(key), value, definitions) + ("" if key in required else "?")
            for key, value in schema["properties"].items()
        )

    def _argument(self, key: str, schema: Any, definitions: Schema) -> str:
        values = self._values(schema, definitions, depth=0)
        if not values:
            raise _NoElementError
        return _any_of(self._element("argument", body, key=key, type=_quoted(kind)) for kind, body in values)

    def _values(self, schema: Any, definitions: Schema, depth: int) -> list[tuple[str, str]]:
        """Returns each `type` attribute that an argument may have, with what then matches its text."""
        if not isinstance(schema, dict) or depth > _DEEPEST_REFERENCE:
            raise _NoElementError
        schema = {key: value for key, value in schema.items() if key not in ANNOTATIONS}
        if schema.keys() == {"$ref"}:
            group, _, name = str(schema["$ref"]).removeprefix("#/").partition("/")
            listed = definitions.get(group)
            return self._values(listed.get(name) if isinstance(listed, dict) else None, definitions, depth + 1)
        if schema.keys() == {"anyOf"} and isinstance(schema["anyOf"], list) and schema["anyOf"]:
            return [value for each in schema["anyOf"] for value in self._values(each, definitions, depth + 1)]
        if {"$ref", "anyOf", "allOf", "oneOf", "not", "if"} & schema.keys():
            raise _NoElementError
        kinds = schema.get("type", _JSON_TYPES)
        kinds = kinds if isinstance(kinds, list | tuple) else [kinds]
        if "enum" in schema or "const" in schema:
            return self._constants(schema, kinds)
        return [self._value(kind, schema | {"type": kind}, definitions) for kind in kinds]

    def _constants(self, schema: Schema, kinds: Collection[Any]) -> list[tuple[str, str]]:
        values = schema.get("enum", [schema.get("const")])
        if len(schema.keys() - {"type"}) > 1 or not isinstance(values, list):
            raise _NoElementError
        texts: dict[str, list[str]] = {}
        for value in values:
            kind = TYPES[type(value)]
            if value == "" or not (kind in kinds or (type(value) is int and "integer" in kinds)):
                raise _NoElementError
            texts.setdefault(kind, []).append(value if kind == "string" else json.dumps(value, ensure_ascii=False))
        return [(kind, self.terminal(self._space + _any_of(map(_quoted, each)))) for kind, each in texts.items()]

    def _value(self, kind: Any, schema: Schema, definitions: Schema) -> tuple[str, str]:
        if kind not in (*_JSON_TYPES, "integer"):
            raise _NoElementError
        if kind != "string":
            return "number" if kind == "integer" else kind, self._gap + self.rule(_json(schema | definitions))
        # A string is written raw, without quotes and escapes, so llguidance's JSON rules do not apply to it.
        shortest, longest = schema.get("minLength", 0), schema.get("maxLength")
        is_range = type(shortest) is int and (longest is None or (type(longest) is int and longest >= max(1, shortest)))
        if {"pattern", "format"} & schema.keys() or not is_range:
            raise _NoElementError
        text = self.terminal(f"{self._space}/(?s:.){{{max(1, shortest)},{'' if longest is None else longest}}}/")
        return "string", text if shortest else f"{text}?"


class TemplateGrammar(_Grammar):
    """The grammar of one reply in a model's own template."""

    def __init__(self, template: OwnTemplate, stop_tokens: Collection[int]) -> None:
        super().__init__()
        self._template = template
        self._stop_tokens = stop_tokens

    def write(self, rules: ReplyRules) -> str:
        """Returns the grammar."""
        calls = self._calls(rules) if rules.tools else None
        if rules.must_call:
            return self.finish(str(calls))
        if rules.content_schema is not None:
            return self.finish(_any_of(filter(None, [self.rule(_json(rules.content_schema)), calls])))
        excluded = set(self._stop_tokens)
        if syntax := self._template.call_syntax:
            markup = syntax.opening + syntax.middle + (syntax.between or "") + syntax.closing
            excluded |= {part for part in self._template.split_at_markers(markup) if isinstance(part, int)}
        return self.finish(f"{_any_token_but(excluded, self._template.vocab_size)}*" + (f" {calls}?" if calls else ""))

    def _fixed(self, text: str) -> str:
        """Matches the template's own text, with any number where a call's id has one."""
        parts = []
        for part in self._template.split_at_markers(text):
            if isinstance(part, int):
                parts.append(f"<[{part}]>")
            else:
                pieces = (_quoted(piece) if piece else "" for piece in part.split(INDEX))
                parts.append(self.terminal(" /0|[1-9][0-9]{0,3}/ ".join(pieces)))
        return " ".join(parts)

    def _calls(self, rules: ReplyRules) -> str:
        syntax = self._template.call_syntax
        assert syntax
        for name in rules.tools:
            if not TOOL_NAME.fullmatch(name) or INDEX in name:
                raise UserError(f"The tool {name[:60]!r} needs a name of letters, digits, `_`, `-` and `.` alone.")

        def call_after(text: str) -> str:
            return _any_of(
                f"{self._fixed(text + name + syntax.middle)} {self.rule(_json(_closed(schema or {})))}"
                for name, schema in rules.tools.items()
            )

        more = f"{call_after(syntax.between)}*" if rules.parallel_calls and syntax.between else ""
        return self.rule(f"{call_after(syntax.opening)} {more} {self._fixed(syntax.closing)}")
