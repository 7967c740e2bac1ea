"""Turns input files into a prepared folder. An interrupted preparation carries on from its last whole shard."""

import itertools
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from k3mega.chat.layouts import has_a_layout
from k3mega.data.chats.files import SUFFIXES, is_whole
from k3mega.data.chats.rendering import Renderer, first_fields, holds_chats
from k3mega.data.index import open_pair
from k3mega.data.manifest import (
    MANIFEST,
    TOKENIZER_FOLDER,
    InputRecord,
    Manifest,
    Request,
    Tally,
    TokenizerRecord,
    read_manifest,
)
from k3mega.data.reading.inputs import InputFile
from k3mega.data.reading.options import Reading, ReadOptions
from k3mega.data.reading.records import BadRecordError, Record, parse, read_records
from k3mega.data.reading.survey import describe, read_otherwise_by_format_1, some_of, survey
from k3mega.data.reading.whole import WholeRecord, check_named_columns
from k3mega.data.shard_writer import ShardWriter, token_dtype
from k3mega.data.tokenize_pool import Origin, Task, available_cores, tokenise_all
from k3mega.data.tokenizer import Tokenizer
from k3mega.utils.console import progress_bar, say
from k3mega.utils.errors import UserError
from k3mega.utils.files import locked

SHARD_TOKENS = 1 << 30
_SHARD_DOCUMENTS = 1 << 21
_TASK_CHARS = 1 << 18
_FILES_NAMED = 10
_FILES_TRIED = 64
_RECORDS_TRIED = 64


def _flags(options: ReadOptions) -> dict[str, Any]:
    """Returns the options that are flags of `k3mega prepare`, and that a manifest records."""
    return {name: getattr(options, name) for name in ("field", "skip_bad", "split_text", "format", "encoding")}


def _dtype(request: Request) -> np.dtype:
    return token_dtype(request.tokenizer.vocab_size + (len(request.chat.gained) if request.chat else 0))


def describe_request(
    files: list[InputFile], tokenizer: Tokenizer, options: ReadOptions, renderer: Renderer | None = None
) -> Request:
    inputs = [InputRecord(path=file.location, size=file.size, modified_ns=file.modified_ns) for file in files]
    record = TokenizerRecord.model_validate(tokenizer, from_attributes=True)
    chat, columns = (renderer.record, dict(options.columns.named)) if renderer else (None, None)
    preferences = renderer.preferences if renderer else None
    return Request(
        tokenizer=record, inputs=inputs, chat=chat, columns=columns, preferences=preferences, **_flags(options)
    )


def how_rules_have_changed(files: list[InputFile], tokenizer: Tokenizer, options: ReadOptions) -> str | None:
    """Says why these files would now give other tokens than in format 1, or returns None if they would not."""
    try:
        readings = survey(files, options)
    except UserError as error:
        return f"k3mega now refuses one of the files: {error}".rstrip(".")
    if changed := read_otherwise_by_format_1(files, readings):
        reading = readings[files.index(changed[0])]
        now = f"read as {reading}" if reading.format else f"left out ({reading})"
        return f"k3mega now reads {some_of(changed)} otherwise: {changed[0].name} is {now}"
    if tokenizer.could_give_special_ids:
        return "text that spells one of the tokenizer's special tokens now stays text"
    return None


