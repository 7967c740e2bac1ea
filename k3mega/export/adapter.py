"""Writes a LoRA run's adapter as a folder that peft loads onto the base's Hugging Face folder."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from k3mega.checkpoint.adapter_base import find_base
from k3mega.checkpoint.derived import read_whole
from k3mega.checkpoint.history import history_of
from k3mega.checkpoint.reader import CheckpointReader
from k3mega.checkpoint.stored_model import StoredModel
from k3mega.checkpoint.stored_tokenizer import StoredTokenizer
from k3mega.checkpoint.untrained import find_untrained
from k3mega.checkpoint.verify import require_whole
from k3mega.config.model import ModelConfig
from k3mega.export.destination import StagingFolder
from k3mega.export.folder import GENERATION_CONFIG, generation_config, write_json
from k3mega.export.writer import Entry, file_size, write_shards
from k3mega.hf.forms import MODELLING_FILE, check_modelling_file_has, choose_form
from k3mega.hf.names import FolderForm, Shape, to_folder
from k3mega.model_description.lora_qat import LORA_A, LORA_B, LoraAndQat
from k3mega.model_description.weight import Weight
from k3mega.model_description.weights import released_weights
from k3mega.utils.console import say
from k3mega.utils.errors import UserError
from k3mega.utils.files import read_json

_FILE = "adapter_model.safetensors"
_PEFT_PREFIX = "base_model.model."
_FUSED = {"gate_up_proj": ("w1", "w3"), "down_proj": ("w2",)}
"""Stock transformers keeps each layer's experts in these two parameters."""
Read = Callable[[Weight], Tensor]
Planned = tuple[str, Shape, Callable[[], Tensor]]
"""A tensor of the adapter: its name, its shape, and a function that makes it."""


def _form_of(base: StoredModel | None, model: ModelConfig, asked: FolderForm | None) -> FolderForm:
    """Returns the form of the folder that the adapter will be loaded onto, which decides its tensors' names."""
    if asked or base is None or base.is_checkpoint:
        return choose_form(model, asked, quantised=False)
    forms: dict[str, FolderForm] = {"kimi_k3_text": "flat", "kimi_linear": "kimi_linear"}
    return forms.get(read_json(base.folder / "config.json")["model_type"], "nested")


def _module_of(weight: Weight, form: FolderForm) -> str:
    """Returns the name of the transformers module that holds a weight."""
    name = to_folder(weight.name, weight.shape, form)[0].removesuffix(".weight")
    if form != "kimi_linear":
        return name
    return re.sub(r"\.(?=f_[ab]_proj$)", ".forget_gate.", name.replace(".block_sparse_moe.", ".mlp."))


def _fused_factor(experts: list[list[Weight]], lora_qat: LoraAndQat, read: Read, side: int) -> Tensor:
    """Returns A (`side` 0) or B (`side` 1) for one fused parameter of a layer's experts.

    peft's A is [experts x rank, inputs], and its B is [outputs, rank x experts]. Where two weights are fused, their
    A's are stacked and their B's form a block diagonal.
    """
    rank = lora_qat.lora.rank
    factors = []
    for fused in experts:
        shapes = [((rank, weight.shape[1]), (weight.shape[0], rank))[side] for weight in fused]
        pairs = zip(map(lora_qat.factors, fused), shapes, strict=True)
        parts = [read(pair[side]) if pair else torch.zeros(shape) for pair, shape in pairs]
        factors.append(torch.block_diag(*parts) if side else torch.cat(parts))
    return torch.stack(factors, dim=2).flatten(1) if side else torch.cat(factors)


def _fused_experts(weights: list[Weight], fused: list[str], lora_qat: LoraAndQat, read: Read) -> Iterator[Planned]:
    """Yields the factors for stock transformers' fused experts."""
    by_layer: dict[str, list[Weight]] = {}
    for weight in weights:
        by_layer.setdefault(_module_of(weight, "kimi_linear").rsplit(".", 2)[0], []).append(weight)
    for module, own in by_layer.items():
        for name in fused:
            parts = ([weight for weight in own if weight.name.endswith(f".{part}.weight")] for part in _FUSED[name])
            experts = list(map(list, zip(*parts, strict=True)))
            outputs, inputs = experts[0][0].shape
            count = len(_FUSED[name])
            # peft wraps the module once for each parameter, so the first is one level down.
            key = module if name == fused[-1] else f"{module}.base_layer"
            width = len(experts) * count * lora_qat.lora.rank
            yield key + LORA_A, (width, inputs), partial(_fused_factor, experts, lora_qat, read, 0)
            yield key + LORA_B, (count * outputs, width), partial(_fused_factor, experts, lora_qat, read, 1)


