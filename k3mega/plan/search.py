"""Ranks the layouts of one phase on a given number of GPUs.

The host takes as long to queue a small micro-batch as a large one. So more tokens in each are quicker, until they need
so much memory that offloading or recomputation costs more than they gain. Each size is timed with its own policy.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from itertools import chain, product
from operator import attrgetter, itemgetter
from typing import get_args

from k3mega.config.curriculum import Phase
from k3mega.config.layout import BatchShape, Layout, chunks_for, divisors
from k3mega.config.schema import Config, Offloaded, RankSettings, Recompute
from k3mega.config.tree import as_override
from k3mega.model_description.layouts import is_valid
from k3mega.model_description.phases import check_layout
from k3mega.plan.estimate import Estimate
from k3mega.plan.memory import GIB, least_memory, rank_memory
from k3mega.plan.setup import Setup, set_up
from k3mega.plan.timing import least_seconds
from k3mega.utils.errors import UserError

# Of a device's memory, the share that a layout may plan to use: 72 GiB on an H100.
USABLE = 0.904
_MOST_VPP = 4
_MOST_SEQUENCES, _MOST_TOKENS = 32, 262_144  # of a micro-batch
_PLAIN = {"cuts": None, "recompute": "none", "offload": (), "keep_fp8_weights": True, "tp_overlap": True}
# `selective` is not among them, since the longest list saves as much and repeats no attention.
_RECOMPUTED: list[Recompute] = [
    "none",
    ("kda",),
    ("keys", "glu"),
    ("kda", "keys", "glu"),
    ("kda", "keys", "experts"),
    "full",
]
_OFFLOADED_TOGETHER = ("sums",), ("attention", "ffn"), ("kda",), ("experts",)
_FP8_WEIGHTS = "fp8_weights"
_Savings = frozenset[str]
"""The kinds that a policy offloads, and `_FP8_WEIGHTS` if it does not keep those."""


def _layouts(config: Config, phase: Phase, gpus: int) -> Iterator[Layout]:
    """Yields the layouts to try, with tensor parallelism inside a node and the derived stages."""
    config = phase.settings(config)
    model = config.model
    asked = config.parallel.for_phase(phase.name)
    batch = BatchShape(phase.stretches[0].batch_tokens // phase.seq_len, phase.seq_len)
    for tp, pp, cp in product(divisors(config.cluster.gpus_per_node), divisors(gpus), divisors(gpus)):
        dp = gpus // (tp * pp * cp)
        if gpus % (tp * pp * cp) or pp > model.layers or batch.sequences % dp:
            continue
        # With cp, a smaller cp gives a rank more tokens as well, and sends less.
        most = 1 if cp > 1 else max(1, min(_MOST_SEQUENCES, _MOST_TOKENS // phase.seq_len))
        sizes = [size for size in divisors(batch.sequences // dp) if size <= most]
        for vpp, ep, size in product(range(1, _MOST_VPP + 1), divisors(gpus // pp), sizes):
            sizes_of = {"tp": tp, "pp": pp, "vpp": vpp, "cp": cp, "ep": ep, "dp": dp, "micro_batch_size": size}
            parallel: RankSettings = asked.model_copy(update=sizes_of | _PLAIN)
            if is_valid(model, parallel, batch):
                try:
                    yield check_layout(config, parallel, batch, gpus)
                except UserError:  # FP8's shapes
                    continue


def _chunk_counts(asked: RankSettings, is_paired: bool) -> list[int]:
    """Lists the dispatch chunk counts to try.

    A second chunk hides traffic, but doubles the dispatcher's and the experts' launches.
    """
    usual = chunks_for(asked, is_paired)
    return sorted({1, usual}) if asked.dispatch_chunks is None else [usual]


def _setups(config: Config, phase: Phase, gpus: int) -> Iterator[Setup]:
    """Yields a setup for each layout, in its variants of `tp_overlap`, `pair_passes` and `dispatch_chunks`."""
    asked = config.parallel.for_phase(phase.name)
    for layout in _layouts(config, phase, gpus):
        setup = set_up(config, replace(phase, layout=layout))
        variants = [setup]
        if setup.tp_overlap_bytes > 2 * GIB:
            variants.append(set_up(config, replace(phase, layout=replace(layout, tp_overlap=False))))
        if layout.dispatch_chunks or (layout.ep > 1 and asked.dispatch_chunks == 0 and asked.dispatcher == "alltoall"):
            pairings = [False, True][: setup.micro_batches] if asked.pair_passes is None else [asked.pair_passes]
            variants = [
                each.with_layout(pair_passes=paired, dispatch_chunks=chunks)
                for each, paired in product(variants, pairings)
                for chunks in _chunk_counts(asked, paired)
            ]
        yield from variants


def _savings(setup: Setup) -> list[_Savings]:
    """Lists the choices of what to offload or drop, each after its subsets. A CPU has nowhere to offload to."""
    groups = [("sums",)] if setup.layout.recompute == "full" else _OFFLOADED_TOGETHER
    of_tensors = [[(), kinds] for kinds in groups if setup.gpu]
    of_weights: list[tuple[str, ...]] = [()]
    if setup.gpu:
        of_weights.append(("optimiser",))
    if setup.fp8:
        of_weights.append(("optimiser", _FP8_WEIGHTS))
    return [frozenset(chain(*chosen)) for chosen in product(*of_tensors, of_weights)]


def _with_savings(setup: Setup, savings: _Savings) -> Setup:
    offload = tuple(kind for kind in get_args(Offloaded) if kind in savings)
    return setup.with_layout(offload=offload, keep_fp8_weights=_FP8_WEIGHTS not in savings)


def _passing(
    choices: list[_Savings], passes: Callable[[_Savings], bool], rules_out: Callable[[_Savings, _Savings], bool]
) -> list[_Savings]:
    """Returns the choices that pass a test. It does not test one that an earlier failure `rules_out`."""
    passed: list[_Savings] = []
    failed: list[_Savings] = []
    for choice in choices:
        if not any(rules_out(failure, choice) for failure in failed):
            (passed if passes(choice) else failed).append(choice)
    return passed


def _policies(setup: Setup, limit: float, slowest: float) -> Iterator[Setup]:
    """Returns the setup with each choice of savings that may fit in `limit` bytes, and may beat `slowest`.

    A further saving never takes memory and never gains time, so a few choices rule out most of the others.
    """
    policy = cache(partial(_with_savings, setup))
    fitting = _passing(_savings(setup)[::-1], lambda x: least_memory(policy(x)) <= limit, frozenset.issuperset)
    return map(policy, _passing(fitting[::-1], lambda x: least_seconds(policy(x)) <= slowest, frozenset.issubset))


def _quickest_that_fits(plain: Estimate, limit: float, slowest: float) -> Estimate | None:
    """Returns the layout with its quickest policy that fits in `limit` bytes, or None if none could beat `slowest`."""
    setup, buffers = plain.setup, plain.buffers
    host = USABLE * setup.cluster.host_memory_gib * GIB / setup.ranks_in_node
    order = list(range(setup.layout.pp))
    policies = (_policies(setup.with_layout(recompute=recompute), limit, slowest) for recompute in _RECOMPUTED)
    for each in sorted(chain(*policies), key=least_seconds):
        for rank in order:
            memory = rank_memory(each, rank, buffers[rank])
            if memory.total > limit or memory.pinned > host:
                order.sort(key=rank.__ne__)  # the next will most likely fail there too
                break
        else:
            return Estimate(each)
    return None


def search(config: Config, phase: Phase, gpus: int, count: int) -> list[Estimate]:
    """Returns the fastest `count` layouts that fit, in order."""
    limit = USABLE * config.cluster.memory_gib * GIB
    leanest = {"recompute": "full", "offload": ("sums", "optimiser"), "keep_fp8_weights": False}
    setups = (setup for setup in _setups(config, phase, gpus) if least_memory(setup.with_layout(**leanest)) <= limit)
    best: list[Estimate] = []
    for bound, setup in sorted(((least_seconds(setup), setup) for setup in setups), key=itemgetter(0)):
        slowest = best[-1].step_seconds if len(best) == count else math.inf
        if bound > slowest:
            break
        # Every other policy only adds to its time.
        plain = Estimate(setup)
        if plain.step_seconds <= slowest and (found := _quickest_that_fits(plain, limit, slowest)):
            best = sorted([*best, found], key=attrgetter("step_seconds"))[:count]
    return best


def overrides(config: Config, phase: Phase, layout: Layout) -> str:
    """Returns the overrides of a layout. They name every size, so that they hold whatever the recipe sets."""
    prefix = f"parallel.phases.{phase.name}" if config.curriculum.phases else "parallel"
    keys = ["tp", "pp", "vpp", "cp", "ep", "dp", "micro_batch_size", "recompute", "offload"]
    if layout.ep > 1:
        keys.append("pair_passes")
    values = {key: getattr(layout, key) for key in keys}
    if layout.dispatch_chunks not in (0, chunks_for(config.parallel.for_phase(phase.name), layout.pair_passes)):
        values["dispatch_chunks"] = layout.dispatch_chunks
    if config.precision == "fp8" or not config.parallel.for_phase(phase.name).keep_fp8_weights:
        values["keep_fp8_weights"] = layout.keep_fp8_weights
    if layout.tp > 1 and layout.tp_overlap != config.parallel.for_phase(phase.name).tp_overlap:
        values["tp_overlap"] = layout.tp_overlap
    if config.parallel.for_phase(phase.name).cuts is not None:
        values["cuts"] = "null"
    return " ".join(f"{prefix}.{key}={as_override(value)}" for key, value in values.items())