def prepare(
    files: list[InputFile],
    folder: Path,
    tokenizer: Tokenizer,
    options: ReadOptions,
    workers: int | None = None,
    overwrite: bool = False,
    renderer: Renderer | None = None,
) -> Manifest:
    """Tokenises files into `folder`, and returns its manifest. With a `renderer` the records are conversations."""
    with locked(folder, "--out"):
        manifest = _earlier_work(folder, files, tokenizer, options, overwrite, renderer)
        if manifest.complete:
            return manifest
        for line in describe(files, manifest.readings):
            say(line)
        check_named_columns(files, manifest.readings, options)
        manifest.save(folder)
        tokenizer.save(folder / TOKENIZER_FOLDER)

        def next_shard() -> ShardWriter:
            return ShardWriter(folder / f"shard_{len(manifest.shards):05d}", _dtype(manifest.request))

        writer = next_shard()
        tasks = _tasks(files, manifest.readings, options, *manifest.resume_at)
        with (
            advising(files, manifest.readings, options, renderer),
            progress_bar("Tokenising", sum(file.size for file in files)) as show,
        ):
            for result in tokenise_all(tasks, tokenizer, options, workers or available_cores(), renderer):
                writer.add(result.tokens, result.lengths, result.beside)
                for number, tally in result.tallies.items():
                    manifest.tallies.setdefault(number, Tally()).add(tally)
                    manifest.skipped += tally.skipped
                show(result.bytes_read, f"{manifest.tokens + writer.tokens:,} tokens")
                if writer.tokens >= SHARD_TOKENS or writer.documents >= _SHARD_DOCUMENTS:
                    manifest.shards.append(writer.finish())
                    manifest.resume_at = result.reaches
                    manifest.save(folder)
                    writer = next_shard()
        if writer.documents:
            manifest.shards.append(writer.finish())
        for line in _losses(files, manifest):
            say(line)
        if not manifest.shards and manifest.left_out:
            raise UserError(f"No {manifest.request.noun} is left: {' '.join(manifest.left_out)}")
        if not manifest.shards:
            what = str(files[0]) if len(files) == 1 else f"the {len(files)} files from {files[0]} on"
            skipped = f", after skipping {manifest.skipped} bad records" if manifest.skipped else ""
            fix = "Mend them" if manifest.skipped else "Give files that are not empty"
            raise UserError(f"There is no {'conversation' if renderer else 'text'} in {what}{skipped}. {fix}.")
        manifest.complete = True
        manifest.save(folder)
        return manifest


@contextmanager
def advising(
    files: list[InputFile], readings: list[Reading], options: ReadOptions, renderer: Renderer | None
) -> Iterator[None]:
    """Lets a bad record's error suggest `--skip-bad` only if some of the first records would be left."""

    def is_good(record: Record, file: InputFile, reading: Reading) -> bool:
        try:
            if renderer:
                renderer(WholeRecord.of(record, str(file), reading.encoding, options))
            else:
                parse(record, str(file), reading.encoding, options.field)
        except BadRecordError:
            return False
        return True

    try:
        yield
    except BadRecordError as error:
        if any(is_good(*each) for each in _first_records(files, readings, options)):
            raise
        raise UserError(f"{error.args[0]}, {error.cause}.") from None


def _losses(files: list[InputFile], manifest: Manifest) -> Iterator[str]:
    """Describes the skipped records of every file that lost most of itself, and of the worst few others."""

    def share(tally: Tally) -> float:
        return max(tally.skipped / tally.records, tally.skipped_chars / tally.chars)

    harmed = sorted((item for item in manifest.tallies.items() if item[1].skipped), key=lambda item: -share(item[1]))
    for place, (number, tally) in enumerate(harmed):
        counts = f"{tally.skipped:,} of {tally.records:,} records"
        if share(tally) > 0.5:
            yield f"Warning: Most of {files[number]} is skipped: {counts}. The first is at {tally.first_problem}."
        elif place < _FILES_NAMED:
            yield f"Skipping {counts} of {files[number]}. The first is at {tally.first_problem}."


def _can_be_opened(prefix: Path) -> bool:
    try:
        open_pair(prefix)
    except UserError:
        return False
    return True


def missing_shard(folder: Path, manifest: Manifest) -> str | None:
    """Says which of a manifest's shards is missing or cut short, if one is."""
    itemsize = _dtype(manifest.request).itemsize
    for shard in manifest.shards:
        tokens = folder / f"{shard.name}.bin"
        is_there = _can_be_opened(folder / shard.name)
        if manifest.request.chat:
            is_there &= is_whole(folder / shard.name, shard.tokens, shard.documents, bool(manifest.request.preferences))
        if not is_there or tokens.stat().st_size != shard.tokens * itemsize:
            return f"{shard.name} is missing or cut short"
    return None


