"""`k3mega train -m`: expands a sweep into jobs, checks them, and trains one after another.

Torch is loaded only once they have all been checked.
"""

import hashlib
import json
import re
import shlex
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from k3mega.config.compose import SEARCH_PATH, compose, expand_sweep, key_of, quoted
from k3mega.config.earlier_sizes import EARLIER_SIZES, may_use_a_resized_model, resized_settings
from k3mega.config.effects import experiment_differences, settings_in_use
from k3mega.config.layout import launched_ranks
from k3mega.config.scale import SCALE
from k3mega.config.schema import Config
from k3mega.config.stored import is_run_folder, stored_config
from k3mega.config.tree import as_tree, describe_changes, differences, flatten
from k3mega.job.settings import began_with_earlier_sizes, load_config
from k3mega.job.train.job import Job
from k3mega.runtime.signals import stop_was_requested
from k3mega.tracking.mlflow_sync import MlflowSync, how_to_open
from k3mega.utils.console import is_first_rank, say
from k3mega.utils.errors import DivergedError, UserError, first_line
from k3mega.utils.files import locked

_LONGEST_NAME = 120


def _folder_name(overrides: list[str]) -> str:
    """Returns a short and safe folder name for a job with these overrides."""
    pieces = (
        re.sub(r"[][']", "", text).replace(",", "+")
        for text in sorted(overrides)
        if key_of(text) not in ("run.dir", "train.deadline", SEARCH_PATH)
    )
    name = ",".join(re.sub(r"[^\w=.+-]", "_", piece, flags=re.ASCII) for piece in pieces)
    if len(name) <= _LONGEST_NAME:
        return name or "baseline"
    return f"{name[:_LONGEST_NAME]}-{hashlib.sha256(name.encode()).hexdigest()[:8]}"


class _EarlierRun(NamedTuple):
    config: Config
    settings: dict[str, Any]
    """The values in `config`, by their dotted names. Each new job is compared with every earlier run."""


def _runs_in(parent: Path) -> dict[Path, _EarlierRun]:
    configs = {folder: stored_config(folder) for folder in sorted(parent.glob("*")) if is_run_folder(folder)}
    return {folder: _EarlierRun(config, flatten(as_tree(config))) for folder, config in configs.items()}


def _folder(own: Path, earlier: dict[Path, _EarlierRun], config: Config, swept: list[str]) -> Path:
    """Returns a job's folder: `own`, or that of an earlier run of the same experiment.

    A sweep that has grown thus finds its earlier runs, although more settings now go into each name.
    """
    if own in earlier:
        return own
    swept_keys = tuple(map(key_of, swept))
    values = {key: value for key, value in flatten(as_tree(config)).items() if key.startswith(swept_keys)}
    for folder, (stored, settings) in earlier.items():
        if any(settings.get(key) != value for key, value in values.items()):
            continue  # rules out most runs quickly
        differs_in_a_swept = any(key.startswith(swept_keys) for key in differences(stored, config))
        if not differs_in_a_swept and not experiment_differences(stored, config):
            return folder
    return own


def _in_folder(job: list[str], folder: Path | None) -> list[str]:
    return [*job, quoted("run.dir", str(folder))] if folder else job


def _own_folder(config: Config, job: list[str], swept: list[str]) -> Path | None:
    """Returns the folder that a new job gets inside the sweep's run.dir, if all jobs share one."""
    if config.run.dir and "run.dir" not in map(key_of, swept):
        return Path(config.run.dir).expanduser() / _folder_name(swept or job)
    return None


def _has_earlier_sizes(job: list[str], swept: list[str], runs_in: Callable[[Path], dict[Path, _EarlierRun]]) -> bool:
    """Returns whether a job has a run whose model has sizes that its overrides no longer give."""
    if not may_use_a_resized_model(job):
        return False
    try:
        config = compose([*job, EARLIER_SIZES])
    except UserError:  # so it began no run
        return False
    own = _own_folder(config, job, swept)
    if not began_with_earlier_sizes(_in_folder(job, own and _folder(own, runs_in(own.parent), config, swept))):
        return False
    try:
        return resized_settings(compose(job).model) != resized_settings(config.model)
    except UserError:  # as when it names a layer that the model no longer has
        return True


