"""From `data.*` settings to prepared data that fits the model. It does not import torch."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from k3mega.base.console import say
from k3mega.base.errors import UserError
from k3mega.config.schema import Config, DataConfig
from k3mega.data.inputs import find_files, standard_library
from k3mega.data.manifest import Manifest, TokenizerRecord, read_manifest
from k3mega.data.prepare import describe_request, prepare
from k3mega.data.readers import ReadOptions
from k3mega.data.tokenizer import BYTES, load_tokenizer

_FINGERPRINT_BYTES = 1 << 20


@dataclass(frozen=True)
class Dataset:
    """The prepared data of `data.path`, or of one entry of `data.sources`."""

    name: str
    folder: Path
    prefixes: tuple[Path, ...]
    """Of the `.bin`/`.idx` pairs."""
    fingerprint: str
    manifest: Manifest | None
    """None for data that Megatron's own preprocessing made."""


def _setting(data: DataConfig, name: str) -> str:
    return f"data.sources.{name}.path" if data.sources else "data.path"


def _from_manifest(name: str, folder: Path, manifest: Manifest) -> Dataset:
    if not manifest.complete:
        raise UserError(f"The preparation of {folder} did not finish. Run the same `k3mega prepare` again.")
    prefixes = tuple(folder / shard.name for shard in manifest.shards)
    return Dataset(name, folder, prefixes, manifest.fingerprint, manifest)


def _find_prepared(name: str, path: Path) -> Dataset | None:
    if path.is_dir():
        if manifest := read_manifest(path):
            return _from_manifest(name, path, manifest)
        indices = sorted(path.glob("*.idx"))
    else:
        prefix = path.with_suffix("") if path.suffix in (".bin", ".idx") else path
        indices = [index] if (index := Path(f"{prefix}.idx")).is_file() else []
    if not indices:
        return None
    digest = hashlib.sha256()
    for file in (file for index in indices for file in (index, index.with_suffix(".bin"))):
        if not file.is_file():
            raise UserError(f"{file} is missing. Megatron data needs its .bin beside its .idx.")
        with file.open("rb") as stream:
            digest.update(f"{file.stat().st_size}".encode() + stream.read(_FINGERPRINT_BYTES))
    prefixes = tuple(index.with_suffix("") for index in indices)
    return Dataset(name, indices[0].parent, prefixes, digest.hexdigest()[:16], None)


def locate(data: DataConfig, run_dir: Path) -> dict[str, Dataset | list[Path]]:
    """Each dataset as prepared data, or as the files still to prepare. It writes nothing."""
    located: dict[str, Dataset | list[Path]] = {}
    for name, path in data.paths.items():
        try:
            if data.mock:
                located[name] = Dataset(name, run_dir, (), "mock", None)
            elif path is None:
                located[name] = standard_library()
            else:
                located[name] = _find_prepared(name, Path(path).expanduser()) or find_files([path], run_dir)
        except UserError as error:
            raise UserError(f"{_setting(data, name)}: {error}") from None
    return located


def prepare_datasets(data: DataConfig, run_dir: Path) -> list[Dataset]:
    """Text is prepared under the run's folder, and again only if it has changed."""
    datasets = []
    for name, found in locate(data, run_dir).items():
        if isinstance(found, Dataset):
            datasets.append(found)
            continue
        tokenizer = load_tokenizer(data.tokenizer or BYTES)
        if data.paths[name] is None:
            # A run keeps its copy, so that it still resumes after Python is upgraded.
            folder = run_dir / "data" / f"stdlib-{tokenizer.identity}"
        else:
            request = describe_request(found, tokenizer, ReadOptions()).model_dump_json()
            folder = run_dir / "data" / f"{name}-{hashlib.sha256(request.encode()).hexdigest()[:8]}"
        manifest = read_manifest(folder)
        if manifest is None or not manifest.complete:
            say(f"Preparing {data.paths[name] or 'the Python standard library'} with the {tokenizer.name} tokenizer.")
            try:
                manifest = prepare(found, folder, tokenizer, ReadOptions())
            except UserError as error:
                raise UserError(f"{_setting(data, name)}: {error}") from None
        datasets.append(_from_manifest(name, folder, manifest))
    return datasets


def shared_tokenizer(data: DataConfig, datasets: list[Dataset]) -> TokenizerRecord | None:
    """None if no dataset records one."""
    known = {dataset.name: dataset.manifest.request.tokenizer for dataset in datasets if dataset.manifest}
    if len({tokenizer.identity for tokenizer in known.values()}) > 1:
        listed = ", ".join(f"{name} has {tokenizer.name}" for name, tokenizer in known.items())
        raise UserError(f"data.sources mixes tokenizers: {listed}. Prepare them all with one.")
    tokenizer = next(iter(known.values()), None)
    named = data.tokenizer
    if tokenizer and named and named != tokenizer.name and load_tokenizer(named).identity != tokenizer.identity:
        raise UserError(f"data.tokenizer={named}, but the data was prepared with {tokenizer.name}. Remove the setting.")
    return tokenizer


def beyond_vocabulary(folder: Path, token: int, vocab_size: int, needed: int) -> UserError:
    return UserError(
        f"{folder} holds token id {token}, outside the model's vocabulary of {vocab_size}. Set "
        f"model.vocab_size={needed + -needed % 128} or more, or prepare the data with the model's own tokenizer."
    )


def check_vocabulary(datasets: list[Dataset], vocab_size: int) -> None:
    for dataset in datasets:
        if dataset.manifest and (largest := max(shard.largest_id for shard in dataset.manifest.shards)) >= vocab_size:
            raise beyond_vocabulary(dataset.folder, largest, vocab_size, dataset.manifest.request.tokenizer.vocab_size)


def cursor_identity(config: Config, dataset: Dataset) -> dict[str, Any]:
    """What a cursor's meaning depends on."""
    data = config.data
    return {
        "its content": dataset.fingerprint,
        "seed": config.seed,
        "data.validation_fraction": data.validation_fraction,
        "data.max_document_tokens": data.max_document_tokens,
        "data.long_document_tokens": data.long_document_tokens,
    }


def check_resumable(config: Config, datasets: list[Dataset], saved: dict[str, Any]) -> None:
    for dataset in datasets:
        before = saved.get(dataset.name, {}).get("identity", {})
        for key, now in cursor_identity(config, dataset).items():
            if before.get(key, now) != now:
                raise UserError(
                    f"The run's place in the source {dataset.name} is lost if {key} changes, and it went from "
                    f"{before[key]} to {now}. Change it back, give new data a new name under data.sources, or "
                    "choose another run.dir."
                )
