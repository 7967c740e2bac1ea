"""Takes hold of a run's folder, and says how the run ended. It does not import torch."""

import shutil
from collections import deque
from contextlib import AbstractContextManager

from k3mega.base.errors import UserError
from k3mega.base.files import locked, write_atomically
from k3mega.checkpoint.progress import Progress
from k3mega.checkpoint.store import TOKENIZER
from k3mega.config.effects import experiment_differences
from k3mega.config.stored import CONFIG, is_run_folder, store_config, stored_config
from k3mega.data.datasets import Dataset, prepare_datasets
from k3mega.data.manifest import TOKENIZER_FOLDER
from k3mega.data.tokenizer import load_tokenizer
from k3mega.job.starting_point import starting_progress
from k3mega.job.training import Job
from k3mega.tracking.metrics_log import METRICS, read_metrics
from k3mega.tracking.mlflow_sync import abandon_stale_runs, charts_page, how_to_open


def hold_folder(job: Job) -> AbstractContextManager[None]:
    """Only one process of a job may call it."""
    has_such_files = (job.folder / CONFIG).exists() or (job.folder / METRICS).exists()
    if has_such_files and not is_run_folder(job.folder) and not job.store.paths():
        raise UserError(
            f"run.dir {job.folder} holds a {CONFIG} or {METRICS} that is not k3mega's. Choose another folder."
        )
    return locked(job.folder, "run.dir")


def _settings_changed(job: Job) -> bool:
    try:
        return bool(experiment_differences(stored_config(job.folder), job.config))
    except UserError:  # a new run, or a file that is about to be replaced anyway
        return True


def open_run(job: Job) -> tuple[list[Dataset], Progress]:
    """For the process that holds the folder."""
    datasets = [] if job.plugins.source else prepare_datasets(job.config.data, job.folder)
    progress = starting_progress(job, datasets)
    abandon_stale_runs(job.folder, progress.step, _settings_changed(job))
    store_config(job.folder, job.config)
    saved = (dataset.folder / TOKENIZER_FOLDER for dataset in datasets if dataset.manifest)
    tokenizer = next((path for path in saved if path.is_dir()), None)
    if tokenizer and not job.store.paths():
        shutil.copytree(tokenizer, job.folder / TOKENIZER, dirs_exist_ok=True)
    elif job.plugins.source and job.config.data.tokenizer and not job.store.paths():
        load_tokenizer(job.config.data.tokenizer).save(job.folder / TOKENIZER)
    return datasets, progress


def record_outcome(job: Job, progress: Progress, was_ended: bool) -> None:
    """For `slurm/pretrain.sh`, which requeues a run that has more to do."""
    write_atomically(
        job.folder / "outcome", "interrupted\n" if job.next_phase(progress) and not was_ended else "done\n"
    )


def summary(job: Job, progress: Progress, was_ended: bool) -> str:
    last = next(iter(deque((metrics for metrics, _ in read_metrics(job.folder)), maxlen=1)), {})
    lines = [f"Stopped after step {progress.step}. The same command, with no train.stop_after, carries on."]
    if was_ended:
        lines = [f"A callback stopped the run after step {progress.step}."]
    if progress.tokens >= job.phases[-1].end:
        lines = [f"Finished: {progress.step:,} steps, {progress.tokens:,} tokens."]
    if last.get("val_loss") is not None:
        lines.append(f"  Validation loss: {last['val_loss']:.4f} nats a token")
    if "max_expert_load_20" in last:
        lines.append(
            f"  Experts, last 20 steps: the busiest has {last['max_expert_load_20']:.2f} times the mean load, "
            f"and {last['dead_experts_20']} got no token"
        )
    lines.append(f"  Run folder: {job.folder.resolve()}")
    if job.config.logging.mlflow:
        lines.append(f"  MLflow: {how_to_open(job.sweep or job.folder)}")
        if page := charts_page(job.folder, job.sweep):
            lines.append(f"  Its charts are then at {page}")
    return "\n".join(lines)
