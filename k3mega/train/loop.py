"""The loop over one phase of the curriculum."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import asdict
from itertools import chain
from typing import Any

from k3mega.batch.loader import LoadedBatch, load_batches
from k3mega.checkpoint.progress import Progress
from k3mega.checkpoint.saver import Saver
from k3mega.checkpoint.store import Checkpoint, open_checkpoint
from k3mega.checkpoint.tensors import WEIGHTS, load_tensors
from k3mega.checkpoint.weights import load_weights
from k3mega.config.curriculum import Phase
from k3mega.config.flops import training_flops
from k3mega.data.datasets import Dataset
from k3mega.data.mixture import Mixture
from k3mega.job.kernel_checks.cases import Cases
from k3mega.job.kernel_checks.run import check_kernels_before_training
from k3mega.job.training import Job
from k3mega.job.warm_up import warm_up
from k3mega.model.init import initialise
from k3mega.model.rank_model import RankModel
from k3mega.optim.optimiser import Optimiser
from k3mega.optim.schedule import learning_rate
from k3mega.runtime.backend import choose_backend
from k3mega.runtime.ceilings import now, peak_flops
from k3mega.runtime.process import has_gpu
from k3mega.tracking.memory import MemoryGauge
from k3mega.train import spikes
from k3mega.train.step import train_step

Metrics = dict[str, Any]


class Callback:
    """Callbacks run in order after each step, on every rank unless they were only built on the first."""

    def __init__(self, trainer: "Trainer") -> None:
        self.trainer = trainer

    @property
    def state(self) -> dict[str, Any]:
        """Plain data that checkpoints save."""
        return self.trainer.progress.callbacks.setdefault(type(self).__name__, {})

    def before_step(self) -> None:
        """The step's clock has not started yet."""

    def before_update(self) -> None:
        """Backward has ended on the device, and the gradients are not clipped yet. A skipped step comes here too."""

    def after_step(self, metrics: Metrics) -> None:
        """May add to `metrics`, for the callbacks that follow."""

    def close(self) -> None:
        """Runs however the phase ends."""


class Trainer:
    def __init__(
        self,
        job: Job,
        datasets: list[Dataset],
        phase: Phase,
        progress: Progress,
        made_progress: Callable[[], None] = lambda: None,
    ) -> None:
        config = job.config
        self.job, self.config, self.phase, self.progress = job, config, phase, progress
        self.stop_requested = self.save_requested = self.step_is_diagnosed = False
        self.waited_for_data_s = 0.0
        self._callbacks: list[Callback] = []
        self.mixture = Mixture(config, datasets, progress.data)
        self.memory = MemoryGauge(config, phase)
        self.model = RankModel(config.model, phase.layout, choose_backend(config), phase.seq_len)

        checkpoint = job.checkpoint_of(progress)
        self.saver = Saver(
            job.store, config.checkpoint.keep, open_checkpoint(checkpoint).seconds if checkpoint else 0.0
        )
        if checkpoint:
            load_tensors(checkpoint, ((WEIGHTS, box) for box in self.model.boxes()))
            self.model.weights_were_loaded()
        else:
            initialise(self.model.tensors(), config.seed, config.model.init_std)
            if job.initial_weights:
                load_weights(self.model, job.initial_weights)
        if has_gpu():
            self._ready_the_kernels(made_progress)
        self.optimiser = Optimiser(config.optim, self.model)
        if checkpoint:
            load_tensors(checkpoint, self.optimiser.state_boxes())
            self.optimiser.set_updates_done(progress.updates)

    def _ready_the_kernels(self, made_progress: Callable[[], None]) -> None:
        """While the memory that the optimiser will take is still free."""
        model, layout = self.model, self.phase.layout
        made_progress()
        if self.config.kernels.check:
            tokens = layout.micro_batch_size * self.phase.seq_len // layout.cp
            cases = Cases(self.config.model, model.backend, tokens, layout.tp, model.groups.cp)
            check_kernels_before_training(cases, made_progress)
        warm_up(model, self.phase.seq_len, made_progress)
        self.memory.forget_peak()

    @property
    def phase_is_over(self) -> bool:
        return self.progress.tokens >= self.phase.end

    @property
    def is_last_step(self) -> bool:
        """Of this call to `run`."""
        return self.phase_is_over or self.stop_requested or self.progress.step == self.config.train.stop_after

    @property
    def checkpoint_is_due(self) -> bool:
        every = self.config.checkpoint.every
        return self.is_last_step or self.save_requested or bool(every and self.progress.step % every == 0)

    def run(self, kinds: list[type[Callback]], made_progress: Callable[[], None]) -> None:
        self._peak_flops = peak_flops()
        with ExitStack() as stack:
            for kind in kinds:
                self._callbacks.append(kind(self))
                stack.callback(self._callbacks[-1].close)
            batches = load_batches(self.mixture, self.phase, self.progress.tokens, self.model, self.config.data.loader)
            stack.enter_context(closing(batches))
            while self._run_step(batches, made_progress):
                pass

    def _run_step(self, batches: Iterator[LoadedBatch], made_progress: Callable[[], None]) -> bool:
        """Returns whether another is to follow."""
        every, step, tokens = self.config.logging.diagnostics_every, self.progress.step + 1, self.progress.tokens
        ends_phase = tokens + self.phase.batch_tokens(tokens) >= self.phase.end
        self.step_is_diagnosed = bool(every) and (step == 1 or step % every == 0 or ends_phase)
        for callback in self._callbacks:
            callback.before_step()
        started = time.perf_counter()
        batch = next(batches)
        self.waited_for_data_s = time.perf_counter() - started
        metrics = self.step(batch)
        seconds = now() - started
        metrics["tokens_per_s"] = batch.tokens / seconds
        flops = (
            training_flops(self.config.model, batch.tokens, batch.attended_pairs) / seconds / self.phase.layout.ranks
        )
        metrics |= {"tflops_per_rank": flops / 1e12, "mfu": flops / self._peak_flops}
        for callback in self._callbacks:
            made_progress()  # a step, an evaluation and a save may each take long
            callback.after_step(metrics)
        made_progress()
        return not self.is_last_step

    def _before_update(self) -> None:
        for callback in self._callbacks:
            callback.before_update()

    def step(self, batch: LoadedBatch) -> Metrics:
        progress = self.progress
        lr = learning_rate(self.config.optim, progress.tokens + batch.tokens, self.job.phases[-1].end)
        limits = spikes.limits(self.config, progress, self.phase.name)
        result = train_step(self.model, self.optimiser, batch, lr, limits, self._before_update)
        if not result.skipped:
            spikes.remember(progress, self.phase.name, result.loss, result.grad_norm)
        progress.step += 1
        progress.updates += not result.skipped
        progress.tokens += batch.tokens
        progress.data = batch.data_state
        metrics = {"step": progress.step, "tokens": progress.tokens, "phase": self.phase.name}
        metrics |= {"seq_len": self.phase.seq_len, "lr": lr} | asdict(result)
        if not self.config.model.mtp.enabled:
            del metrics["mtp_loss"]
        return metrics

    def start_save(self) -> None:
        biases = ((WEIGHTS, box) for box in self.model.boxes(tensors=self.model.router_biases()))
        step = self.progress.step
        checkpoint = Checkpoint(
            self.job.store.path(step), self.config.model, asdict(self.progress), {}, self.phase_is_over
        )
        self.saver.start(step, chain(self.optimiser.state_boxes(), biases), checkpoint)
