"""A whole run: one phase after another, each starting from the checkpoint that the last one left."""

import gc
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import NamedTuple

import torch
import torch.distributed as dist

from k3mega.base.console import is_first_rank, say
from k3mega.checkpoint.progress import Progress
from k3mega.checkpoint.verify import fall_back_to_whole, require_whole
from k3mega.config.counts import active_parameters, total_parameters
from k3mega.config.curriculum import Phase
from k3mega.config.layout import launched_ranks
from k3mega.config.stages import describe_stages
from k3mega.data.datasets import Dataset
from k3mega.job.folder import hold_folder, open_run, record_outcome, summary
from k3mega.job.parts import build_trainer
from k3mega.job.training import Job
from k3mega.parallel.groups import process_groups
from k3mega.plan.fit import refuse_what_cannot_fit
from k3mega.runtime.backend import choose_backend
from k3mega.runtime.blame import watched
from k3mega.runtime.deepep import check_deepep
from k3mega.runtime.launch import check_ranks, launch, on_first_rank
from k3mega.runtime.process import has_gpu
from k3mega.runtime.signals import STOP_SIGNALS, catch, stop_was_requested
from k3mega.runtime.timeouts import patience
from k3mega.tracking.memory import as_it_runs
from k3mega.train.loop import Trainer


class Ending(NamedTuple):
    progress: Progress
    is_interrupted: bool = False
    """By a signal or the deadline."""
    was_ended: bool = False
    """By a callback."""


def _announce(trainer: Trainer) -> None:
    phase, layout, model = trainer.phase, trainer.phase.layout, trainer.model
    say(
        f"Phase {phase.name}: {phase.stretches[-1].batch_tokens // phase.seq_len:,} x {phase.seq_len:,} "
        f"tokens a step, in micro-batches of {layout.micro_batch_size}, on {layout}, "
        f"{model.device.type}, {model.backend}."
    )
    for line in describe_stages(layout.stages, layout.pp) if layout.pp > 1 else []:
        say(f"  {line}")


def train_phase(job: Job, datasets: list[Dataset], phase: Phase, progress: Progress) -> Ending:
    """Runs on every rank."""
    catch(*STOP_SIGNALS)
    with watched(job.folder, job.config.train.hang_seconds) as watchdog:
        # The previous phase may have run in this process, and its model is full of reference cycles.
        gc.collect()
        torch.cuda.empty_cache()
        if has_gpu() and job.config.train.check_memory:
            refuse_what_cannot_fit(
                as_it_runs(job.config), [later for later in job.phases if later.start >= phase.start]
            )
        with process_groups(phase.layout) as groups:
            trainer = build_trainer(job, datasets, phase, progress, groups, watchdog.feed)
            watchdog.feed()
            _announce(trainer)
            with trainer.saver:
                trainer.run(watchdog.feed)
    return Ending(trainer.progress, trainer.is_interrupted, trainer.stop_requested)


def check_machine(job: Job) -> None:
    """Refuses what cannot run here. GPUs are asked about FP8 only once their ranks start."""
    for phase in job.phases:
        check_ranks(phase.layout.ranks)
        if phase.layout.dispatcher == "deepep":
            check_deepep(phase.layout.ep, job.config.model.moe.top_k)
    if not has_gpu():
        choose_backend(job.config)


def _train(job: Job, datasets: list[Dataset], progress: Progress, isolate: bool) -> Ending:
    catch(*STOP_SIGNALS)
    ending = Ending(progress)
    while not (ending.is_interrupted or ending.was_ended) and (phase := job.next_phase(ending.progress)):
        ending = launch(partial(train_phase, job, datasets, phase, ending.progress), phase.layout.ranks, isolate)
        if stop_was_requested() and launched_ranks() is None:  # ranks that start now would not know of it
            ending = Ending(ending.progress, True, ending.was_ended)
    return ending


def carry_out(job: Job, isolate: bool) -> bool:
    """Starts or resumes a run. Every process of the job calls it. Returns whether it was interrupted.

    With `isolate`, even a lone rank gets a process of its own, which takes its memory with it when the phase ends.
    """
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
        ending = _train(job, datasets, progress, isolate)
        if is_first_rank():
            record_outcome(job, ending.progress, ending.was_ended)
            say(summary(job, ending.progress, ending.was_ended))
    return ending.is_interrupted


def carry_out_in_a_program(job: Job) -> None:
    """A lone rank runs in the caller's process, where its objects are, and leaves it fit to train again."""
    check_machine(job)
    was_a_rank = dist.is_initialized() or launched_ranks() is not None
    try:
        carry_out(job, isolate=False)
    finally:
        if dist.is_initialized() and not was_a_rank:
            dist.destroy_process_group()
