"""Parses and tokenises on every core, in order, with a bounded amount in flight."""

import multiprocessing
import os
import signal
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from k3mega.chat.preferences import PreferenceRecord
from k3mega.data.chats.files import PREFERENCE, WEIGHT, facts_of
from k3mega.data.chats.rendering import RenderedRecord, Renderer
from k3mega.data.manifest import Tally
from k3mega.data.reading.options import ReadOptions
from k3mega.data.reading.records import BadRecordError, Record, parse
from k3mega.data.reading.whole import WholeRecord
from k3mega.data.shard_writer import token_dtype
from k3mega.data.tokenizer import Tokenizer
from k3mega.runtime.children import begin_as_a_child
from k3mega.utils.errors import UserError


class Origin(NamedTuple):
    """An input file."""

    number: int
    shown: str
    encoding: str | None


@dataclass(frozen=True)
class Task:
    """Records for one worker to tokenise."""

    records: list[tuple[Origin, Record]]
    reaches: tuple[int, int]
    """The input file, and the count of its records, that this task completes."""
    bytes_read: int


@dataclass(frozen=True)
class Tokenised:
    """The result of one `Task`: its documents' tokens end to end, and their lengths."""

    tokens: np.ndarray
    lengths: np.ndarray
    tallies: dict[int, Tally]
    reaches: tuple[int, int]
    bytes_read: int
    beside: tuple[np.ndarray, ...] = ()


_worker: tuple[Tokenizer, ReadOptions, Renderer | None]


def _start_worker(tokenizer: Tokenizer, options: ReadOptions, renderer: Renderer | None) -> None:
    global _worker
    begin_as_a_child()
    _worker = tokenizer, options, renderer
    signal.signal(signal.SIGINT, signal.SIG_IGN)


def _parsed[T](
    task: Task, read: Callable[[Record, str, str | None], T], options: ReadOptions, tallies: dict[int, Tally]
) -> Iterator[tuple[Origin, Record, T]]:
    for origin, record in task.records:
        tally = Tally(records=1, chars=record.size) if options.skip_bad else None
        try:
            yield origin, record, read(record, origin.shown, origin.encoding)
        except BadRecordError as error:
            if tally is None:
                raise
            tally.skipped = 1
            tally.skipped_chars = record.size
            tally.first_problem = error.cause
        if tally:
            tallies[origin.number].add(tally)


def _tally_of(rendered: RenderedRecord, number: int) -> Tally | None:
    """Returns what a file's tally must count of its record with that number, if anything."""
    read = rendered.read
    omission = rendered.omission
    has_inferred_prompt = isinstance(read, PreferenceRecord) and read.has_inferred_prompt
    if not (omission or read.unread or has_inferred_prompt):
        return None
    tally = Tally(unread=read.unread, marked_bad=int(read.is_marked_bad), inferred_prompts=int(has_inferred_prompt))
    if omission == "nothing to learn":
        tally.add(Tally(unlearnt=1, first_unlearnt=number))
    if omission == "identical replies":
        tally.add(Tally(identical=1, first_identical=number))
    return tally


def _render(task: Task, renderer: Renderer, options: ReadOptions) -> Tokenised:
    ids = []
    weights = []
    origins = []
    preferences = []
    tallies = defaultdict[int, Tally](Tally)

    def render(record: Record, file: str, encoding: str | None) -> RenderedRecord:
        return renderer(WholeRecord.of(record, file, encoding, options))

    for origin, record, rendered in _parsed(task, render, options, tallies):
        if tally := _tally_of(rendered, record.number):
            tallies[origin.number].add(tally)
        for tokens, own in rendered.documents():
            ids.append(tokens)
            weights.append(own)
            origins.append((origin.number, record.number))
            if isinstance(rendered.read, PreferenceRecord):
                preferences.append((len(rendered.examples[0].ids), rendered.read.label is not False))
    facts = facts_of(weights, origins)
    tokens = np.concatenate([[], *ids]).astype(token_dtype(renderer.format.vocab_size))
    beside: tuple[np.ndarray, ...] = np.concatenate([[], *weights]).astype(WEIGHT), facts
    if renderer.preferences:
        beside = (*beside, np.array(preferences, PREFERENCE))
    return Tokenised(tokens, facts["length"].copy(), dict(tallies), task.reaches, task.bytes_read, beside)


def _tokenise(task: Task) -> Tokenised:
    tokenizer, options, renderer = _worker
    if renderer:
        return _render(task, renderer, options)
    tallies = defaultdict[int, Tally](Tally)
    texts = [text for _, _, text in _parsed(task, partial(parse, field=options.field), options, tallies)]
    documents = tokenizer.encode([text for text in texts if text and not text.isspace()])
    lengths = np.array([len(ids) + 1 for ids in documents], dtype=np.int64)
    tokens = np.full(lengths.sum(), tokenizer.end_of_document, dtype=token_dtype(tokenizer.vocab_size))
    for ids, end in zip(documents, np.cumsum(lengths).tolist(), strict=True):
        tokens[end - 1 - len(ids) : end - 1] = ids
    return Tokenised(tokens, lengths, dict(tallies), task.reaches, task.bytes_read)


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def tokenise_all(
    tasks: Iterable[Task], tokenizer: Tokenizer, options: ReadOptions, workers: int, renderer: Renderer | None = None
) -> Iterator[Tokenised]:
    """Yields the result of each task, in order, from a pool of `workers` processes."""
    # Forked, so that a tokenizer with code of its own need not be pickled.
    pool = ProcessPoolExecutor(
        workers, multiprocessing.get_context("fork"), _start_worker, (tokenizer, options, renderer)
    )
    pending: deque[Future[Tokenised]] = deque()
    try:
        for task in tasks:
            pending.append(pool.submit(_tokenise, task))
            if len(pending) > 3 * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    except BrokenProcessPool:
        raise UserError(
            "A tokeniser's process was killed, most likely for lack of memory. The finished shards stay. Run the same "
            "command again, with more memory or with fewer processes (`k3mega prepare --workers`)."
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)
