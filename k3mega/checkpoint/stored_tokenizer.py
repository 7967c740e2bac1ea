"""Finds, loads and copies the tokenizer of a SOURCE. Finding it and copying it run none of its code."""

import json
import shutil
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from k3mega.chat.exported import (
    add_k3_format,
    add_own_response_template,
    guard_own_template,
    response_template,
    update_settings,
)
from k3mega.checkpoint.history import EXPORT_RECORD
from k3mega.checkpoint.store import TOKENIZER, open_checkpoint
from k3mega.checkpoint.stored_model import StoredModel
from k3mega.config.model import ModelConfig
from k3mega.data.manifest import ChatRecord, TokenizerRecord
from k3mega.data.tokenizer import BYTES, ByteTokenizer, Tokenizer, load_pretrained, load_tokenizer
from k3mega.hf.hub import TOKENIZER_FILES
from k3mega.utils.console import say
from k3mega.utils.errors import UserError
from k3mega.utils.files import read_json

_SETTINGS = "tokenizer_config.json"
_TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")


@dataclass(frozen=True)
class StoredTokenizer:
    """Where a SOURCE's tokenizer is, and how the model was trained to use it."""

    origin: Path | Tokenizer | None
    """A folder that holds its files, or the tokenizer itself. None if the source has none."""
    token_ids: dict[str, Any]
    """The ids of the special tokens, by their keys in `config.json`."""
    adds_no_tokens: bool = False
    """Whether the model is known to have been trained with no token before a text."""
    chat: ChatRecord | None = None
    """How a checkpoint was trained on conversations. A folder's own files say that already."""

    @property
    def generation_ids(self) -> dict[str, Any]:
        """The special ids for `generation_config.json`. A chat model stops at the end of a reply or a document."""
        ends = [self.token_ids["eos_token_id"], self.token_ids["pad_token_id"]]
        return self.token_ids | ({"eos_token_id": list(dict.fromkeys(ends))} if self.chat else {})

    def with_chat(self, chat: dict[str, Any] | None) -> "StoredTokenizer":
        """Returns this tokenizer for a model that was trained on conversations, given their `ChatRecord`."""
        if chat is None:
            return self
        record = ChatRecord.model_validate(chat)
        return replace(self, chat=record, token_ids=self.token_ids | {"eos_token_id": record.stop})

    @classmethod
    def of_training(cls, origin: Path | Tokenizer | None, end_of_document: int | None) -> "StoredTokenizer":
        """Returns the tokenizer of a model that k3mega trained, which put no token before a text."""
        return cls(origin, dict(zip(_TOKEN_IDS, (None, end_of_document, end_of_document), strict=True)), True)

    def as_exported(self, trust_remote_code: bool) -> Any:
        """Returns transformers' tokenizer, as it would load from an export."""
        if self.origin is None:
            raise UserError("The model has no tokenizer. Export it with --tokenizer, and use the export.")
        with tempfile.TemporaryDirectory(prefix="k3mega-") as folder:
            self.save(Path(folder))
            if _auto_map(Path(folder)) and not trust_remote_code:
                raise UserError("The tokenizer runs code of its own. If you trust it, add eval.trust_remote_code=true.")
            return load_pretrained(folder, trust_remote_code)

    def load(self, trust_remote_code: bool) -> Tokenizer | None:
        """Returns the tokenizer, or None if the source has none."""
        return load_tokenizer(str(self.origin), trust_remote_code) if isinstance(self.origin, Path) else self.origin

    def load_unless_it_has_code(self) -> Tokenizer | None:
        """Returns the tokenizer, or None if the source has none or loading it would run its code."""
        return None if isinstance(self.origin, Path) and _auto_map(self.origin) else self.load(trust_remote_code=False)

    def save(self, folder: Path, model: ModelConfig | None = None) -> None:
        """Writes the tokenizer's files into an export's folder, set up as the model was trained.

        The chat template knows the thinking efforts of `model`, or without one those of K3.
        """
        if isinstance(self.origin, Path):
            _copy_files(self.origin, folder)
            self.load_unless_it_has_code()  # so that a broken one is not passed on
        elif isinstance(self.origin, ByteTokenizer):
            self.origin.save_for_transformers(folder)
        elif self.origin:
            self.origin.save(folder)
        if self.adds_no_tokens and self.origin and not isinstance(self.origin, ByteTokenizer):
            _stop_adding_tokens(folder)
        if self.chat:
            _prepare_for_chats(folder, self.chat, model)
        if (folder / _SETTINGS).is_file():
            _allow_padding(folder / _SETTINGS)


