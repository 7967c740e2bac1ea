"""Gives an exported tokenizer what transformers needs to write and to parse chats as the model was trained on them.

Only the tokenizer's JSON files are edited, so none of its own code runs.
"""

import json
import re
from collections.abc import Iterable
from importlib.resources import files
from pathlib import Path
from typing import Any

from k3mega.chat import k3_format
from k3mega.chat.k3_format import CLOSE, END_OF_MESSAGE, MARKERS, OPEN, SEP
from k3mega.chat.own_template import OwnTemplate
from k3mega.config.model import ModelConfig
from k3mega.config.schema import ChatConfig
from k3mega.utils.console import say
from k3mega.utils.errors import UserError
from k3mega.utils.files import read_json

GAINED = "k3mega_gained_markers"
"""The key in `tokenizer_config.json` that lists the markers that fine-tuning added.

They are no part of the tokenizer's identity, so that data prepared for the base still fits.
"""
_SETTINGS = "tokenizer_config.json"
_WORDING = ("TOOLS", "MORE_TOOLS", "EFFORT", "TOOL_CHOICES", "RESPONSE_FORMAT", "SCHEMA")
# transformers' `sanitize_control_tokens` puts these around a special token that it finds in a conversation's text.
# If it ever chose others, the template would refuse such text.
_GUARDS = {"GUARD": "\U000f0000", "GUARD_END": "\U000f0001"}
_END_OF_GUARD = "{#- The model's own template follows. #}\n"
# These use the `regex` module's named patterns, since transformers parses with it.
_JSON_PATTERNS = (
    r'(?(DEFINE)(?P<string>"(?:[^"\\]|\\.)*+")'
    r"(?P<object>\{\s*(?:(?&string)\s*:\s*(?&json)\s*(?:,\s*(?&string)\s*:\s*(?&json)\s*)*+)?\})"
    r"(?P<json>(?&string)|(?&object)|\[\s*(?:(?&json)\s*(?:,\s*(?&json)\s*)*+)?\]|[-+.\w]++))"
)


def _constants(values: dict[str, Any]) -> str:
    """Returns Jinja that gives each name its value."""
    return "".join(f"{{%- set {name} = {json.dumps(x, ensure_ascii=False)} -%}}\n" for name, x in values.items())


def jinja_template(defaults: ChatConfig, special_tokens: Iterable[str] = (), model: ModelConfig | None = None) -> str:
    """Returns the chat template. It lets no text become a marker, or one of the tokenizer's other `special_tokens`."""
    constants = {name: getattr(k3_format, name) for name in _WORDING} | _GUARDS
    constants["TRAINED_THINKING"] = defaults.thinking
    constants["TRAINED_EFFORT"] = defaults.thinking_effort or ""
    constants["HAS_MEDIUM_EFFORT"] = defaults.has_medium_effort(model)
    # A special token of one letter is also the only way to write that letter.
    constants["SPECIAL_TOKENS"] = sorted(token for token in {*MARKERS, *special_tokens} if len(token) > 1)
    return _constants(constants) + files(__package__).joinpath("chat_template.jinja").read_text()


def _opening_pattern(tag: str, attributes: str) -> str:
    return re.escape(OPEN) + tag + attributes + re.escape(SEP)


def _text_field(tag: str) -> dict[str, Any]:
    return {
        "open": f"{OPEN}{tag}{SEP}",
        "close": [f"{CLOSE}{tag}{SEP}", END_OF_MESSAGE],
        "content_args": {"strip": False},
    }