def _plan(
    model: ModelConfig, lora_qat: LoraAndQat, form: FolderForm, read: Read
) -> tuple[list[Planned], dict[str, object]]:
    """Returns the adapter's tensors, and what `adapter_config.json` must say of them."""
    planned: list[Planned] = []
    targets, experts = set(), []
    for weight in released_weights(model):
        module = _module_of(weight, form)
        if weight.is_routed_expert and form == "kimi_linear":
            experts.append(weight)
        elif factors := lora_qat.factors(weight):
            planned += [
                (module + end, x.shape, partial(read, x)) for end, x in zip((LORA_A, LORA_B), factors, strict=True)
            ]
            targets.add(re.sub(r"\\\.\d+(?=\\\.)", r"\\.\\d+", re.escape(module)))
        elif lora_qat.trains(weight):
            planned.append((f"{module}.weight", weight.shape, partial(read, weight)))
    adapted = {weight.name.split(".")[-2] for weight in experts if lora_qat.factors(weight)}
    fused = [name for name, parts in _FUSED.items() if adapted.intersection(parts)]
    lora = lora_qat.lora
    alpha = lora.alpha or lora.rank
    # One fused parameter holds two weights, and so needs twice the rank.
    pattern = r".*\.experts\.gate_up_proj"
    is_doubled = "gate_up_proj" in fused
    settings: dict[str, object] = {
        "r": lora.rank,
        "lora_alpha": alpha,
        "target_modules": "|".join(sorted(targets)) or [],
        "target_parameters": [f"mlp.experts.{name}" for name in fused] or None,
        "rank_pattern": {pattern: 2 * lora.rank} if is_doubled else {},
        "alpha_pattern": {pattern: 2 * alpha} if is_doubled else {},
        "modules_to_save": list(lora.train_whole) or None,
    }
    return [*planned, *_fused_experts(experts, fused, lora_qat, read)], settings


def _file_contains(code: Path, text: bytes) -> bool:
    return code.is_file() and text in code.read_bytes()


def _base_reads_stop_tokens(base: StoredModel | None, form: FolderForm) -> bool:
    """Returns whether the base will be loaded by a modelling file that takes the stop tokens from its adapter."""
    if form == "kimi_linear":
        return False
    return base is None or base.is_checkpoint or _file_contains(base.folder / MODELLING_FILE, b"auto_mapping")


def _warnings(stored: StoredModel, base: StoredModel | None, targets: str) -> Iterator[str]:
    """Yields each way in which peft would not compute what the trainer did."""
    record = stored.lora_qat
    if base is None:
        yield "its base is the run's initial weights, which no folder holds. Only a merged export is whole."
    elif base.is_checkpoint:
        yield f"peft needs the base as a Hugging Face folder: `k3mega export {base.folder} BASE --dtype fp32`."
    elif "kv_b_proj" in targets and _file_contains(code := base.folder / MODELLING_FILE, b"self.kv_b_proj.weight"):
        yield f"{code} is from an older k3mega, and passes over an adapter on kv_b_proj. Export the base again."
    top_k = stored.architecture.mla.sparse.top_k
    if base and base.architecture.mla.sparse.top_k != top_k:
        yield f"it was trained with model.mla.sparse.top_k={top_k or 'null'}, and peft will use the base's own."
    if record.qat:
        yield "training rounded the experts after adding the adapter, and peft will not. A merged MXFP4 export does."
    elif record.lora.pack_experts:
        yield "it was trained on experts in MXFP4, so the base that it is loaded on must have them too."


def export_adapter(
    stored: StoredModel, tokenizer: StoredTokenizer, out: Path, form: FolderForm | None, overwrite: bool
) -> None:
    """Writes the adapter in fp32, as peft keeps adapters. The MTP layer's adapter is left out."""
    model = stored.architecture
    base = find_base(stored)
    check_modelling_file_has(model, "export")
    require_whole(stored.folder)
    reader = CheckpointReader(stored.folder)
    form = _form_of(base, model, form)
    planned, settings = _plan(
        model,
        stored.lora_qat.settings,
        form,
        lambda weight: read_whole(reader, weight.name, weight.shape, torch.float32),
    )
    if not any(key.endswith(LORA_A) for key, _, _ in planned):
        raise UserError(f"{stored.folder} adapts only its MTP layer, which peft's model lacks. Export it merged.")
    makers = {key: make for key, _, make in planned}
    entries = [Entry(key, shape, {_PEFT_PREFIX + key: shape}, torch.float32) for key, shape, _ in planned]
    name = base and (base.hub_name or (None if base.is_checkpoint else str(base.folder.resolve())))
    settings |= {"peft_type": "LORA", "task_type": "CAUSAL_LM", "base_model_name_or_path": name}
    generation = generation_config(stored, tokenizer, find_untrained(stored))
    # peft reads no generation_config.json from an adapter. This is the one free-form setting that it keeps.
    settings["auto_mapping"] = {"eos_token_id": generation["eos_token_id"]}

    staging = StagingFolder(out)
    with staging.held(), staging.explaining_disk_errors():
        staging.begin("an adapter", {f"new {_FILE}": file_size(entries)})
        tokenizer.save(staging.folder, model)
        write_json(staging.folder / "adapter_config.json", settings)
        write_json(staging.folder / GENERATION_CONFIG, generation)
        write_shards({_FILE: entries}, lambda key, *_: makers[key](), staging.folder)
        staging.publish([stored.folder], overwrite, history_of(stored))
    described = "stock transformers' Kimi Linear" if form == "kimi_linear" else f"a base in the {form} layout"
    say(f"Wrote {out}: an adapter of {file_size(entries) / 1e6:,.1f} MB, for {described}.")
    for warning in _warnings(stored, base, str(settings["target_modules"])):
        say(f"Note: {warning}")
    lines = [f"model = PeftModel.from_pretrained(base, {str(out)!r})"]
    if base and base.architecture.vocab_size != model.vocab_size:  # the adapter holds both tables whole
        lines.insert(0, f"base.resize_token_embeddings({model.vocab_size}, mean_resizing=False)")
    if not _base_reads_stop_tokens(base, form):
        lines.append(f"model.generation_config = GenerationConfig.from_pretrained({str(out)!r})  # its stop tokens")
    say("\n  ".join(["To load it:", *lines]))
    say("vLLM and SGLang need a merged export, which is one without --adapter.")