def runs_own_code(folder: Path) -> bool:
    """Returns whether the tokenizer in a folder is a class of its own, which loads only with remote code."""
    return bool(_auto_map(folder))


def _prepare_for_chats(folder: Path, chat: ChatRecord, model: ModelConfig | None) -> None:
    """Makes a saved tokenizer write and parse conversations as the model was trained on them."""
    if chat.settings.format == "k3" and runs_own_code(folder) and not chat.gained:
        update_settings(folder, response_template=response_template())  # Moonshot's tokenizer writes chats itself
    elif chat.settings.format == "k3":
        add_k3_format(folder, chat.gained, chat.settings, model)
    else:
        add_own_response_template(folder)
        guard_own_template(folder)
    if not runs_own_code(folder):
        update_settings(folder, sanitize_control_tokens=True)  # so that text that spells a special token stays text


def _copy_files(origin: Path, folder: Path) -> None:
    from transformers.dynamic_module_utils import get_relative_import_files

    files = {path for pattern in TOKENIZER_FILES for path in origin.glob(pattern) if path.is_file()}
    # Code of its own may have any name, and import other files.
    for reference in _own_code(origin):
        code = origin / f"{reference.partition('.')[0]}.py"
        if not code.is_file():
            raise UserError(f"The tokenizer's code, {code}, is missing. Restore it, or give --tokenizer.")
        files |= {code, *map(Path, get_relative_import_files(code))}
    for path in files:
        shutil.copyfile(path, folder / path.name)


def _auto_map(origin: Path) -> list[str]:
    """Returns the tokenizer's references to classes of its own."""
    classes = read_json(origin / _SETTINGS).get("auto_map") if (origin / _SETTINGS).is_file() else None
    references = classes.get("AutoTokenizer") if isinstance(classes, dict) else classes
    return [each for each in references if isinstance(each, str)] if isinstance(references, list) else []


def _own_code(origin: Path) -> list[str]:
    """Returns the references to code in this folder. Those with `--` are to another repository."""
    return [reference for reference in _auto_map(origin) if "--" not in reference]


def _allow_padding(path: Path) -> None:
    """Gives the tokenizer a token to pad with on the left, as generation needs. Training never pads with one."""
    settings = read_json(path)
    if not settings.get("pad_token") and settings.get("eos_token"):
        settings |= {"pad_token": settings["eos_token"], "padding_side": "left"}
        path.write_text(json.dumps(settings, indent=2) + "\n")


def _stop_adding_tokens(folder: Path) -> None:
    """Stops a saved tokenizer from adding tokens around a text, since training's texts had none.

    Llama's tokenizer puts `<s>` before a text, and T5's puts `</s>` after it.
    """
    from transformers import PreTrainedTokenizerFast

    settings = read_json(folder / _SETTINGS) if (folder / _SETTINGS).is_file() else {}
    if switches := {key: False for key in ("add_bos_token", "add_eos_token") if settings.get(key)}:
        (folder / _SETTINGS).write_text(json.dumps(settings | switches, indent=2) + "\n")
    if _auto_map(folder):
        return
    loaded = load_pretrained(str(folder), trust_remote_code=False)
    if loaded.encode("a") == loaded.encode("a", add_special_tokens=False):
        return
    if (backend := getattr(loaded, "backend_tokenizer", None)) is None:
        say("Warning: This tokenizer adds tokens that training never saw. Call it with add_special_tokens=False.")
        return
    # Many classes put their tokens back whenever they are loaded, so it is saved under the plain one.
    backend.post_processor = None
    named = {key: token for key, token in loaded.special_tokens_map.items() if isinstance(token, str)}
    kept = {"chat_template": loaded.chat_template, "model_input_names": ["input_ids", "attention_mask"]}
    PreTrainedTokenizerFast(tokenizer_object=backend, **named, **kept).save_pretrained(folder)


