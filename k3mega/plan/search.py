"""Ranks the layouts of one phase on a given number of GPUs."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from operator import attrgetter, itemgetter
from typing import get_args

from k3mega.config.curriculum import Phase, check_layout
from k3mega.config.errors import UserError
from k3mega.config.layout import BatchShape, Layout, divisors, is_valid
from k3mega.config.schema import Config, RankSettings, Recompute
from k3mega.plan.buffers import rank_buffers
from k3mega.plan.estimate import Estimate
from k3mega.plan.memory import GIB, least_memory, rank_memory
from k3mega.plan.setup import Setup, set_up
from k3mega.plan.timing import least_seconds

# Of a device's memory, the share that a layout may plan to use: 72 GiB on an H100.
USABLE = 0.904
_MOST_VPP, _MOST_TOKENS = 4, 32_768


_PLAIN = {"cuts": None, "recompute": "none", "keep_fp8_weights": True, "tp_overlap": True}


def _layouts(config: Config, phase: Phase, gpus: int) -> Iterator[Layout]:
    """Tensor parallelism stays inside a node. Stages are the derived ones."""
    model, asked = config.model, config.parallel.for_phase(phase.name)
    batch = BatchShape(phase.stretches[0].batch_tokens // phase.seq_len, phase.seq_len)
    for tp, pp, cp in product(divisors(config.cluster.gpus_per_node), divisors(gpus), divisors(gpus)):
        if gpus % (tp * pp * cp) or pp > model.layers or batch.sequences % (dp := gpus // (tp * pp * cp)):
            continue
        sizes = [size for size in (1, 2, 4, 8) if size == 1 or (cp == 1 and size * phase.seq_len <= _MOST_TOKENS)]
        for vpp, ep, size in product(range(1, _MOST_VPP + 1), divisors(gpus // pp), sizes):
            sizes_of = {"tp": tp, "pp": pp, "vpp": vpp, "cp": cp, "ep": ep, "dp": dp, "micro_batch_size": size}
            parallel: RankSettings = asked.model_copy(update=sizes_of | _PLAIN)
            if is_valid(model, parallel, batch):
                try:
                    yield check_layout(config, parallel, batch, gpus)
                except UserError:  # FP8's shapes
                    continue


def _setups(config: Config, phase: Phase, gpus: int) -> Iterator[Setup]:
    for layout in _layouts(config, phase, gpus):
        yield (setup := set_up(config, replace(phase, layout=layout)))
        if setup.tp_overlap_bytes > 2 * GIB:
            yield set_up(config, replace(phase, layout=replace(layout, tp_overlap=False)))


def _least_recomputation(setup: Setup, limit: float) -> Setup | None:
    """Recomputation only costs time, so the least that fits is the one to take."""
    fitting = [setup.recomputing(recompute) for recompute in get_args(Recompute)]
    fitting += [setup.recomputing("full", keep_fp8_weights=False)] * setup.fp8
    for rank in range(setup.layout.pp):
        buffers = rank_buffers(setup, rank)
        if rank_memory(fitting[-1], rank, buffers).total > limit:
            return None
        while len(fitting) > 1 and rank_memory(fitting[0], rank, buffers).total > limit:
            del fitting[0]
    return fitting[0]


def search(config: Config, phase: Phase, gpus: int, count: int) -> list[Estimate]:
    """The fastest `count` that fit, in order."""
    limit = USABLE * config.cluster.memory_gib * GIB
    setups = _setups(config, phase, gpus)
    hopeful = [(least_seconds(setup), setup) for setup in setups if least_memory(setup) <= limit]
    best: list[Estimate] = []
    for bound, setup in sorted(hopeful, key=itemgetter(0)):
        slowest = best[-1].step_seconds if len(best) == count else math.inf
        if bound > slowest:
            break
        fitting = _least_recomputation(setup, limit)
        if fitting and least_seconds(fitting) <= slowest and (found := Estimate(fitting)).worst.total <= limit:
            best = sorted([*best, found], key=attrgetter("step_seconds"))[:count]
    return best


def overrides(config: Config, phase: Phase, layout: Layout) -> str:
    """They name every size, so that they hold whatever the recipe sets."""
    prefix = f"parallel.phases.{phase.name}" if config.curriculum.phases else "parallel"
    keys = ("tp", "pp", "vpp", "cp", "ep", "dp", "micro_batch_size", "recompute")
    values = {key: getattr(layout, key) for key in keys}
    if config.precision == "fp8" or not config.parallel.for_phase(phase.name).keep_fp8_weights:
        values["keep_fp8_weights"] = str(layout.keep_fp8_weights).lower()
    if layout.tp > 1 and layout.tp_overlap != config.parallel.for_phase(phase.name).tp_overlap:
        values["tp_overlap"] = str(layout.tp_overlap).lower()
    if config.parallel.for_phase(phase.name).cuts is not None:
        values["cuts"] = "null"
    return " ".join(f"{prefix}.{key}={value}" for key, value in values.items())