def _arguments_pattern() -> str:
    """Returns a pattern that matches each argument of a call: an `argument` element, or a member of a `json` one."""
    element = _opening_pattern("argument", ' key="(?P<key>[^"]*)" type="(?P<type>[a-z]+)"')
    element += "(?P<value>.*?)" + re.escape(f"{CLOSE}argument{SEP}")
    opening = _opening_pattern("json", ' type="object"')
    closing = re.escape(f"{CLOSE}json{SEP}")
    whole_object = rf"\s*(?&object)\s*{closing}"
    before_member = rf"(?:{opening}(?={whole_object})\s*\{{|\G(?!\A)\s*,)"
    member = before_member + r'\s*"(?P<key>(?:[^"\\]|\\.)*+)"\s*:\s*(?P<value>(?&json))'
    # This goes to the strict JSON parser, so that arguments which do not parse are an error and not an empty call.
    broken = rf"{opening}(?!{whole_object})(?P<key>)(?P<type>)(?P<value>.+)"
    return f"{_JSON_PATTERNS}(?:{element}|{member}|{broken})"


def response_template() -> dict[str, Any]:
    """Returns the description from which transformers' `parse_response` turns a sampled reply into a message."""
    by_type = {"string": {"name": "text", "args": {"strip": False}}, "": {"name": "json"}}
    arguments = {
        "tag_pattern": _arguments_pattern(),
        "value_parser": {"name": "json", "args": {"allow_non_json": True}},
        "value_parser_by": {"group": "type", "parsers": by_type},
    }
    calls = {
        "open_pattern": _opening_pattern("call", ' tool="(?P<name>[^"]*)" index="[0-9]+"'),
        "close": f"{CLOSE}call{SEP}",
        "repeats": True,
        "content": "xml-inline",
        "content_args": arguments,
        "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
    }
    return {
        "version": 1,
        "start_anchor_pattern": _opening_pattern("message", ' role="assistant"(?: name="[^"]*")?'),
        "defaults": {"role": "assistant", "content": ""},
        "fields": {"reasoning_content": _text_field("think"), "content": _text_field("response"), "tool_calls": calls},
    }


def _read_settings(folder: Path) -> dict[str, Any]:
    return read_json(folder / _SETTINGS) if (folder / _SETTINGS).is_file() else {}


def update_settings(folder: Path, **changes: Any) -> None:
    """Sets keys in the folder's `tokenizer_config.json`."""
    (folder / _SETTINGS).write_text(json.dumps(_read_settings(folder) | changes, indent=2) + "\n")


def _added_tokens(folder: Path) -> list[dict[str, Any]]:
    """Returns a saved tokenizer's added tokens, each with its `content` and whether it is `special`."""
    settings = _read_settings(folder)
    backend_file = folder / "tokenizer.json"
    named = [token for key, token in settings.items() if key.endswith("_token") and isinstance(token, str)]
    return [
        *settings.get("added_tokens_decoder", {}).values(),
        *(read_json(backend_file)["added_tokens"] if backend_file.is_file() else ()),
        *({"content": token, "special": True} for token in named),
    ]


def without_guard(template: Any) -> Any:
    """Returns a tokenizer's `chat_template`, which may be several by name, as it was before `guard_own_template`."""
    if isinstance(template, dict):
        return {name: without_guard(each) for name, each in template.items()}
    return template.rpartition(_END_OF_GUARD)[2] if isinstance(template, str) else template


def guard_own_template(folder: Path) -> None:
    """Puts a check before a saved tokenizer's own template, so that no text of a conversation becomes a marker."""
    added = [token for token in _added_tokens(folder) if len(token["content"]) > 1 and token["content"].strip()]
    guard = files(__package__).joinpath("template_guard.jinja").read_text().rstrip()

    def guarded(template: str) -> str:
        template = without_guard(template)
        markers = sorted({x["content"] for x in added if x.get("special") or x["content"] in template})
        thinking_tags = [marker for marker in markers if marker in ("<think>", "</think>")]
        constants = {"K3MEGA_MARKERS": markers, "K3MEGA_THINKING": thinking_tags, "K3MEGA_GUARDS": [*_GUARDS.values()]}
        return _constants(constants) + guard + _END_OF_GUARD + template

    if (file := folder / "chat_template.jinja").is_file():
        file.write_text(guarded(file.read_text("utf-8")), encoding="utf-8")
    if isinstance(inline := _read_settings(folder).get("chat_template"), str):
        update_settings(folder, chat_template=guarded(inline))
    elif inline:
        update_settings(folder, chat_template=[each | {"template": guarded(each["template"])} for each in inline])


