"""Traces one rank: its warm-up, a first step, an evaluation, and a step that is counted."""

import gc
import traceback
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist
from fla.ops.kda.chunk import ChunkKDAFunction
from torch import Tensor

from k3mega.config.errors import first_line
from k3mega.config.flops import KDA_PASSES
from k3mega.data.loader import LoadedBatch
from k3mega.diagnose.trace import te_kernels, values
from k3mega.diagnose.trace.launches import Launches
from k3mega.diagnose.trace.record import RankTrace, Task
from k3mega.diagnose.trace.recorder import META, Recorder
from k3mega.diagnose.trial_build import pretend_rank
from k3mega.model.micro_batch import MicroBatch
from k3mega.model.rank_model import RankModel
from k3mega.model.saved import recompute
from k3mega.model.warm_up import run_each_kind, warm_up
from k3mega.optim.optimiser import Optimiser
from k3mega.parallel.packing import Packing
from k3mega.plan.setup import Setup
from k3mega.train.step import train_step
from k3mega_kernels.routing import fused as routing
from k3mega_kernels.routing.reference import Routes

_GROUPS = {"tp": "tp", "cp": "cp", "ep": "ep", "tp_ep": "ep", "pp": "pp", "embd": "pp", "dp_cp": "dp", "expt_dp": "dp"}
# Median lengths of the random documents that the warm-up must have foreseen, as shares of the longest.
_MEDIANS = (1, 0.1, 0.003)

Step = Callable[[int], Counter[str]]


def expert_counts(setup: Setup, tokens: int, experts: int) -> Tensor:
    """Every rank's tokens favour the first rank's experts, by `cluster.expert_imbalance`."""
    own, rows = setup.local_experts, tokens * setup.model.moe.top_k
    busiest = min(round(rows / setup.layout.ep * setup.imbalance), rows, tokens * own)
    shares = [(busiest, own), (rows - busiest, experts - own)]
    return torch.from_numpy(
        np.concatenate([np.diff(np.linspace(0, total, n + 1).round()) for total, n in shares])
    ).long()


def random_lengths(rng: np.random.Generator, setup: Setup, median: float) -> np.ndarray:
    """Of the documents of one micro-batch."""
    lengths = rng.lognormal(np.log(median), 1.2, int(2 * setup.row / median) + 8).astype(int).clip(1, setup.document)
    ends = np.union1d(lengths.cumsum(), np.arange(0, setup.row + 1, setup.seq_len))
    return np.diff(ends[ends <= setup.row])


def _batch(model: RankModel, setup: Setup, micro_batches: int) -> LoadedBatch:
    """As in the plan, each document is as long as it may be."""
    sequences, ends = setup.layout.micro_batch_size, [*range(0, setup.seq_len, setup.document), setup.seq_len]
    ids = torch.empty(micro_batches, 3, setup.tokens, dtype=torch.int64, device=META)
    packings = [Packing(np.tile(np.diff(ends), sequences), sequences, model.groups.cp, META) for _ in ids]
    return LoadedBatch(0, (1, 1), list(map(MicroBatch, *ids.unbind(1), packings)), 0, {})


def _count_what_has_no_product(recorder: Recorder, stack: ExitStack) -> None:
    """KDA's kernels count by the model's formula."""
    forward, backward = ChunkKDAFunction.forward, ChunkKDAFunction.backward
    recorder.is_repeating = recompute.is_replaying

    def kda_forward(ctx: Any, q: Tensor, *args: Any) -> Any:
        recorder.counts["flops"] += (flops := 2 * KDA_PASSES * q.numel() * q.shape[-1])
        recorder.counts["recomputed_flops"] += flops * recompute.is_replaying()
        return forward(ctx, q, *args)

    def kda_backward(ctx: Any, d_out: Tensor, *args: Any) -> Any:
        recorder.counts["flops"] += 4 * KDA_PASSES * d_out.numel() * d_out.shape[-1]
        return backward(ctx, d_out, *args)

    stack.enter_context(mock.patch.multiple(ChunkKDAFunction, forward=kda_forward, backward=kda_backward))
    stack.enter_context(mock.patch.object(te_kernels, "recorder", recorder))


