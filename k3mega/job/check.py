"""`train --check`: all that can be known of a run without ranks, and without writing. It does not import torch."""

import os
from itertools import islice

from k3mega.base.console import say
from k3mega.base.errors import UserError
from k3mega.data.datasets import LEAST_TOKENS, Dataset, beyond_vocabulary, too_few_tokens
from k3mega.data.locate import Unprepared, blaming, locate
from k3mega.data.places import check_places
from k3mega.data.prepare import first_texts
from k3mega.job.benchmarks import check_tasks
from k3mega.job.epochs import budget_as_before, count_budget, lasting
from k3mega.job.folder import check_folder
from k3mega.job.starting_point import announce_changes, checked_tokenizer, starting_progress
from k3mega.job.training import Job

_CHATS_TRIED = 1024


def _try_text(text: Unprepared, vocab_size: int) -> None:
    tokenizer, texts = text.tokenizer, list(first_texts(text.files, text.options))
    if not any(map(str.strip, texts)):
        raise UserError("There is no text at the start of its files. Give files that are not empty.")
    documents = [ids for ids in tokenizer.encode(texts) if len(ids)]
    if len(texts) == len(text.files) and (tokens := sum(len(ids) + 1 for ids in documents)) < LEAST_TOKENS:
        raise too_few_tokens(text.name, tokens)
    largest = max([tokenizer.end_of_document, *(int(max(ids)) for ids in documents)])
    if largest >= vocab_size:
        raise beyond_vocabulary(f"With the {tokenizer.name} tokenizer it", largest, vocab_size, tokenizer.vocab_size)


def _try_chats(text: Unprepared, vocab_size: int) -> None:
    assert text.renderer is not None
    found = islice(text.renderer.each_in(text.files, text.options), _CHATS_TRIED) if text.files else ()
    if (largest := max((int(x.ids.max()) for _, examples in found for x in examples), default=0)) >= vocab_size:
        raise beyond_vocabulary(
            f"With the {text.tokenizer.name} tokenizer it", largest, vocab_size, text.renderer.format.vocab_size
        )


def check_before_the_queue(job: Job) -> None:
    config = job.config
    check_folder(job)
    nearest = next(folder for folder in (job.folder.absolute(), *job.folder.absolute().parents) if folder.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise UserError(f"run.dir {job.folder} cannot be written. Choose another folder.")
    located = [] if job.plugins.source else locate(config.data, job.folder, job.kept(), chat=config.chat_in_use)
    datasets = [found for found in located if isinstance(found, Dataset)]
    unprepared = [found for found in located if isinstance(found, Unprepared)]
    if config.data.epochs and (budget := budget_as_before(job) or (not unprepared and count_budget(job, datasets))):
        job = lasting(job, budget)
    tokenizer = checked_tokenizer(job, datasets, tuple(text.name for text in unprepared))
    for text in unprepared:
        with blaming(config.data, text.name):
            (_try_chats if text.renderer else _try_text)(text, config.model.vocab_size)
    if unprepared:
        contents = {found.name: found.fingerprint if isinstance(found, Dataset) else None for found in located}
        check_places(config, contents, job.places())
        for name in sorted(job.places().keys() & {text.name for text in unprepared}):
            say(f"Warning: The source {name} must be prepared again, and the run will stop if its tokens have changed.")
        announce_changes(job)
    else:
        starting_progress(job, datasets)
    check_tasks(config.eval, tokenizer)