def members(overrides: Sequence[str]) -> Iterator[tuple[list[str], Path | None]]:
    """Yields each job's overrides, and the sweep's folder. With a run.dir, each job gets a folder inside it."""
    if not (jobs := expand_sweep(overrides)):
        raise UserError("The sweep has no jobs, since one of its lists of values is empty.")
    runs_in = cache(_runs_in)
    first_with: dict[str, list[str]] = {}
    listed = [([text for text, _ in marked], [text for text, varies in marked if varies]) for marked in jobs]
    # A sweep compares its runs, so those that have yet to begin get the same sizes as those that have.
    if any(_has_earlier_sizes(job, swept, runs_in) for job, swept in listed):
        listed = [([*job, EARLIER_SIZES], swept) for job, swept in listed]
    for job, swept in listed:
        config = compose(job)
        own = _own_folder(config, job, swept)
        if config.init.source:  # the architecture is then the source's
            config = load_config(_in_folder(job, own))[0]
        settings = settings_in_use(config, without=(SCALE, "run.dir") if own else (SCALE,))
        # Without AttnRes every block size is the same run, and two close scales can give the same sizes.
        if (first := first_with.setdefault(json.dumps(settings, sort_keys=True), swept)) != swept:
            if is_first_rank():
                print(f"{' '.join(swept)} is left out: it is the same run as {' '.join(first)}.", file=sys.stderr)
        elif own:
            yield _in_folder(job, _folder(own, runs_in(own.parent), config, swept)), own.parent
        else:
            yield job, None


def one_member(overrides: Sequence[str], number: int) -> list[str]:
    """Returns the overrides of a sweep's job, counted from 1, to train it by itself while others train elsewhere.

    It gets the folder that it would have in the whole sweep, but neither the sweep's lock nor its MLflow database.
    """
    jobs = [job for job, _ in members(overrides)]
    if number > len(jobs):
        raise UserError(f"The sweep has only {len(jobs)} jobs, so there is no job {number}. Use 1 to {len(jobs)}.")
    if is_first_rank():
        print(f"Job {number} of {len(jobs)}.", file=sys.stderr)  # scripts read the output of --check
    return jobs[number - 1]


def is_finished(job: Job) -> bool:
    checkpoint = job.store.newest()
    budget = job.method.data_budget()
    end = (budget.recorded(job) if budget else None) or job.phases[-1].end
    return checkpoint is not None and checkpoint.state["tokens"] >= end


def check_sweep(jobs: list[Job]) -> None:
    """Refuses jobs that share a folder, or whose settings have changed since they were trained.

    A single run may change its learning rate or budget on a resume, but in a sweep that would spoil the comparison.
    """
    for folder, count in Counter(job.folder for job in jobs).items():
        if count > 1:
            raise UserError(
                f"{count} jobs of the sweep would share {folder}. Add run.dir=DIR, and give each value only once."
            )
    for job in jobs:
        if job.store.paths() and (changes := experiment_differences(stored_config(job.folder), job.config)):
            fix = "Change them back, or give this sweep another run.dir."
            raise UserError(f"{job.folder} was trained with other settings:\n{describe_changes(changes)}\n{fix}")


def _update_mlflow(finished: list[Job]) -> None:
    """Sends MLflow what it lacks of runs that finished outside the sweep, or while it was down."""
    try:
        for job in finished:
            MlflowSync(job.folder, job.config, job.sweep).finish_if_behind()
    except Exception as error:  # MLflow raises its own errors, SQLAlchemy's and those of each HTTP library
        say(f"Warning: MLflow is not taking metrics ({first_line(error)}). Run the sweep again to send them.")


def run_sweep(jobs: list[Job]) -> None:
    """Trains the jobs that have not finished. One that diverges is a result too, so the others still run."""
    from k3mega.job.train.run import run_training
    from k3mega.runtime.launch import on_first_rank

    folder = jobs[0].sweep
    diverged = []
    with ExitStack() as stack:
        if folder:
            on_first_rank(lambda: stack.enter_context(locked(folder, "run.dir")))
        for number, job in enumerate(jobs, 1):
            if on_first_rank(partial(is_finished, job)):
                say(f"Job {number} of {len(jobs)}: {job.folder} has finished, and is skipped.")
                continue
            if stop_was_requested() and launched_ranks() is None:  # ranks that start now would not know
                return
            say(f"Job {number} of {len(jobs)}.")
            try:
                if run_training(job, isolate=True):
                    return
            except DivergedError as error:
                say(str(error))
                diverged.append(str(job.folder))
        if is_first_rank():
            _update_mlflow([job for job in jobs if job.config.logging.mlflow and is_finished(job)])
    folders = [folder] if folder else [job.folder for job in jobs]
    # Counting the FLOPs of a user's mixer runs its code, which this sweep has already run.
    flags = ["--trust-remote-code"] if any(job.config.model.mixer for job in jobs) else []
    command = shlex.join(["k3mega", "compare", *map(str, folders), *flags])
    say(f"To compare the runs: {command}")
    if len({job.config.model.scale for job in jobs}) > 1:
        say(f"To fit them against compute: {command} --scaling")
    if folder and jobs[0].config.logging.mlflow:
        say(f"MLflow has them all: {how_to_open(folder)}")
    if diverged:
        raise DivergedError(f"{len(diverged)} of {len(jobs)} runs diverged: {', '.join(diverged)}")
