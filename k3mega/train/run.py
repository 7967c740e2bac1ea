"""A whole run: one phase after another, each starting from the checkpoint that the last one left."""

import gc
from dataclasses import replace
from functools import partial

import torch

from k3mega.config.curriculum import Phase
from k3mega.config.errors import UserError
from k3mega.config.stages import describe_stages
from k3mega.data.sources import PreparedSource
from k3mega.model.kernel_check import check_kernels_before_training
from k3mega.runtime.backend import choose_backend
from k3mega.runtime.console import is_first_rank, say
from k3mega.runtime.launch import check_ranks, launch
from k3mega.runtime.process import has_gpu
from k3mega.train.callbacks.checkpoints import Checkpoints
from k3mega.train.callbacks.data_log import DataLog
from k3mega.train.callbacks.display import Display
from k3mega.train.callbacks.epochs import Epochs
from k3mega.train.callbacks.expert_load import ExpertLoad
from k3mega.train.callbacks.metrics_file import MetricsFile
from k3mega.train.callbacks.profiler import Profiler
from k3mega.train.callbacks.skip_streak import SkipStreak
from k3mega.train.callbacks.stop_signals import StopSignals
from k3mega.train.callbacks.tracking import Tracking
from k3mega.train.callbacks.validation import Validation
from k3mega.train.job import Job
from k3mega.train.progress import Progress
from k3mega.train.trainer import Callback, Trainer


def _callbacks(job: Job) -> list[type[Callback]]:
    """Metrics reach the disk before the checkpoint does, so that a crash leaves no gap in them."""
    reporting: list[type[Callback]] = [MetricsFile, DataLog, Display]
    if job.config.logging.mlflow:
        reporting.append(Tracking)
    return [
        Profiler,
        StopSignals,
        ExpertLoad,
        Epochs,
        Validation,
        *(reporting * is_first_rank()),
        SkipStreak,
        Checkpoints,
    ]


def train_phase(job: Job, sources: list[PreparedSource], phase: Phase, progress: Progress) -> tuple[Progress, bool]:
    """Runs on every rank. Returns the new progress, and whether a signal asked the run to stop."""
    # Under a launcher the previous phase ran in this process, and its model is full of reference cycles.
    gc.collect()
    torch.cuda.empty_cache()
    backend = choose_backend(job.config)
    if has_gpu() and job.config.kernels.check:
        check_kernels_before_training(job.config.model, phase, backend)
    trainer = Trainer(job, sources, phase, progress)
    if progress.step == 0:
        for name, stream in trainer.mixture.streams.items():
            say(f"Source {name}: {stream.split.describe()}.")
    layout = phase.layout
    say(
        f"Phase {phase.name}: {phase.stretches[-1].batch_tokens // phase.seq_len:,} sequences of {phase.seq_len:,} "
        f"tokens a step, {layout.micro_batch_size} at a time, on {layout}, {trainer.model.device.type}, {backend}."
    )
    for line in describe_stages(layout.stages, layout.pp) if layout.pp > 1 else []:
        say(f"  {line}")
    trainer.run(_callbacks(job))
    return trainer.progress, trainer.stop_requested


def check_machine(job: Job) -> None:
    """Refuses what cannot run here. GPUs are asked about FP8 only once their ranks start."""
    for phase in job.phases:
        check_ranks(phase.layout.ranks)
    if has_gpu():
        return
    choose_backend(job.config)
    if any(phase.layout.dispatcher == "deepep" for phase in job.phases):
        raise UserError("parallel.dispatcher=deepep needs GPUs, and there are none here. Use alltoall.")


def train(job: Job, sources: list[PreparedSource], progress: Progress) -> tuple[Progress, bool]:
    stopped = False
    while not stopped and (phase := job.next_phase(progress)):
        one_phase = partial(train_phase, job, sources, phase, replace(progress))
        progress, stopped = launch(one_phase, phase.layout.ranks, isolate=len(job.phases) > 1)
    return progress, stopped
