"""The time of one part of a stage for one micro-batch, before it is overlapped with any other pass.

docs/planning.md says where each constant comes from.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache

from k3mega.model_description.costs import Message
from k3mega.plan.arithmetic import forwards, is_forward_only, product
from k3mega.plan.counts import Counts, part_counts
from k3mega.plan.memory_traffic import part_memory_traffic
from k3mega.plan.network import Link, Links, cross
from k3mega.plan.parameters import part_parameters
from k3mega.plan.setup import Part, Setup
from k3mega.plan.speeds import device_seconds, forward_seconds, host_seconds, memory_seconds, overlapped
from k3mega.plan.traffic import expert_transfers, part_messages

_MOST_HIDDEN_BY_CHUNKS = 0.55


@dataclass(frozen=True)
class PartTime:
    """The predicted seconds and traffic of one part, for one micro-batch."""

    counts: Counts
    forward_s: float
    backward_s: float
    """The backward pass's seconds, with recomputation. Neither pass's time includes communication."""
    host_wait_s: float
    """The seconds within those two passes in which the device waits for the host."""
    links: dict[str, Link]
    """The traffic by kind of parallelism. The experts' is exposed as it is without forward-backward overlap."""
    expert_transfers_s: float
    """The seconds that token dispatch and combine take on their links, in the passes that can overlap."""
    replayed_s: float
    """The seconds of the experts' exposed traffic that come from recomputation, which no other pass overlaps."""


def send(setup: Setup, messages: Iterable[Message], cover_s: float = 0) -> Links:
    """Adds up the messages' traffic.

    Each hides behind its own products, and then all behind `cover_s` of other work.
    """
    links = Links()
    for message in messages:
        crossing = cross(setup, message)
        count = message.count
        covered = sum(forward_seconds(setup.cluster, work) for work in message.cover)
        exposed = count * max(0, crossing.seconds - covered)
        exposed, cover_s = max(0, exposed - cover_s), max(0, cover_s - exposed)
        link = Link(count * message.bytes, count * crossing.nvlink, count * crossing.infiniband, exposed)
        links.add({message.kind: link})
    return links


def _exposed_by_chunks(setup: Setup, there: float, back: float, is_backward: bool) -> float:
    """Returns the seconds of dispatch and combine that chunking leaves exposed.

    Backward has two products for each of forward's.
    """
    chunks = setup.layout.dispatch_chunks
    if not chunks:
        return there + back
    seconds: dict[str, float] = defaultdict(float)
    for each, count in Counter(x for x in part_parameters(setup, "moe") if x.role != "vector").items():
        forward = count * forward_seconds(setup.cluster, product(setup, "moe", each))
        seconds[each.role] += 2 * forward if is_backward else forward
    covers = [seconds[role] for role in ("column", "expert", "row")]
    if is_backward:
        covers.reverse()
    transfers = there / chunks, (there + back) * (1 - 1 / chunks), back / chunks
    exposed = sum(max(0, transfer - cover) for transfer, cover in zip(transfers, covers, strict=True))
    return max(exposed, (1 - _MOST_HIDDEN_BY_CHUNKS) * (there + back))


def _forward_share(setup: Setup, part: Part, counts: Counts) -> float:
    """Gives the share of the device's time that the first forward pass takes."""
    cluster = setup.cluster
    seconds = memory_seconds(cluster, sum(each.forward for each in part_memory_traffic(setup, part)))
    for work in counts.works:  # the head makes its gradients at once
        seconds += forward_seconds(cluster, work) * (1 + work.backward if part == "head" else 1)
    return seconds and seconds / device_seconds(cluster, counts)


@cache
def part_time(setup: Setup, part: Part) -> PartTime:
    """Predicts a part's time. Pass `Setup.of_one_part`, so that layouts share the cached result."""
    counts = part_counts(setup, part)
    links = send(setup, part_messages(setup, part))
    # While the device waits for tensor or context traffic, the host goes on queueing.
    device = device_seconds(setup.cluster, counts)
    host_wait = overlapped(device + links.exposed_s, host_seconds(counts)) - (device + links.exposed_s)
    forward = (device + host_wait) * _forward_share(setup, part, counts)

    on_links = replayed = 0.0
    if part == "moe" and setup.layout.ep > 1:
        transfers = expert_transfers(setup)
        if is_forward_only(setup, part):
            transfers[2:] = [], []
        each = [send(setup, hops) for hops in transfers]
        replays = forwards(setup, part) - 1
        for transfer, times in zip(each, (1 + replays, 1 + replays, 1, 1), strict=True):
            links.add(transfer, times)
        dispatch, combine, combine_backward, dispatch_backward = (transfer["ep"].exposed_s for transfer in each)
        ahead = _exposed_by_chunks(setup, dispatch, combine, False)
        on_links = dispatch + combine + combine_backward + dispatch_backward
        replayed = replays * ahead
        links["ep"].exposed_s = ahead + replayed + _exposed_by_chunks(setup, combine_backward, dispatch_backward, True)
    return PartTime(counts, forward, device + host_wait - forward, host_wait, links, on_links, replayed)
