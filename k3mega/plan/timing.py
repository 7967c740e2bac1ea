"""A prediction of a step's time. Nothing here has been checked against k3mega on a GPU.

docs/planning.md says where each constant comes from.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache

from k3mega.plan.activations import expanded_keys, footprint, passing_fp8_weights
from k3mega.plan.arithmetic import Work, forwards, newton_schulz_flops, part_work
from k3mega.plan.buffers import Buffer
from k3mega.plan.network import cross
from k3mega.plan.setup import SUBLAYERS, Part, Setup
from k3mega.plan.traffic import Message, buffer_messages, part_messages, pipeline_messages, update_messages

KINDS = ("tp", "cp", "ep", "pp", "dp")

# Shares of the data sheet's peak.
GEMM_EFFICIENCY, FP8_EFFICIENCY, ATTENTION_EFFICIENCY, KDA_EFFICIENCY = 0.65, 0.5, 0.5, 0.032
_KDA_BACKWARD = 3.7  # its time over forward's
_FP32_SLOWDOWN = 15
# A product of this many rows spends as long on reading its weight and adding to its gradient as on arithmetic.
_BALANCED_ROWS = 500
# Times that a pass reads or writes each byte that a sublayer would keep, outside its products.
MEMORY_PASSES = 4.0
_EXPANSION_PASSES = 2.5  # the same for the keys that MLA expands under context parallelism
# What Python takes to queue one pass of a sublayer. A faster device waits for it.
HOST_SECONDS = 2.5e-3


@dataclass
class Link:
    """One kind of parallelism, for one rank and step."""

    handed_bytes: float = 0
    nvlink_bytes: float = 0
    infiniband_bytes: float = 0
    exposed_s: float = 0


@dataclass
class RankTime:
    """One step of one pipeline rank."""

    flops: float = 0
    """Of forward, backward and recomputation."""
    moved_bytes: float = 0
    compute_s: float = 0
    optimiser_s: float = 0
    micro_batch_s: float = 0
    """Compute and exposed traffic of one micro-batch."""
    gather_s: float = 0
    """The first micro-batch's wait for updated weights."""
    closing_s: float = 0
    """From the pipeline's last backward pass to the end of the update."""
    links: dict[str, Link] = field(default_factory=lambda: defaultdict(Link))


def _pass_seconds(setup: Setup, work: Work) -> float:
    cluster = setup.cluster
    peak = cluster.bf16_tflops * 1e12 / (_FP32_SLOWDOWN if setup.gpu and setup.value_bytes == 4 else 1)
    if work.kind != "gemm":
        return work.flops / (peak * (ATTENTION_EFFICIENCY if work.kind == "attention" else KDA_EFFICIENCY))
    rate = cluster.fp8_tflops * 1e12 * FP8_EFFICIENCY if work.fp8 else peak * GEMM_EFFICIENCY
    return work.flops / rate * math.hypot(1, _BALANCED_ROWS * setup.gpu / work.rows)


@cache
def _moved_bytes(setup: Setup, part: Part) -> float:
    """To and from memory, outside the products and KDA's kernels, whose rates cover their own."""
    whole = footprint(setup.recomputing("none"), part)
    moved = (whole.kept + whole.dispatch + whole.logits) * MEMORY_PASSES * (part != "kda")
    moved += (setup.model.snapshots_before(setup.model.layers) / 2 + 5) * setup.stream_bytes * (part in SUBLAYERS)
    passes = forwards(setup, part) + 2
    expanding = (passes + 1) * _EXPANSION_PASSES * expanded_keys(setup) if part == "mla" else 0
    return passes * moved + expanding + 2 * forwards(setup, part) * passing_fp8_weights(setup, part)


@cache
def _compute_seconds(setup: Setup, part: Part) -> float:
    seconds = sum(
        _pass_seconds(setup, work) * (work.forwards + (_KDA_BACKWARD if work.kind == "kda" else work.backward))
        for work in part_work(setup, part)
    )
    seconds += _moved_bytes(setup, part) / (setup.cluster.memory_gb_per_s * 1e9)
    return max(seconds, (forwards(setup, part) + 2) * HOST_SECONDS)