def _named(stored: StoredModel, name: str, trust_remote_code: bool, record: dict[str, Any] | None) -> StoredTokenizer:
    tokenizer = load_tokenizer(name, trust_remote_code)
    vocab_size = stored.architecture.vocab_size
    if record and record["identity"] != tokenizer.identity:
        raise UserError(f"--tokenizer {name} is not {record['name']}, with which the model was trained. Leave it out.")
    if not record and tokenizer.vocab_size > vocab_size:
        raise UserError(
            f"--tokenizer {name} has {tokenizer.vocab_size:,} tokens, and the model {vocab_size:,}. Give its own."
        )
    return StoredTokenizer.of_training(tokenizer, tokenizer.end_of_document)


def check_stored_tokenizer(stored: StoredModel, data: TokenizerRecord) -> None:
    """Refuses data that was prepared with another tokenizer than the SOURCE's, where the SOURCE shows that."""
    if stored.is_checkpoint:
        record = open_checkpoint(stored.folder).state["tokenizer"]
        own = record and record["name"]
        agrees = record is None or record["identity"] == data.identity
    else:
        own = stored.hub_name or stored.folder
        agrees = _folder_agrees(stored, data)
    if not agrees:
        raise UserError(
            f"{stored.folder} was trained with the tokenizer {own}, and the data has {data.name}. Prepare it with the "
            f"same tokenizer: `k3mega prepare --tokenizer {own}`, or for text, data.tokenizer={own}."
        )


def _folder_agrees(stored: StoredModel, data: TokenizerRecord) -> bool:
    found = find_tokenizer(stored, None, trust_remote_code=False)
    if (own := found.load_unless_it_has_code()) is None:
        return found.origin is None or data.identity != BYTES
    return identity_of(own) == data.identity or own.identity == data.identity


def identity_of(tokenizer: Tokenizer) -> str:
    """Returns a tokenizer's identity. The byte tokenizer keeps its own, although an export writes it as a BPE."""
    shape = ByteTokenizer.vocab_size, ByteTokenizer.end_of_document
    return BYTES if (tokenizer.vocab_size, tokenizer.end_of_document) == shape else tokenizer.identity


def find_tokenizer(stored: StoredModel, name: str | None, trust_remote_code: bool) -> StoredTokenizer:
    """Finds a SOURCE's tokenizer. `name` gives one for a source that has none of its own."""
    state = open_checkpoint(stored.folder).state if stored.is_checkpoint else {}
    return _find(stored, name, trust_remote_code, state.get("tokenizer")).with_chat(state.get("chat"))


def tokenizer_name(stored: StoredModel, trust_remote_code: bool, leaves_out_code: bool = True) -> str | None:
    """Returns the SOURCE's own tokenizer as a value for `data.tokenizer`. None stands for bytes."""
    found = find_tokenizer(stored, None, trust_remote_code)
    own = (
        found.load_unless_it_has_code() if leaves_out_code and not trust_remote_code else found.load(trust_remote_code)
    )
    return str(found.origin) if own and identity_of(own) != BYTES else None


def _find(
    stored: StoredModel, name: str | None, trust_remote_code: bool, record: dict[str, Any] | None
) -> StoredTokenizer:
    if name:
        return _named(stored, name, trust_remote_code, record)
    if not stored.is_checkpoint:
        stored.fetch((*TOKENIZER_FILES, "*.py"))
        config = read_json(stored.folder / "config.json")
        settings = (config.get("text_config") or {}) | config
        has_files = any((stored.folder / file).is_file() for file in (_SETTINGS, "tokenizer.json"))
        is_ours = (stored.folder / EXPORT_RECORD).is_file() and settings.get("bos_token_id") is None
        token_ids = {key: settings.get(key) for key in _TOKEN_IDS}
        return StoredTokenizer(stored.folder if has_files else None, token_ids, is_ours)
    if record is None:
        return StoredTokenizer.of_training(None, None)
    if record["identity"] == BYTES:
        return StoredTokenizer.of_training(ByteTokenizer(), record["end_of_document"])
    if not (stored.folder / TOKENIZER).is_dir():
        raise UserError(
            f"{stored.folder} has no copy of its tokenizer, {record['name']}. "
            f"Add --tokenizer with that name, or with the folder `{TOKENIZER}` of its run."
        )
    return StoredTokenizer.of_training(stored.folder / TOKENIZER, record["end_of_document"])
