"""Writes a SOURCE, or the mean of several, as a Hugging Face folder. Each rank holds one weight at a time."""

import hashlib
import json
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property, partial
from importlib import resources
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from k3mega.checkpoint.history import History, history_of, merged
from k3mega.checkpoint.store import open_checkpoint
from k3mega.checkpoint.stored_model import StoredModel
from k3mega.checkpoint.stored_tokenizer import StoredTokenizer
from k3mega.checkpoint.untrained import Untrained, find_untrained
from k3mega.checkpoint.weights import open_weights
from k3mega.config.model import ModelConfig
from k3mega.data.tokenizer import ByteTokenizer
from k3mega.export.average import read_mean
from k3mega.export.card import model_card
from k3mega.export.destination import StagingFolder
from k3mega.export.engines import engine_notes
from k3mega.export.merge import Precision, Updates, choose_precision, rounding_stochastically
from k3mega.export.serving import Serving, add_image_settings
from k3mega.export.writer import (
    Entry,
    Reader,
    file_size,
    headers_of,
    into_shards,
    plan_entries,
    write_index,
    write_shards,
)
from k3mega.hf.forms import MODELLING_FILE, check_expressible, choose_form, folder_config
from k3mega.hf.names import FolderForm
from k3mega.model_description.weights import released_weights
from k3mega.runtime.launch import on_first_rank
from k3mega.runtime.process import barrier
from k3mega.runtime.versions import commit, package_versions
from k3mega.utils.console import say
from k3mega.utils.errors import UserError
from k3mega.utils.files import read_json

GENERATION_CONFIG = "generation_config.json"
_VISION_SHARD = "model-vision.safetensors"
_DTYPES = {"bf16": "bfloat16", "fp32": "float32"}


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")


def generation_config(stored: StoredModel, tokenizer: StoredTokenizer, untrained: Untrained) -> dict[str, Any]:
    """Returns the model's own sampling settings, with the stop tokens that it was last trained with."""
    own = next((read_json(path) for path in untrained.files if path.name == GENERATION_CONFIG), None)
    if own is not None and not stored.is_checkpoint:
        return own
    return (own or {}) | tokenizer.generation_ids


