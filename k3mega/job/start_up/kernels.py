"""Prepares a phase's kernels on a GPU: compiles, autotunes and checks them, and warms up. See docs/start-up.md."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from threading import Lock

import torch.distributed as dist

from k3mega.config.layout import Layout
from k3mega.config.model import ModelConfig
from k3mega.config.schema import KernelsConfig
from k3mega.job.kernel_checks.cases import Cases
from k3mega.job.kernel_checks.passed import PassedCheck
from k3mega.job.kernel_checks.run import check_kernels_or_stop
from k3mega.job.start_up.warm_up import warm_up
from k3mega.model.rank_model import RankModel
from k3mega.runtime.autotuning import forget_choices, is_autotuning, set_autotuning
from k3mega.runtime.kernel_cache import cache
from k3mega.runtime.kernel_sharing import load_kernels, save_kernels, share_kernels, smallest
from k3mega.utils.console import duration, say

# Only fla's kernels are autotuned. On an H100, KDA's took 3.9 ms for 25 million values, and 5.3 ms to launch.
# At a million values they should wait for the host even if they are ten times slower than their best.
_LEAST_VALUES_TO_TUNE = 2**20
_SECONDS_BETWEEN_LINES = 10.0


def tunes(settings: KernelsConfig, model: ModelConfig, layout: Layout, tokens: int) -> bool:
    """Whether to autotune the kernels for micro-batches of so many tokens. By default, only if speed can matter."""
    if settings.tune is not None:
        return settings.tune
    return tokens * model.kda.heads * model.kda.head_dim // (layout.cp * layout.tp) >= _LEAST_VALUES_TO_TUNE


@contextmanager
def keeping_kernels(run_dir: Path, with_autotuning: bool) -> Iterator[None]:
    """Runs a phase with the kernels of the run's earlier starts, and stores any that it adds. Every rank enters it."""
    load_kernels(run_dir)
    before = is_autotuning()
    set_autotuning(with_autotuning)
    try:
        yield
    finally:
        set_autotuning(before)
    save_kernels(run_dir)


class _Progress:
    """Counts the kernels that this rank compiles, and says so every few seconds, in lines that suit a log too."""

    def __init__(self) -> None:
        self.compiled = 0
        self._started = self._shown = time.monotonic()
        self._lock = Lock()

    def elapsed(self) -> str:
        return duration(time.monotonic() - self._started)

    def count(self, kernel: str) -> None:
        with self._lock:
            self.compiled += 1
            if time.monotonic() - self._shown >= _SECONDS_BETWEEN_LINES:
                self._shown = time.monotonic()
                say(f"  {self.elapsed()}  Kernels compiled: {self.compiled}. The latest is {kernel}.")


def _compile_on_the_first_ranks(cases: Cases, cp_group: dist.ProcessGroup, made_progress: Callable[[], None]) -> None:
    """Launches each case on the first context-parallel group, which KDA needs whole, and shares what that made."""
    say("Preparing the kernels once for all ranks.")
    # All ranks meet after each case, so that those that wait see progress too. A zero says that there is more to come.
    if 0 in dist.get_process_group_ranks(cp_group):
        for case in cases:
            case.run_fast()
            smallest(0)
            made_progress()
    while smallest(1) == 0:
        made_progress()
    share_kernels()
    forget_choices()  # the group's ranks each timed their own, and must all train with the one that is stored


def _check_unless_passed(cases: Cases, made_progress: Callable[[], None], of_decoding: bool = False) -> None:
    """Checks the kernels, unless a record says that they have passed on this GPU."""
    record = PassedCheck(cases, of_decoding)
    # KDA's cases have collectives, so a context-parallel group skips the check only as a whole.
    if smallest(record.holds(), cases.cp_group) if cases.cp_group else record.holds():
        say(f"{'The decoding' if of_decoding else 'These'} kernels have already passed their check on this GPU.")
        return
    record.forget()
    check_kernels_or_stop(cases.decoding() if of_decoding else cases, made_progress)
    record.remember()


def check_decoding_kernels(model: RankModel, settings: KernelsConfig, made_progress: Callable[[], None]) -> None:
    """Checks the kernels that only decoding runs, if some of them are experimental."""
    if settings.check and model.backend.experimental and model.backend.gpu_kernels:
        cases = Cases(model.architecture, model.backend, tokens=0, tp=model.layout.tp, lora_qat=model.lora_qat)
        _check_unless_passed(cases, made_progress, of_decoding=True)


def prepare_kernels(
    model: RankModel, seq_len: int, check: bool, run_dir: Path, made_progress: Callable[[], None]
) -> None:
    """Compiles, checks and warms up the kernels of a phase.

    Every rank calls it inside `keeping_kernels`, once the weights are loaded and before `prepare_gradients`.
    """
    layout = model.layout
    cp_group = model.groups.cp
    progress = _Progress()
    sequences = layout.micro_batch_size
    tokens = sequences * seq_len // layout.cp
    # Each use gets cases of its own, so that the check draws the same random inputs on every rank.
    shapes = tokens, layout.tp, cp_group, model.lora_qat, sequences, model.shares_prefixes
    cases = partial(Cases, model.architecture, model.backend, *shapes)
    made_progress()
    if not is_autotuning():
        say("The kernels are not tuned, which suits small micro-batches. kernels.tune=true tunes them.")
    before = cache.on_compiled
    cache.on_compiled = progress.count
    try:
        if layout.ranks > 1:
            _compile_on_the_first_ranks(cases(), cp_group, made_progress)
        if check:
            _check_unless_passed(cases(), made_progress)
        warm_up(model, seq_len, made_progress)
    finally:
        cache.on_compiled = before
    save_kernels(run_dir)  # now, in case the run crashes
    say(f"The kernels are ready after {progress.elapsed()}. This start compiled {progress.compiled}.")