def _supply_routes(setup: Setup, stack: ExitStack) -> None:
    choose = routing.choose

    def choose_and_count(logits: Tensor, *args: Any) -> Routes:
        routes = choose(logits, *args)
        with torch._C._DisableTorchDispatch():
            values.know(routes.counts, expert_counts(setup, *logits.shape))
        return routes

    stack.enter_context(mock.patch.object(routing, "choose", choose_and_count))


class _Enough(Exception):
    """Ends a step that has shown all that it can."""


def _one_period(recorder: Recorder, model: RankModel, step: Step, first: int, period: int) -> Counter[str]:
    """Runs a step as far as it takes to count `period` micro-batches, from the `first` on."""
    marks: list[Counter[str]] = []

    def mark(*_: Any) -> None:
        marks.append(recorder.counts.copy())
        if len(marks) > first + period:
            raise _Enough

    model.stages[0].register_forward_pre_hook(mark)
    with suppress(_Enough):
        step(first + 2 * period)
    return marks[-1] - marks[first]


def _warm_and_probe(recorder: Recorder, launches: Launches, model: RankModel, setup: Setup) -> None:
    warm_up(model, setup.seq_len)
    launches.is_warm = True
    rng = np.random.default_rng(model.groups.dp.rank())  # ranks that share documents draw the same
    with recorder.watching_the_host():
        run_each_kind(model, [random_lengths(rng, setup, max(2, share * setup.document)) for share in _MEDIANS])


def _run(recorder: Recorder, launches: Launches, task: Task) -> None:
    trace, setup, layout = recorder.trace, task.setup, task.setup.layout
    model = RankModel(setup.model, layout, task.backend, setup.seq_len)
    groups = ((getattr(model.groups, name), kind) for name, kind in _GROUPS.items())
    recorder.group_names = {group.group_name: kind for group, kind in groups if group}
    recorder.tensor_ranks = dist.get_process_group_ranks(model.groups.tp)
    if task.is_thorough:
        with recorder.noting(trace.other_collectives):
            _warm_and_probe(recorder, launches, model, setup)
        trace.warm_up_bytes = recorder.memory.peak
    optimiser = Optimiser(setup.optim, model)
    recorder.memory.peak = 0

    def step(micro_batches: int) -> Counter[str]:
        recorder.counts.clear()
        with recorder.watching_the_host():
            train_step(model, optimiser, _batch(model, setup, micro_batches), lr=1e-4)
        return recorder.counts.copy()

    period = layout.pp if layout.vpp > 1 else 1
    with recorder.noting(trace.collectives):
        counts = step(period)
    # The micro-batch from which this rank's schedule repeats.
    first = 2 * period if layout.vpp > 1 else max(1, layout.pp - 1 - model.groups.pp.rank())
    if task.is_counted and period < setup.micro_batches <= first + period:
        counts = step(setup.micro_batches)
    if task.is_thorough:
        with recorder.noting(trace.other_collectives):
            model.predict(_batch(model, setup, period).micro_batches, lambda prediction: None)
        model.weights_were_loaded()  # an evaluation leaves smaller FP8 copies of the weights than a step makes
    if task.is_counted and setup.micro_batches > first + period:
        others = setup.micro_batches // period - 1
        counts.update({name: others * n for name, n in _one_period(recorder, model, step, first, period).items()})
    if task.is_counted:
        trace.counts, trace.peak_bytes = counts, recorder.memory.peak


def trace_rank(task: Task) -> RankTrace:
    recorder = Recorder(RankTrace(task.rank), partial(expert_counts, task.setup))
    gc.disable()  # what only a cycle holds counts as held, as it may be in training
    with ExitStack() as stack:
        stack.enter_context(pretend_rank(task.rank, task.setup.layout.ranks))
        _count_what_has_no_product(recorder, stack)
        _supply_routes(task.setup, stack)
        launches = stack.enter_context(Launches(recorder, task.compiles))
        try:
            with recorder:
                _run(recorder, launches, task)
        except Exception as error:  # whatever stops the rank here would stop it on a GPU
            calls = traceback.extract_tb(error.__traceback__)
            ours = [call for call in calls if "k3mega" in call.filename and "diagnose/trace" not in call.filename]
            lines = ", ".join(f"{Path(call.filename).name}:{call.lineno}" for call in [*ours[-1:], calls[-1]])
            recorder.fault(f"{type(error).__name__}: {first_line(error)} ({lines})")
            recorder.trace.has_stopped = True
    return recorder.trace