@dataclass(frozen=True)
class _Contents:
    """All that an export will hold. Every rank has the same one."""

    sources: list[StoredModel]
    tokenizer: StoredTokenizer
    history: History
    untrained: Untrained
    form: FolderForm
    precision: Precision
    quantised: bool
    with_mtp: bool
    already_packed: frozenset[str]
    """The experts' weights that the source has in MXFP4, and that training left alone."""

    @property
    def model(self) -> ModelConfig:
        return self.sources[0].architecture

    @property
    def _rounds_as_trained(self) -> bool:
        """Whether the experts are rounded exactly as QAT rounded them."""
        return self.quantised and len(self.sources) == 1 and self.sources[0].lora_qat.qat is not None

    @cached_property
    def shards(self) -> dict[str, list[Entry]]:
        """The trained weights, by file name."""
        record = self.sources[0].lora_qat
        rounded_from = torch.float32
        # QAT rounds the trainer's own copy of a weight, and not its fp32 master. An adapter's reader sees to that.
        if self._rounds_as_trained and not record.lora.rank:
            rounded_from = getattr(torch, record.dtype)
        dtype = getattr(torch, _DTYPES[self.precision.dtype])
        weights = released_weights(self.model, self.with_mtp)
        return into_shards(plan_entries(weights, self.form, dtype, self.quantised, rounded_from, self.already_packed))

    def size(self, in_bf16: bool = False) -> int:
        """Returns the bytes of all tensors, in the files or once an engine has loaded them `in_bf16`."""
        entries = [entry for shard in self.shards.values() for entry in shard]
        trained = sum(entry.size // 2 if in_bf16 and entry.dtype == torch.float32 else entry.size for entry in entries)
        return trained + sum(tensor.header.size for tensor in self.untrained.vision_tensors.values())

    @property
    def number_format(self) -> str:
        return f"{self.precision.dtype}, with MXFP4 experts" if self.quantised else self.precision.dtype

    @property
    def notes(self) -> list[str]:
        has_byte_tokenizer = isinstance(self.tokenizer.origin, ByteTokenizer)
        return list(engine_notes(self.model, self.form, self.quantised, has_byte_tokenizer, self.with_mtp))

    def fingerprint(self) -> str:
        """Returns a hash of all that decides the shards' bytes, so that an export that was cut short can carry on."""
        stamps = []
        for source in self.sources:
            if source.is_checkpoint:
                stamps.append(repr(open_checkpoint(source.folder).files))
            else:
                files = sorted(source.folder.glob("*.safetensors"))
                stamps.append(repr([(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files]))
        flags = (self.form, self.precision.dtype, self.precision.is_stochastic, self.quantised, self.with_mtp)
        return hashlib.sha256(repr((stamps, flags, package_versions().get("k3mega"), commit())).encode()).hexdigest()

    def serving(self, folder: Path) -> Serving:
        """Describes the export in `folder` to an engine. Its configuration and tokenizer must be written."""
        thinks = self.history.chat.settings.thinking if self.history.chat else True
        is_fp32 = self.precision.dtype == "fp32"
        return Serving.of_folder(folder, self.model, self.form, self.size(in_bf16=True), is_fp32, thinks)

    def _provenance(self) -> str:
        if len(self.sources) > 1:
            return f"Its weights are the mean of {len(self.sources)} models'."
        if self.history.tokens:
            return f"Its run had seen {self.history.tokens:,} tokens."
        return "It was converted from another folder."

    def write_small_files(self, folder: Path) -> None:
        """Writes everything but the tensors."""
        self.untrained.copy_files(folder)
        self.tokenizer.save(folder, self.model)
        config = folder_config(
            self.model,
            self.form,
            _DTYPES[self.precision.dtype],
            self.quantised,
            self.tokenizer.token_ids,
            self.with_mtp,
            self._rounds_as_trained,
            self.untrained.vision_settings,
        )
        write_json(folder / "config.json", config)
        write_json(folder / GENERATION_CONFIG, generation_config(self.sources[0], self.tokenizer, self.untrained))
        if self.form == "nested":
            add_image_settings(folder)
        if self.form != "kimi_linear":
            # Not by importing it: that loads transformers, which would delay the start of every run.
            (folder / MODELLING_FILE).write_bytes(resources.files("k3mega.hf").joinpath(MODELLING_FILE).read_bytes())

        commands = [] if self.precision.needs_fp32 else self.serving(folder).commands("FOLDER")
        card = model_card(self.model, self.form, self.number_format, self._provenance(), commands, self.notes)
        (folder / "README.md").write_text(card)
        files = {name: headers_of(shard) for name, shard in self.shards.items()}
        if self.untrained.vision_tensors:
            files[_VISION_SHARD] = {key: tensor.header for key, tensor in self.untrained.vision_tensors.items()}
        write_index(files, folder)


def _say_how_to_serve(contents: _Contents, out: Path) -> None:
    serving = contents.serving(out)
    name = f"./{out}" if str(out).startswith("-") else str(out)
    commands = serving.commands(name)
    if contents.precision.needs_fp32:
        say(f"To serve it:\n  {serving.own_command(name, 'precision=fp32')}")
        if commands:
            say(
                "vLLM and SGLang would round it to bf16 as they load it, and so damage the update. For them, export "
                "again with --dtype bf16, which rounds stochastically if it must."
            )
        return
    if not commands or serving.gpus == 1:
        commands.append(serving.own_command(name))
    where = "" if serving.gpus == 1 else f" on {serving.gpus} GPUs of 80 GB"
    if serving.nodes > 1:
        where += " (vLLM needs a Ray cluster of the nodes; SGLang's command runs on each, and HEAD is the first)"
    say("\n  ".join([f"To serve it{where}:", *commands]))


def _report(contents: _Contents, out: Path) -> None:
    form = contents.form
    vision = contents.untrained.vision_tensors
    described = "for stock transformers' Kimi Linear" if form == "kimi_linear" else f"in the {form} layout"
    say(f"Wrote {out}, {described}: {contents.size() / 1e6:,.1f} MB of {contents.number_format}.")
    if vision:
        whose = " of the first model" if len(contents.sources) > 1 else ""
        say(f"It has the {len(vision):,} vision tensors{whose}, unchanged.")
    if contents.model.mtp.enabled and not contents.with_mtp:
        say("The MTP layer is left out, as in the release. --keep-mtp keeps it.")
    if contents.tokenizer.origin is None:
        say("Warning: the source has no tokenizer, so the export has none. To add one, give --tokenizer.")
    if not contents.quantised and any(source.lora_qat.qat for source in contents.sources):
        say(
            "Warning: it was trained with qat=mxfp4, and only an export with --quantize mxfp4 computes what the "
            "trainer did."
        )
    for message in (*contents.precision.messages, *(f"Note: {note}" for note in contents.notes)):
        say(message)
    _say_how_to_serve(contents, out)


def _write(contents: _Contents, read: Reader, staging: StagingFolder, overwrite: bool) -> None:
    """Fills the staging folder, which the first rank holds, and publishes it."""
    folder = staging.folder
    shards = contents.shards

    @staging.explaining_disk_errors()
    def begin() -> list[str]:
        unwritten = staging.begin(contents.fingerprint(), {name: file_size(shard) for name, shard in shards.items()})
        contents.write_small_files(folder)
        return unwritten

    @staging.explaining_disk_errors()
    def finish() -> None:
        if missing := [name for name in shards if not (folder / name).exists()]:
            raise UserError(f"{missing[0]} was written on another node. Choose an OUT that all nodes share.")
        if contents.untrained.vision_tensors:
            contents.untrained.write_tensors(folder / _VISION_SHARD)
        staging.publish([source.folder for source in contents.sources], overwrite, contents.history)

    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    own_shards = {name: shards[name] for name in on_first_rank(begin)[rank::ranks]}
    with staging.explaining_disk_errors():
        write_shards(own_shards, read, folder)
    if ranks > 1:
        barrier()
    on_first_rank(finish)


def export(
    sources: list[StoredModel],
    tokenizer: StoredTokenizer,
    out: Path,
    *,
    form: FolderForm | None,
    dtype: str | None,
    quantised: bool,
    overwrite: bool,
    with_mtp: bool = False,
    carry_from: StoredModel | None = None,
) -> None:
    """Writes the export, and says how to serve it. Every rank calls it, and writes some of the shards.

    With no `dtype` it is bf16, unless that would damage a small update. The untrained tensors and files are those of
    `carry_from`, or else of the first source.
    """
    model = sources[0].architecture
    history = on_first_rank(lambda: merged(list(map(history_of, sources))))
    check_expressible(model, quantised)
    if with_mtp and (lacking := [source.folder for source in sources if not source.architecture.mtp.enabled]):
        raise UserError(f"--keep-mtp needs an MTP layer, and {lacking[0]} has none. Leave it out.")

    staging = StagingFolder(out)
    with ExitStack() as stack:
        on_first_rank(lambda: stack.enter_context(staging.held()))
        weights = []
        for source in sources:
            say(f"Reading {source.folder}.")
            weights.append(open_weights(source, with_mtp, streaming=True))

        untrained = on_first_rank(lambda: find_untrained(carry_from or sources[0]))
        if untrained.vision_tensors and form == "flat":
            say("Warning: the flat layout is the text model alone, so the vision tower is left out.")
            untrained = untrained.without_vision()
        form = choose_form(model, "nested" if untrained.vision_tensors else form, quantised)

        has_qat = all(source.lora_qat.qat for source in sources)
        precision = on_first_rank(
            lambda: choose_precision(Updates(model, weights, with_mtp), dtype, quantised, has_qat)
        )
        history = history.model_copy(update={"needs_fp32": precision.needs_fp32})
        read: Reader = partial(read_mean, weights)
        if precision.is_stochastic:
            read = rounding_stochastically(read, model, quantised)

        can_be_copied = released_weights(model, with_mtp) if quantised and len(sources) == 1 else ()
        packed = frozenset(weight.name for weight in can_be_copied if weights[0].is_packed(weight.name))
        contents = _Contents(sources, tokenizer, history, untrained, form, precision, quantised, with_mtp, packed)
        _write(contents, read, staging, overwrite)
    on_first_rank(partial(_report, contents, out))
