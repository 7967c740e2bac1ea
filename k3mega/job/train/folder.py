"""Checks and locks a run's folder, and readies it for the next step."""

import shutil
from contextlib import AbstractContextManager

from k3mega.checkpoint.adapter_base import find_base
from k3mega.checkpoint.progress import Progress
from k3mega.checkpoint.store import MANIFEST, TOKENIZER, open_checkpoint
from k3mega.checkpoint.untrained import find_untrained, keep_for_run
from k3mega.config.effects import experiment_differences
from k3mega.config.stored import CONFIG, is_run_folder, store_config, stored_config
from k3mega.data.datasets import Dataset, tokenizer_of
from k3mega.data.earlier_chats import refuse_misread_chats
from k3mega.data.locate import adopt, prepare_datasets
from k3mega.data.long_documents import long_documents
from k3mega.data.manifest import TOKENIZER_FOLDER
from k3mega.job.train.job import Job
from k3mega.job.train.starting_point import starting_progress
from k3mega.methods.adapters import with_its_base
from k3mega.methods.method import DataBudget
from k3mega.tracking.metrics_log import METRICS, last_line, rewind
from k3mega.tracking.mlflow_sync import abandon_stale_runs
from k3mega.utils.console import say
from k3mega.utils.errors import UserError
from k3mega.utils.files import locked


def check_folder(job: Job) -> None:
    """Refuses a folder that holds another program's files, or a checkpoint in the wrong place."""
    folder = job.folder
    has_such_files = (folder / CONFIG).exists() or (folder / METRICS).exists()
    if has_such_files and not is_run_folder(folder) and not job.store.paths():
        raise UserError(f"run.dir {folder} holds a {CONFIG} or {METRICS} that is not k3mega's. Choose another folder.")
    # A checkpoint that was put in the wrong place would be passed over, and the run would start from nothing.
    strays = [] if job.store.paths() else [*folder.glob(MANIFEST), *folder.glob(f"*/{MANIFEST}"), *job.store.strays()]
    if (newest := job.store.newest()) and newest.path != job.store.path(newest.state["step"]):
        strays = [newest.path / MANIFEST]
    for stray in strays[:1]:
        name = job.store.path(open_checkpoint(stray.parent).state["step"]).name
        raise UserError(
            f"{stray.parent} is a checkpoint. To resume from it, put it in a run.dir as checkpoints/{name}. "
            "To branch from it, give it as init.from=, with init.branch=true and another run.dir."
        )


def hold_folder(job: Job) -> AbstractContextManager[None]:
    """Checks the run's folder, and locks it against other jobs. Only one process of a job may call it."""
    check_folder(job)
    return locked(job.folder, "run.dir")


def _settings_changed(job: Job) -> bool:
    try:
        return bool(experiment_differences(stored_config(job.folder), job.config))
    except UserError:  # a new run, or a file that is about to be replaced anyway
        return True


def _datasets(job: Job) -> list[Dataset]:
    if job.plugins.source:
        return []
    data, kept = job.config.data, job.used_data()
    preferences = job.config.method_traits.reads_preferences
    datasets = prepare_datasets(
        data, job.folder, kept, chat=job.config.chat_in_use, preferences=preferences, sweep=job.sweep
    )
    for dataset in datasets:
        if dataset.fingerprint not in kept.fingerprints.values():
            refuse_misread_chats(dataset, job.folder, data.trust_remote_code)
    return datasets


def count_tokens(job: Job, budget: DataBudget) -> int:
    """Returns the run's length, preparing its data if need be. Only the process that holds the folder may call it."""
    return budget.recorded(job) or budget.count(job, _datasets(job))


def fetch_for_opening(job: Job) -> None:
    """Does the downloading and hashing that `open_run` needs, which may take far longer than the ranks would wait."""
    if checkpoint := job.latest_checkpoint():
        stored = with_its_base(job.config, checkpoint, is_own=not job.initial_weights)
        if stored.lora_qat.base:
            find_base(stored)
    elif job.initial_weights and not job.config.lora.rank:
        find_untrained(job.initial_weights)


def open_run(job: Job) -> tuple[list[Dataset], Progress]:
    """Prepares the data, rewinds the logs to the checkpoint, and stores the settings.

    Returns the datasets and the progress to start from. Only the process that holds the folder may call it.
    """
    datasets = _datasets(job)
    progress = starting_progress(job, datasets)
    if parent := job.parent_run:
        datasets = [adopt(dataset, job.folder, parent) for dataset in datasets]
    if not job.config.data.mock and any(phase.long_share for phase in job.phases):
        for dataset in datasets:
            long_documents(dataset, job.config.data.long_document_tokens)  # once, for all the ranks
    if (logged := last_line(job.folder).get("step", 0)) > progress.step:
        say(f"Steps {progress.step + 1} to {logged} were logged, but no checkpoint has them. They will be run again.")
    rewind(job.folder, progress.step)
    abandon_stale_runs(job.folder, progress.step, _settings_changed(job))
    store_config(job.folder, job.config)
    _keep_tokenizer(job, datasets)
    if not job.config.lora.rank:  # an adapter's base has them
        checkpoint = job.latest_checkpoint()
        keep_for_run(job.folder, checkpoint.path if checkpoint else None, job.initial_weights)
    return datasets, progress


def _keep_tokenizer(job: Job, datasets: list[Dataset]) -> None:
    """Copies the tokenizer into the run's folder, from which each new checkpoint takes it.

    This happens at every start, in case the copy has been damaged or deleted.
    """
    own = job.folder / TOKENIZER
    checkpoint = job.latest_checkpoint()
    places = [checkpoint.path / TOKENIZER] if checkpoint else []
    places += [dataset.folder / TOKENIZER_FOLDER for dataset in datasets if dataset.manifest]
    if found := next((place for place in places if place.is_dir()), None):
        shutil.copytree(found, own, dirs_exist_ok=True, copy_function=shutil.copyfile)
    elif job.plugins.source and job.config.data.tokenizer:
        tokenizer_of(job.config.data).save(own)
