"""A SOURCE, or the mean of several, as a Hugging Face folder, in one process that never holds the whole model."""

import json
import shutil
from functools import partial
from pathlib import Path
from typing import Any

import torch

from k3mega.base.console import say
from k3mega.base.files import read_json
from k3mega.checkpoint.history import History, history_of, merged
from k3mega.checkpoint.stored_model import StoredModel
from k3mega.checkpoint.stored_tokenizer import StoredTokenizer
from k3mega.checkpoint.weights import open_weights
from k3mega.config.weights import released_weights
from k3mega.data.tokenizer import ByteTokenizer
from k3mega.export.average import read_mean
from k3mega.export.card import model_card
from k3mega.export.destination import staged
from k3mega.export.engines import engine_notes
from k3mega.export.writer import plan_entries, write_shards
from k3mega.hf import modeling_k3
from k3mega.hf.forms import MODELLING_FILE, check_expressible, choose_form, folder_config
from k3mega.hf.names import FolderForm

_GENERATION = "generation_config.json"
_DTYPES = {"bf16": "bfloat16", "fp32": "float32"}


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")


def _origin(sources: int, history: History) -> str:
    if sources > 1:
        return f"Its weights are the mean of {sources} models'."
    return f"Its run had seen {history.tokens:,} tokens." if history.tokens else "It was converted from another folder."


def export(
    sources: list[StoredModel],
    tokenizer: StoredTokenizer,
    out: Path,
    *,
    form: FolderForm | None,
    dtype: str,
    quantised: bool,
    overwrite: bool,
) -> None:
    stored = sources[0]
    model, history = stored.architecture, merged(list(map(history_of, sources)))
    check_expressible(model, quantised)
    form = choose_form(model, form, quantised)
    precision = dtype + ", with MXFP4 experts" * quantised
    notes = list(engine_notes(model, form, quantised, isinstance(tokenizer.origin, ByteTokenizer)))
    listed = list(released_weights(model))
    entries = list(plan_entries(listed, form, getattr(torch, _DTYPES[dtype]), quantised))
    size = sum(entry.size for entry in entries)

    with staged(out, [each.folder for each in sources], overwrite, size, history) as folder:
        weights = []
        for source in sources:
            say(f"Reading {source.folder}.")
            weights.append(open_weights(source, {each.name: each.shape for each in listed}, streaming=True))
        tokenizer.save(folder)
        stored.fetch((_GENERATION,))
        _write_json(folder / "config.json", folder_config(model, form, _DTYPES[dtype], quantised, tokenizer.token_ids))
        own = stored.folder / _GENERATION
        _write_json(folder / _GENERATION, read_json(own) if own.exists() else tokenizer.token_ids)
        (folder / "README.md").write_text(model_card(model, form, precision, _origin(len(sources), history), notes))
        if form != "kimi_linear":
            shutil.copyfile(modeling_k3.__file__, folder / MODELLING_FILE)
        write_shards(entries, partial(read_mean, weights), folder)

    described = "for stock transformers' Kimi Linear" if form == "kimi_linear" else f"in the {form} layout"
    say(f"Wrote {out}, {described}: {size / 1e6:,.1f} MB of {precision}.")
    if model.mtp.enabled:
        say("The MTP layer is left out, as in the release.")
    if tokenizer.origin is None:
        say("Warning: the source has no tokenizer, so the export has none. To add one, give --tokenizer.")
    for note in notes:
        say(f"Note: {note}")
