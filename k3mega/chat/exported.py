"""Gives an exported tokenizer what `apply_chat_template` needs for K3's format."""

import json
from importlib.resources import files
from pathlib import Path

from k3mega.base.files import read_json
from k3mega.chat import k3_format
from k3mega.config.schema import ChatConfig

GAINED = "k3mega_gained_markers"
"""In `tokenizer_config.json`. They are no part of the tokenizer's identity, so that the base's data still fits."""
_WORDING = ("TOOLS", "MORE_TOOLS", "EFFORT", "TOOL_CHOICES", "RESPONSE_FORMAT", "SCHEMA")


def jinja_template(defaults: ChatConfig) -> str:
    constants = {name: getattr(k3_format, name) for name in _WORDING}
    constants |= {"TRAINED_THINKING": defaults.thinking, "TRAINED_EFFORT": defaults.thinking_effort or ""}
    lines = [f"{{%- set {name} = {json.dumps(value)} -%}}\n" for name, value in constants.items()]
    return "".join(lines) + files(__package__).joinpath("chat_template.jinja").read_text()


def add_k3_format(folder: Path, gained: dict[str, int], defaults: ChatConfig) -> None:
    """`gained` are the markers that the tokenizer lacked. Only JSON is edited, so none of its code runs."""
    flags = dict.fromkeys(("lstrip", "rstrip", "single_word", "normalized"), False) | {"special": True}
    tokens = {number: {"content": marker} | flags for marker, number in gained.items()}
    path, whole = folder / "tokenizer_config.json", folder / "tokenizer.json"
    settings = read_json(path) if path.is_file() else {}
    if whole.is_file():
        backend = read_json(whole)
        known = {token["content"] for token in backend["added_tokens"]}
        backend["added_tokens"] += [{"id": n} | token for n, token in tokens.items() if token["content"] not in known]
        whole.write_text(json.dumps(backend, ensure_ascii=False), encoding="utf-8")
    if tokens and ("added_tokens_decoder" in settings or not whole.is_file()):
        settings.setdefault("added_tokens_decoder", {}).update({str(n): token for n, token in tokens.items()})
    settings.pop("chat_template", None)
    path.write_text(json.dumps(settings | ({GAINED: list(gained)} if gained else {}), indent=2) + "\n")
    (folder / "chat_template.jinja").write_text(jinja_template(defaults))
