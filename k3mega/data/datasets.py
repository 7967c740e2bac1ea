"""Prepared data, and whether it fits the model. It does not import torch."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from k3mega.base.console import say
from k3mega.base.errors import UserError
from k3mega.config.schema import DataConfig
from k3mega.data.index import Pair, open_pair
from k3mega.data.manifest import MANIFEST, Manifest, TokenizerRecord, read_manifest
from k3mega.data.tokenizer import BYTES, load_tokenizer

LEAST_TOKENS = 16
_FINGERPRINT_BYTES = 1 << 20
_TOKENS_CHECKED = 1 << 28


@dataclass(frozen=True)
class Dataset:
    """The prepared data of `data.path`, or of one entry of `data.sources`."""

    name: str
    folder: Path
    pairs: tuple[Pair, ...]
    fingerprint: str
    manifest: Manifest | None
    """None for data that Megatron's own preprocessing made."""

    @classmethod
    def of_manifest(cls, name: str, folder: Path, manifest: Manifest) -> "Dataset":
        if not manifest.complete:
            raise UserError(f"The preparation of {folder} did not finish. Run the same `k3mega prepare` again.")
        pairs = tuple(open_pair(folder / shard.name) for shard in manifest.shards)
        return cls(name, folder, pairs, manifest.fingerprint, manifest)


def _indices(path: Path) -> list[Path]:
    if path.is_dir():
        return sorted(path.glob("*.idx"))
    prefix = path.with_suffix("") if path.suffix in (".bin", ".idx") else path
    return [index] if (index := Path(f"{prefix}.idx")).is_file() else []


def is_prepared(path: Path) -> bool:
    return (path / MANIFEST).is_file() or bool(_indices(path))


def open_prepared(name: str, path: Path) -> Dataset:
    if manifest := read_manifest(path):
        return Dataset.of_manifest(name, path, manifest)
    pairs, digest = [], hashlib.sha256()
    for index in _indices(path):
        if not (pair := open_pair(index.with_suffix(""))).tokens:
            say(f"Warning: {index} and its .bin hold no tokens, and are left out.")
            continue
        pairs.append(pair)
        for file in (index, index.with_suffix(".bin")):
            with file.open("rb") as stream:
                digest.update(f"{file.stat().st_size}".encode() + stream.read(_FINGERPRINT_BYTES))
    for lone in (file for file in sorted(path.glob("*.bin")) if not file.with_suffix(".idx").exists()):
        say(f"Warning: {lone} has no .idx, and is left out. Its writer may have been stopped.")
    if not pairs:
        raise UserError(f"{path} holds no tokens. Check what its preprocessing was given.")
    return Dataset(name, pairs[0].prefix.parent, tuple(pairs), digest.hexdigest()[:16], None)


def shared_tokenizer(
    data: DataConfig, datasets: list[Dataset], unprepared: Iterable[str] = ()
) -> TokenizerRecord | None:
    """None if no dataset records one."""
    known = {dataset.name: dataset.manifest.request.tokenizer for dataset in datasets if dataset.manifest}
    for name in unprepared:
        known[name] = TokenizerRecord.model_validate(load_tokenizer(data.tokenizer or BYTES), from_attributes=True)
    if len({tokenizer.identity for tokenizer in known.values()}) > 1:
        listed = ", ".join(f"{name} has {tokenizer.name}" for name, tokenizer in known.items())
        raise UserError(f"data.sources mixes tokenizers: {listed}. Prepare them all with one.")
    tokenizer = next(iter(known.values()), None)
    named = data.tokenizer
    if tokenizer and named and named != tokenizer.name and load_tokenizer(named).identity != tokenizer.identity:
        raise UserError(f"data.tokenizer={named}, but the data was prepared with {tokenizer.name}. Remove the setting.")
    return tokenizer


def too_few_tokens(name: str, tokens: int) -> UserError:
    return UserError(
        f"The source {name} has only {tokens} tokens, too few to hold any out for validation. Give it more text."
    )


def beyond_vocabulary(folder: Path | str, token: int, vocab_size: int, needed: int) -> UserError:
    return UserError(
        f"{folder} holds token id {token}, outside the model's vocabulary of {vocab_size}. Set "
        f"model.vocab_size={needed + -needed % 128} or more, or prepare the data with the model's own tokenizer."
    )


def check_vocabulary(datasets: list[Dataset], vocab_size: int) -> None:
    """Megatron's own data does not say what ids it has. Of a large corpus, a sample is read."""
    for dataset in datasets:
        if dataset.manifest:
            ids, needed = (
                [shard.largest_id for shard in dataset.manifest.shards],
                dataset.manifest.request.tokenizer.vocab_size,
            )
        else:
            ids = [end for pair in dataset.pairs for end in pair.id_range(_TOKENS_CHECKED // len(dataset.pairs))]
            needed = max([vocab_size, *ids]) + 1
        if outside := [token for token in ids if not 0 <= token < vocab_size]:
            raise beyond_vocabulary(dataset.folder, max(outside), vocab_size, needed)