def _earlier_work(
    folder: Path,
    files: list[InputFile],
    tokenizer: Tokenizer,
    options: ReadOptions,
    overwrite: bool,
    renderer: Renderer | None,
) -> Manifest:
    """Returns the manifest to continue from: the folder's own if the request is unchanged, or else a new one."""
    earlier = None if overwrite else read_manifest(folder)
    request = describe_request(files, tokenizer, options, renderer)
    version = request.version
    if not (folder / MANIFEST).is_file() and any(not path.name.startswith(".") for path in folder.iterdir()):
        raise UserError(f"--out {folder} already holds other files. Choose a new or empty folder.")
    if earlier and earlier.shards:
        change = _change(earlier.request, request) or missing_shard(folder, earlier)
        other_rules = None if change or earlier.format > 1 else how_rules_have_changed(files, tokenizer, options)
        if earlier.has_earlier_chats:
            change = change or "k3mega now reads conversations otherwise"
        if earlier.complete and not change:
            if other_rules:
                say(f"Warning: {folder} stays as it was prepared, but {other_rules}. --overwrite prepares it again.")
            return earlier
        if not (change := change or other_rules):
            readings = survey(files, options)
            if earlier.readings in ([], readings):
                return earlier.model_copy(update={"format": version, "readings": readings})
            change = "k3mega now reads its files otherwise"
        raise UserError(
            f"{folder} holds an earlier preparation, and {change}. Add --overwrite, or choose another --out."
        )
    # The manifest goes first, so that no crash can leave it naming shards that are gone.
    fresh = Manifest(format=version, request=request, readings=survey(files, options))
    fresh.save(folder)
    for path in [path for suffix in (".bin", ".idx", *SUFFIXES) for path in folder.glob(f"shard_*{suffix}")]:
        path.unlink()
    shutil.rmtree(folder / TOKENIZER_FOLDER, ignore_errors=True)
    return fresh


def _change(old: Request, new: Request) -> str | None:
    """Says how a request differs from the earlier one, or returns None if it does not."""
    if old.tokenizer.identity != new.tokenizer.identity:
        return f"its tokenizer was {old.tokenizer.name}"
    for before, after in itertools.zip_longest(old.inputs, new.inputs):
        if before != after:
            return f"the inputs have changed, first at {(after or before).path}"
    if old.chat != new.chat:
        return f"it was of conversations, with {old.chat.settings}" if old.chat else "it was of text"
    if old.preferences != new.preferences:
        return f"it was of {old.noun}s"
    if (old.columns or {}) != (new.columns or {}):
        return f"its --columns were {old.columns or 'not given'}"
    for option in _flags(ReadOptions()):
        if getattr(old, option) != getattr(new, option):
            return f"its --{option.replace('_', '-')} was {getattr(old, option)}"
    return None


def _tasks(
    files: list[InputFile], readings: list[Reading], options: ReadOptions, first_file: int, done: int
) -> Iterator[Task]:
    """Groups records into tasks for the workers, skipping the first `done` records of `first_file`."""
    records = []
    size = 0
    before = sum(file.size for file in files[:first_file])
    for index in range(first_file, len(files)):
        file, reading = files[index], readings[index]
        origin = Origin(index, str(file), reading.encoding)
        found = read_records(file, reading, options)
        skip = done if index == first_file else 0
        for count, (record, read) in itertools.islice(enumerate(found, 1), skip, None) if reading.format else ():
            records.append((origin, record))
            size += record.size
            if size >= _TASK_CHARS:
                yield Task(records, (index, count), before + read)
                records = []
                size = 0
        before += file.size
    yield Task(records, (len(files), 0), before)


def _first_records(
    files: list[InputFile], readings: list[Reading], options: ReadOptions
) -> Iterator[tuple[Record, InputFile, Reading]]:
    pairs = [pair for pair in zip(files, readings, strict=True) if pair[1].format]
    for file, reading in pairs[:: 1 + len(pairs) // _FILES_TRIED]:
        for record, _ in itertools.islice(read_records(file, reading, options), _RECORDS_TRIED):
            yield record, file, reading


def first_texts(files: list[InputFile], options: ReadOptions) -> Iterator[str]:
    """Yields a few documents from the start of files all over the corpus, to find mistakes before the whole is read."""
    with advising(files, readings := survey(files, options), options, None):
        for record, file, reading in _first_records(files, readings, options):
            yield parse(record, str(file), reading.encoding, options.field)


def _is_text(files: list[InputFile], options: ReadOptions) -> bool:
    try:
        list(first_texts(files, replace(options, chats=False)))
    except UserError:
        return False
    return True


def only_fit_for_chats(files: list[InputFile], options: ReadOptions) -> bool:
    """Whether the files are conversations and cannot be read as text.

    Among source code, a file of conversations is one more document.
    """
    return holds_chats(files, replace(options, chats=True), even_beside_text=False) and not _is_text(files, options)


def meant_as_chats(files: list[InputFile], options: ReadOptions) -> bool:
    """Whether a source of a fine-tuning run is conversations. Records that are not text either count as those."""
    fields = first_fields(files, options)
    if has_a_layout(fields) or options.columns.names & {name.lower() for name in fields}:
        return True
    return options.field not in fields and not _is_text(files, options)