def _send(setup: Setup, time: RankTime, messages: Iterable[Message], times: float = 1, cover_s: float = 0) -> float:
    """Notes the messages `times` over. Returns the seconds that one round leaves exposed, behind `cover_s` of work."""
    total = 0.0
    for message in messages:
        crossing, link = cross(setup, message), time.links[message.group.removeprefix("expert_")]
        exposed = message.count * max(0, crossing.seconds - sum(_pass_seconds(setup, work) for work in message.cover))
        exposed, cover_s = max(0, exposed - cover_s), max(0, cover_s - exposed)
        link.handed_bytes += times * message.count * message.bytes
        link.nvlink_bytes += times * message.count * crossing.nvlink
        link.infiniband_bytes += times * message.count * crossing.infiniband
        link.exposed_s += times * exposed
        total += exposed
    return total


def _optimiser_seconds(setup: Setup, buffer: Buffer) -> float:
    size, owned = buffer.unpadded_size, max(buffer.owned)
    flops = sum(newton_schulz_flops(setup, each) * count for each, count in buffer.kinds.items()) if buffer.muon else 0
    arithmetic = flops * owned / size / (setup.cluster.bf16_tflops * 1e12 * GEMM_EFFICIENCY)
    # Zeroing the gradients, and about ten passes over what the rank owns.
    return arithmetic + 4 * (buffer.size + 10 * owned) / (setup.cluster.memory_gb_per_s * 1e9)


@cache
def _part_seconds(setup: Setup, part: Part) -> float:
    return _compute_seconds(setup, part) + _send(setup, RankTime(), part_messages(setup, part))


def least_seconds(setup: Setup) -> float:
    """A quick lower bound on a step: the parts alone, spread evenly over the pipeline."""
    layout = setup.layout
    parts = Counter(part for stage in layout.stages for part, _ in setup.parts(stage))
    each = sum(count * _part_seconds(setup.of_one_part, part) for part, count in parts.items()) / layout.pp
    return each * (setup.micro_batches + (layout.pp - 1) / layout.vpp)


def rank_time(setup: Setup, pipeline_rank: int, buffers: list[Buffer]) -> RankTime:
    time, count, layout = RankTime(), setup.micro_batches, setup.layout
    stages = setup.stages_of(pipeline_rank)
    parts = [part for stage in stages for part, _ in setup.parts(stage)]
    for part in dict.fromkeys(parts):
        repeats = parts.count(part)
        time.flops += count * repeats * sum(work.total for work in part_work(setup, part))
        time.moved_bytes += count * repeats * _moved_bytes(setup.of_one_part, part)
        time.compute_s += count * repeats * _compute_seconds(setup.of_one_part, part)
        time.micro_batch_s += repeats * _send(setup, time, part_messages(setup, part), count * repeats)
    compute = time.compute_s / count
    between = (message for stage in stages for message in pipeline_messages(setup, stage))
    time.micro_batch_s += compute + _send(setup, time, between, count, compute * (layout.vpp > 1))

    # Only the first stage has several buckets, of which all but one can hide behind a pass. Later stages finish
    # their gradients while the pipeline drains, but ask for their weights only when the first micro-batch arrives.
    buckets = len(max(buffers, key=lambda buffer: buffer.size * (buffer.ranks > 1)).buckets)
    hiding = compute / layout.vpp * (1 - 1 / buckets)
    draining = compute / layout.vpp * (pipeline_rank + (layout.vpp - 1) * layout.pp)
    sums, gathers = zip(*map(buffer_messages, buffers), strict=True)
    time.gather_s = _send(setup, time, gathers, cover_s=hiding / 3)
    time.optimiser_s = sum(_optimiser_seconds(setup, buffer) for buffer in buffers)
    last = (message for buffer in buffers for message in update_messages(setup, buffer))
    time.closing_s = _send(setup, time, sums, cover_s=(hiding + draining) * 2 / 3) + _send(setup, time, last)
    time.closing_s += time.optimiser_s
    return time


def bubble_seconds(setup: Setup, times: list[RankTime]) -> float:
    """What the slowest rank waits while the pipeline fills and drains."""
    each = [time.micro_batch_s for time in times]
    return (sum(each) - max(each)) / setup.layout.vpp


def step_seconds(setup: Setup, times: list[RankTime]) -> float:
    steady = setup.micro_batches * max(time.micro_batch_s for time in times)
    ends = sum(time.gather_s for time in times) + max(time.closing_s for time in times)
    return steady + bubble_seconds(setup, times) + ends
