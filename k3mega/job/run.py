"""A whole run: one phase after another, each starting from the checkpoint that the last one left."""

import gc
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import partial

import torch

from k3mega.base.console import is_first_rank, say
from k3mega.checkpoint.progress import Progress
from k3mega.checkpoint.verify import fall_back_to_whole, require_whole
from k3mega.config.counts import active_parameters, total_parameters
from k3mega.config.curriculum import Phase
from k3mega.config.layout import launched_ranks
from k3mega.config.stages import describe_stages
from k3mega.data.datasets import Dataset
from k3mega.job.folder import hold_folder, open_run, record_outcome, summary
from k3mega.job.training import Job
from k3mega.runtime.backend import choose_backend
from k3mega.runtime.blame import watched
from k3mega.runtime.deepep import check_deepep
from k3mega.runtime.gpus import refuse_hidden_gpus
from k3mega.runtime.launch import check_ranks, launch, on_first_rank
from k3mega.runtime.process import has_gpu
from k3mega.runtime.signals import STOP_SIGNALS, catch, stop_was_requested
from k3mega.runtime.timeouts import patience
from k3mega.tracking.memory import check_memory
from k3mega.train.callbacks.checkpoints import Checkpoints
from k3mega.train.callbacks.clock import Clock
from k3mega.train.callbacks.data_log import DataLog
from k3mega.train.callbacks.diagnostics import LayerValues, TimeAndMemory
from k3mega.train.callbacks.display import Display
from k3mega.train.callbacks.epochs import Epochs
from k3mega.train.callbacks.expert_load import ExpertLoad
from k3mega.train.callbacks.metrics_file import MetricsFile
from k3mega.train.callbacks.peak_memory import PeakMemory
from k3mega.train.callbacks.profiler import Profiler
from k3mega.train.callbacks.skip_streak import SkipStreak
from k3mega.train.callbacks.tracking import Tracking
from k3mega.train.callbacks.validation import Validation
from k3mega.train.loop import Callback, Trainer


def _callbacks(job: Job) -> list[type[Callback]]:
    """Metrics reach the disk before the checkpoint does, so that a crash leaves no gap in them."""
    reporting: list[type[Callback]] = [MetricsFile, DataLog, Display]
    if job.config.logging.mlflow:
        reporting.append(Tracking)
    measuring = [TimeAndMemory, LayerValues, Profiler, PeakMemory, ExpertLoad, Epochs, Validation, Clock]
    return [*measuring, *(reporting * is_first_rank()), SkipStreak, Checkpoints]


def _announce(trainer: Trainer) -> None:
    phase, layout, model = trainer.phase, trainer.phase.layout, trainer.model
    if trainer.progress.step == 0:
        for name, stream in trainer.mixture.streams.items():
            say(f"Source {name}: {stream.split.describe()}.")
    say(
        f"Phase {phase.name}: {phase.stretches[-1].batch_tokens // phase.seq_len:,} x {phase.seq_len:,} "
        f"tokens a step, in micro-batches of {layout.micro_batch_size}, on {layout}, "
        f"{model.device.type}, {model.backend}."
    )
    for line in describe_stages(layout.stages, layout.pp) if layout.pp > 1 else []:
        say(f"  {line}")


def train_phase(job: Job, datasets: list[Dataset], phase: Phase, progress: Progress) -> tuple[Progress, bool]:
    """Runs on every rank. Returns the new progress, and whether a signal or the deadline stopped the run."""
    catch(*STOP_SIGNALS)
    with watched(job.folder, job.config.train.hang_seconds) as watchdog:
        # Under a launcher the previous phase ran in this process, and its model is full of reference cycles.
        gc.collect()
        torch.cuda.empty_cache()
        check_memory(job.config, [later for later in job.phases if later.start >= phase.start])
        trainer = Trainer(job, datasets, phase, progress, made_progress=watchdog.feed)
        watchdog.feed()
        _announce(trainer)
        trainer.run(_callbacks(job), made_progress=watchdog.feed)
    return trainer.progress, trainer.stop_requested


def check_machine(job: Job) -> None:
    """Refuses what cannot run here. GPUs are asked about FP8 only once their ranks start."""
    refuse_hidden_gpus()
    for phase in job.phases:
        check_ranks(phase.layout.ranks)
        if phase.layout.dispatcher == "deepep":
            check_deepep(phase.layout.ep, job.config.model.moe.top_k)
    if not has_gpu():
        choose_backend(job.config)


def _train(job: Job, datasets: list[Dataset], progress: Progress, isolate: bool) -> tuple[Progress, bool]:
    catch(*STOP_SIGNALS)
    stopped = False
    while not stopped and (phase := job.next_phase(progress)):
        one_phase = partial(train_phase, job, datasets, phase, replace(progress))
        progress, stopped = launch(one_phase, phase.layout.ranks, isolate=isolate or len(job.phases) > 1)
        # Ranks that this process starts would not know of a signal that came between phases.
        stopped |= stop_was_requested() and launched_ranks() is None
    return progress, stopped


def carry_out(job: Job, more_will_follow: bool = False) -> bool:
    """Starts or resumes a run. Every process of the job calls it. Returns whether it was told to stop."""
    model = job.config.model
    say(f"Run {job.folder}: {total_parameters(model):,} parameters, {active_parameters(model):,} active.")
    for notice in job.notices:
        say(notice)
    with ExitStack() as stack:
        on_first_rank(lambda: stack.enter_context(hold_folder(job)))
        # A launcher's ranks already wait for each other here.
        with watched(job.folder, patience()) if (launched_ranks() or 1) > 1 else nullcontext():
            fall_back_to_whole(job.store)
            if job.config.init.branch and job.initial_weights:
                require_whole(job.initial_weights.folder)
            datasets, progress = on_first_rank(partial(open_run, job))
        if progress.step:
            say(f"Resuming from step {progress.step}.")
        progress, stopped = _train(job, datasets, progress, isolate=more_will_follow)
        if is_first_rank():
            record_outcome(job, progress)
            say(summary(job, progress))
    return stopped
