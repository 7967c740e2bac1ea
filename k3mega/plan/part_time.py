"""What one part of a stage takes for one micro-batch, before any other pass runs beside it.

docs/planning.md says where each constant comes from.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache

from k3mega.config.limits import PIECE_BYTES
from k3mega.config.rates import ATTENTION_EFFICIENCY, FP8_EFFICIENCY, GEMM_EFFICIENCY, KDA_BACKWARD, KDA_EFFICIENCY
from k3mega.plan.activations import offloaded_bytes
from k3mega.plan.arithmetic import Work, forwards, part_work, product
from k3mega.plan.network import Link, Links, cross
from k3mega.plan.parameters import part_parameters
from k3mega.plan.passes import part_passes
from k3mega.plan.setup import Part, Setup
from k3mega.plan.traffic import Message, journeys, part_messages

_FP32_SLOWDOWN = 15
_WITH_SMALL_OPERATIONS = 1.04  # the trace's memory traffic over that of `passes`
# A product of this many rows spends as long on reading its weight and adding to its gradient as on arithmetic.
_BALANCED_ROWS = 500
# What Python takes to queue one pass of a sublayer. A faster device waits for it.
HOST_SECONDS = 2.5e-3
# What it takes on top, over forward and backward: for a chunk's hop, a MoE layer's turns, and an offloaded piece.
_HOP_SECONDS, _TURN_SECONDS, _PIECE_SECONDS = 1.0e-3, 0.5e-3, 80e-6
_TENSORS_IN_A_PARCEL = 12
_MOST_HIDDEN_BY_CHUNKS = 0.55


@dataclass(frozen=True)
class PartTime:
    flops: float
    moved_bytes: float
    offloaded_bytes: float
    forward_s: float
    backward_s: float
    """With recomputation. Both are compute alone."""
    links: dict[str, Link]
    """The experts' traffic is exposed here as it is with no pairing."""
    journeys_s: float
    """What the experts' tokens take on their links, in the passes that take turns."""
    replayed_s: float
    """Of the experts' exposed traffic, that of recomputation, which takes no turns."""


def _pass_seconds(setup: Setup, work: Work) -> float:
    cluster = setup.cluster
    peak = cluster.bf16_tflops * 1e12 / (_FP32_SLOWDOWN if setup.gpu and setup.value_bytes == 4 else 1)
    if work.kind != "gemm":
        return work.flops / (peak * (ATTENTION_EFFICIENCY if work.kind == "attention" else KDA_EFFICIENCY))
    rate = cluster.fp8_tflops * 1e12 * FP8_EFFICIENCY if work.fp8 else peak * GEMM_EFFICIENCY
    return work.flops / rate * math.hypot(1, _BALANCED_ROWS * setup.gpu / work.rows)


def send(setup: Setup, messages: Iterable[Message], cover_s: float = 0) -> Links:
    """Each hides behind its own products, and then all behind `cover_s` of other work."""
    links = Links()
    for message in messages:
        crossing, count = cross(setup, message), message.count
        exposed = count * max(0, crossing.seconds - sum(_pass_seconds(setup, work) for work in message.cover))
        exposed, cover_s = max(0, exposed - cover_s), max(0, cover_s - exposed)
        link = Link(count * message.bytes, count * crossing.nvlink, count * crossing.infiniband, exposed)
        links.add({message.kind: link})
    return links


def _exposed_by_chunks(setup: Setup, there: float, back: float, is_backward: bool) -> float:
    """As in the table of `parallel.dispatch`. Backward has two products for each of forward's."""
    if not (chunks := setup.layout.dispatch_chunks):
        return there + back
    seconds: dict[str, float] = defaultdict(float)
    for each, count in Counter(x for x in part_parameters(setup, "moe") if x.role != "vector").items():
        seconds[each.role] += count * _pass_seconds(setup, product(setup, "moe", each)) * (1 + is_backward)
    covers = [seconds[role] for role in ("column", "expert", "row")][:: -1 if is_backward else 1]
    transfers = there / chunks, (there + back) * (1 - 1 / chunks), back / chunks
    exposed = sum(max(0, transfer - cover) for transfer, cover in zip(transfers, covers, strict=True))
    return max(exposed, (1 - _MOST_HIDDEN_BY_CHUNKS) * (there + back))


def _host_seconds(setup: Setup, part: Part) -> float:
    layout, repeats = setup.layout, forwards(setup, part)
    seconds = (repeats + 2) * HOST_SECONDS
    if away := offloaded_bytes(setup, part):
        # In FP8 each expert's rows are a tensor of their own, with another for their scales.
        by_expert = 2 * setup.local_experts * (part == "moe" and setup.fp8 and "experts" in layout.offload)
        seconds += _PIECE_SECONDS * (_TENSORS_IN_A_PARCEL + by_expert + away / PIECE_BYTES)
    if part == "moe":
        hops = max(1, layout.dispatch_chunks) * len(journeys(setup)[0])
        seconds += hops * _HOP_SECONDS * (repeats + 1) / 2 + layout.pair_passes * _TURN_SECONDS
    return seconds


@cache
def part_time(setup: Setup, part: Part) -> PartTime:
    """`setup` is `of_one_part`."""
    works, passes = list(part_work(setup, part)), list(part_passes(setup, part))
    moved = _WITH_SMALL_OPERATIONS * sum(x.forward * x.forwards + x.backward for x in passes if not x.by_product)
    narrow = sum(x.forward * x.forwards + x.backward for x in passes if x.by_product)
    rate = setup.cluster.memory_gb_per_s * 1e9
    forward, total = sum(x.forward for x in passes) / rate, (moved + narrow) / rate
    for work in works:
        seconds, backward = _pass_seconds(setup, work), KDA_BACKWARD if work.kind == "kda" else work.backward
        total += seconds * (work.forwards + backward)
        forward += seconds * (1 + backward * (part == "head"))  # the head makes its gradients at once
    stretch = max(1, _host_seconds(setup, part) / total) if total else 1  # a frozen embedding is only looked up

    links, on_links, replayed = send(setup, part_messages(setup, part)), 0.0, 0.0
    if part == "moe" and setup.layout.ep > 1:
        each, replays = [send(setup, hops) for hops in journeys(setup)], forwards(setup, part) - 1
        for journey, times in zip(each, (1 + replays, 1 + replays, 1, 1), strict=True):
            links.add(journey, times)
        out, home, home_gradient, out_gradient = (journey["ep"].exposed_s for journey in each)
        ahead = _exposed_by_chunks(setup, out, home, False)
        on_links, replayed = out + home + home_gradient + out_gradient, replays * ahead
        links["ep"].exposed_s = ahead + replayed + _exposed_by_chunks(setup, home_gradient, out_gradient, True)
    away, flops = offloaded_bytes(setup, part), sum(work.total for work in works)
    return PartTime(flops, moved, away, forward * stretch, (total - forward) * stretch, links, on_links, replayed)