def _without_vocabulary(folder: Path) -> Any:
    """Returns a tokenizer with a saved one's template and added tokens alone. It can render chats, and runs no code."""
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    settings = _read_settings(folder)
    file = folder / "chat_template.jinja"
    template = file.read_text("utf-8") if file.is_file() else settings.get("chat_template")
    named = {key: settings.get(key) for key in ("bos_token", "eos_token", "pad_token")}
    named = {key: token["content"] if isinstance(token, dict) else token for key, token in named.items() if token}
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE()), chat_template=template, **named)
    added = _added_tokens(folder)
    for is_special in (True, False):
        tokenizer.add_tokens([x["content"] for x in added if bool(x.get("special")) == is_special], is_special)
    return tokenizer


def add_own_response_template(folder: Path) -> None:
    """Gives a saved tokenizer a response template that reads replies in its own chat template, unless it has one."""
    if _read_settings(folder).get("response_template"):
        return
    tokenizer = _without_vocabulary(folder)
    try:
        template = OwnTemplate(tokenizer, "the tokenizer")
    except UserError:
        say("Note: the tokenizer gets no response template, since its chat template needs the tokenizer's own code.")
        return
    # With a response template the pipeline no longer skips special tokens, so each of them closes a piece of content.
    special = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
    ends = sorted({tokenizer.convert_ids_to_tokens(template.stop), *(token for token in special if len(token) > 1)})
    fields: dict[str, Any] = {"content": {"close": ends, "repeats": True, "join": "", "content_args": {"strip": False}}}
    if template.call_syntax:
        header, end = template.call_syntax.patterns()
        call = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
        fields["tool_calls"] = {
            "open_pattern": header,
            "close_pattern": "|".join(filter(None, [end, *map(re.escape, ends)])),
            "repeats": True,
            "content": "json",
            "transform": ({"id": "{id}"} if "(?P<id>" in header else {}) | call,
        }
    # The anchor is the prompt's end, since what a template writes before a reply is no part of its content.
    parsing = {"version": 1, "start_anchor_pattern": r"\Z", "defaults": {"role": "assistant", "content": ""}}
    update_settings(folder, response_template=parsing | {"fields": fields})


def add_k3_format(folder: Path, gained: dict[str, int], defaults: ChatConfig, model: ModelConfig | None = None) -> None:
    """Adds K3's chat and response templates to a saved tokenizer, and the `gained` markers that it lacked."""
    flags = dict.fromkeys(("lstrip", "rstrip", "single_word", "normalized"), False) | {"special": True}
    new_tokens = {number: {"content": marker} | flags for marker, number in gained.items()}
    settings = _read_settings(folder)

    backend_file = folder / "tokenizer.json"
    if backend_file.is_file():
        backend = read_json(backend_file)
        known = {token["content"] for token in backend["added_tokens"]}
        backend["added_tokens"] += [
            {"id": number} | token for number, token in new_tokens.items() if token["content"] not in known
        ]
        backend_file.write_text(json.dumps(backend, ensure_ascii=False), encoding="utf-8")
    if new_tokens and ("added_tokens_decoder" in settings or not backend_file.is_file()):
        settings.setdefault("added_tokens_decoder", {}).update({str(n): token for n, token in new_tokens.items()})

    settings.pop("chat_template", None)
    settings["response_template"] = response_template()
    # By default transformers also guards each added token that the template spells, even a word such as `user`.
    settings["chat_control_tokens"] = list(MARKERS)
    if gained:
        settings[GAINED] = list(gained)
    (folder / _SETTINGS).write_text(json.dumps(settings, indent=2) + "\n")
    special_tokens = [token["content"] for token in _added_tokens(folder) if token.get("special")]
    (folder / "chat_template.jinja").write_text(jinja_template(defaults, special_tokens, model), encoding="utf-8")
