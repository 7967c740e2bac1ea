"""Turns input files into a prepared folder. An interrupted preparation carries on from its last whole shard."""

import itertools
import shutil
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

from k3mega.base.console import progress_bar
from k3mega.base.errors import UserError
from k3mega.base.files import locked
from k3mega.data.manifest import (
    TOKENIZER_FOLDER,
    InputRecord,
    Manifest,
    Request,
    TokenizerRecord,
    read_manifest,
)
from k3mega.data.readers import ReadOptions, read_records
from k3mega.data.shard_writer import ShardWriter, token_dtype
from k3mega.data.tokenize_pool import Task, available_cores, tokenise_all
from k3mega.data.tokenizer import Tokenizer

SHARD_TOKENS = 1 << 30
_SHARD_DOCUMENTS = 1 << 21
_TASK_CHARS = 1 << 18


def describe_request(files: list[Path], tokenizer: Tokenizer, options: ReadOptions) -> Request:
    inputs = [
        InputRecord(path=str(file.resolve()), size=file.stat().st_size, modified_ns=file.stat().st_mtime_ns)
        for file in files
    ]
    record = TokenizerRecord.model_validate(tokenizer, from_attributes=True)
    return Request(tokenizer=record, inputs=inputs, **asdict(options))


def prepare(
    files: list[Path],
    folder: Path,
    tokenizer: Tokenizer,
    options: ReadOptions,
    workers: int | None = None,
    overwrite: bool = False,
) -> Manifest:
    request = describe_request(files, tokenizer, options)
    with locked(folder, "--out"):
        manifest = _earlier_work(folder, request, overwrite)
        if manifest.complete:
            return manifest
        manifest.save(folder)
        tokenizer.save(folder / TOKENIZER_FOLDER)

        def next_shard() -> ShardWriter:
            return ShardWriter(folder / f"shard_{len(manifest.shards):05d}", token_dtype(tokenizer.vocab_size))

        writer = next_shard()
        tasks = _tasks(files, options, *manifest.resume_at)
        with progress_bar("Tokenising", sum(file.size for file in request.inputs)) as show:
            for result in tokenise_all(tasks, tokenizer, options, workers or available_cores()):
                writer.add(result.tokens, result.lengths)
                manifest.skipped += result.skipped
                show(result.bytes_read, f"{manifest.tokens + writer.tokens:,} tokens")
                if writer.tokens >= SHARD_TOKENS or writer.documents >= _SHARD_DOCUMENTS:
                    manifest.shards.append(writer.finish())
                    manifest.resume_at = result.reaches
                    manifest.save(folder)
                    writer = next_shard()
        if writer.documents:
            manifest.shards.append(writer.finish())
        if not manifest.shards:
            what = str(files[0]) if len(files) == 1 else f"the {len(files)} files from {files[0]} on"
            skipped = f", after skipping {manifest.skipped} bad records" if manifest.skipped else ""
            raise UserError(f"There is no text in {what}{skipped}. Give files that are not empty.")
        manifest.complete = True
        manifest.save(folder)
        return manifest


def _earlier_work(folder: Path, request: Request, overwrite: bool) -> Manifest:
    earlier = read_manifest(folder)
    if earlier is None:
        if any(not path.name.startswith(".") for path in folder.iterdir()):
            raise UserError(f"--out {folder} already holds other files. Choose a new or empty folder.")
        return Manifest(request=request)
    change = _change(earlier.request, request)
    itemsize = token_dtype(earlier.request.tokenizer.vocab_size).itemsize
    for shard in earlier.shards:
        tokens = folder / f"{shard.name}.bin"
        if not (
            tokens.with_suffix(".idx").exists() and tokens.exists() and tokens.stat().st_size == shard.tokens * itemsize
        ):
            change = change or f"{shard.name} is missing or cut short"
    if change is None and not overwrite:
        return earlier
    if earlier.shards and not overwrite:
        raise UserError(
            f"{folder} holds an earlier preparation, and {change}. Add --overwrite, or choose another --out."
        )
    # The manifest goes first, so that no crash can leave it naming shards that are gone.
    fresh = Manifest(request=request)
    fresh.save(folder)
    for path in (*folder.glob("shard_*.bin"), *folder.glob("shard_*.idx")):
        path.unlink()
    shutil.rmtree(folder / TOKENIZER_FOLDER, ignore_errors=True)
    return fresh


def _change(old: Request, new: Request) -> str | None:
    if old.tokenizer.identity != new.tokenizer.identity:
        return f"its tokenizer was {old.tokenizer.name}"
    for before, after in itertools.zip_longest(old.inputs, new.inputs):
        if before != after:
            return f"the inputs have changed, first at {(after or before).path}"
    for option in asdict(ReadOptions()):
        if getattr(old, option) != getattr(new, option):
            return f"its --{option.replace('_', '-')} was {getattr(old, option)}"
    return None


def _tasks(files: list[Path], options: ReadOptions, first_file: int, done: int) -> Iterator[Task]:
    records, size = [], 0
    before = sum(file.stat().st_size for file in files[:first_file])
    for index, file in enumerate(files[first_file:], first_file):
        skip = done if index == first_file else 0
        for count, (record, read) in itertools.islice(enumerate(read_records(file, options), 1), skip, None):
            records.append((file, record))
            size += len(record.content) + 1 if isinstance(record.content, str) else 1
            if size >= _TASK_CHARS:
                yield Task(records, (index, count), before + read)
                records, size = [], 0
        before += file.stat().st_size
    yield Task(records, (len(files), 0), before)
