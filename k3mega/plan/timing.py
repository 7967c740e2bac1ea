"""A prediction of a step's time."""

from dataclasses import dataclass, field
from itertools import chain

from k3mega.config.pipeline_order import paired_slots
from k3mega.config.stages import Stage
from k3mega.plan.activations import sum_kept_with_blocks
from k3mega.plan.buffers import Buffer
from k3mega.plan.counts import gradient_counts, update_counts
from k3mega.plan.network import Links, host_copy_seconds
from k3mega.plan.part_time import part_time, send
from k3mega.plan.reference import reference_seconds
from k3mega.plan.setup import Part, Setup
from k3mega.plan.slot_time import SlotTime, slot_time
from k3mega.plan.speeds import device_seconds, host_seconds, overlapped
from k3mega.plan.traffic import buffer_messages, pipeline_message, update_messages

KINDS = ("tp", "cp", "ep", "pp", "dp")


@dataclass
class RankTime:
    """The work and the predicted seconds of one step on one pipeline rank."""

    flops: float = 0
    """The FLOPs of forward, backward and recomputation."""
    muon_flops: float = 0
    moved_bytes: float = 0
    offloaded_bytes: float = 0
    """The bytes copied to the host. As many come back."""
    compute_s: float = 0
    host_wait_s: float = 0
    """The part of `compute_s` in which the device waits for the host."""
    offload_s: float = 0
    """What the copies to the host and back leave exposed."""
    optimiser_s: float = 0
    micro_batch_s: float = 0
    """Compute and exposed traffic of one micro-batch."""
    alone_s: float = 0
    """A micro-batch's seconds while the schedule begins or ends, when no passes overlap."""
    slots_s: list[float] = field(default_factory=list)
    """With `pair_passes`, the seconds of each slot of the period in which the schedule repeats."""
    gather_s: float = 0
    """The first micro-batch's wait for updated weights."""
    closing_s: float = 0
    """The seconds from the pipeline's last backward pass to the end of the update."""
    links: Links = field(default_factory=Links)


def _names(setup: Setup, stage: Stage) -> tuple[Part, ...]:
    return tuple(part for part, _ in setup.parts(stage))


def _one_by_one(setup: Setup, parts: tuple[Part, ...]) -> list[SlotTime]:
    return [slot_time(setup.of_one_part, parts, ()), slot_time(setup.of_one_part, (), parts)]


def _period(setup: Setup, pipeline_rank: int) -> list[tuple[Stage, Stage]]:
    """Lists the stages whose forward and backward passes share each slot of one period.

    All ranks' lists begin at the same slot.
    """
    pp, vpp = setup.layout.pp, setup.layout.vpp
    own = setup.stages_of(pipeline_rank)
    forwards, backwards = paired_slots(pp, vpp, pipeline_rank, 3 * pp)
    slots = range(2 * pp * vpp, 2 * pp * vpp + (pp * vpp if vpp > 1 else 1))
    return [(own[forwards[number].stage], own[backwards[number].stage]) for number in slots]


def _sent_seconds(setup: Setup, *receivers: int) -> float:
    return send(setup, (pipeline_message(setup, index) for index in receivers)).exposed_s


def _add_micro_batches(setup: Setup, pipeline_rank: int, time: RankTime) -> None:
    """Adds the forward and backward passes of all the step's micro-batches to `time`."""
    count, layout = setup.micro_batches, setup.layout
    stages = setup.stages_of(pipeline_rank)
    names = {stage: _names(setup, stage) for stage in stages}
    for part in chain(*names.values()):
        own = part_time(setup.of_one_part, part)
        time.flops += count * own.counts.flops
        time.moved_bytes += count * own.counts.moved_bytes
        time.offloaded_bytes += count * own.counts.offloaded_bytes
        time.compute_s += count * (own.forward_s + own.backward_s)
        time.host_wait_s += count * own.host_wait_s
        time.links.add(own.links, count)
    time.offloaded_bytes -= count * sum(sum_kept_with_blocks(setup, stage) for stage in stages)
    # megatron-core's interleaved schedule hides its transfers. The paired one waits for them after each slot.
    cover = time.compute_s / count if layout.vpp > 1 and not layout.pair_passes else 0
    between = send(setup, (pipeline_message(setup, stage.index + side) for stage in stages for side in (0, 1)), cover)
    time.links.add(between, count)

    slots = [each for parts in names.values() for each in _one_by_one(setup, parts)]
    time.micro_batch_s = time.alone_s = sum(each.total for each in slots) + between.exposed_s
    if layout.pair_passes and count > 1:
        period = _period(setup, pipeline_rank)
        slots = [slot_time(setup.of_one_part, names[forward], names[backward]) for forward, backward in period]
        sending = {pair: _sent_seconds(setup, pair[0].index + 1, pair[1].index) for pair in set(period)}
        time.slots_s = [each.total + sending[pair] for each, pair in zip(slots, period, strict=True)]
        count = count * layout.vpp / len(period)  # type: ignore[assignment]
        time.micro_batch_s = sum(time.slots_s) * layout.vpp / len(period)
    time.links["ep"].exposed_s = count * sum(each.experts for each in slots)
    time.offload_s = count * sum(each.offload for each in slots)


def _add_update(setup: Setup, pipeline_rank: int, buffers: list[Buffer], time: RankTime) -> None:
    """Adds the gradients' reduction, the optimiser's update and the weights' all-gather to `time`."""
    if not buffers:  # LoRA adapts nothing on this rank
        return
    layout, cluster = setup.layout, setup.cluster
    # Only the first stage has several buckets, of which all but one can hide behind a pass. Later stages finish
    # their gradients while the pipeline drains, but ask for their weights only when the first micro-batch arrives.
    buckets = len(max(buffers, key=lambda buffer: buffer.size if buffer.ranks > 1 else 0).buckets)
    visit = time.compute_s / setup.micro_batches / layout.vpp
    hiding = visit * (1 - 1 / buckets)
    draining = visit * (pipeline_rank + (layout.vpp - 1) * layout.pp)
    sums, gathers = zip(*map(buffer_messages, buffers), strict=True)
    gathering = send(setup, gathers, hiding / 3)
    closing = send(setup, sums, (hiding + draining) * 2 / 3)
    closing.add(send(setup, (message for buffer in buffers for message in update_messages(setup, buffer))))
    time.links.add(gathering)
    time.links.add(closing)

    for counts in (gradient_counts(setup, buffers), update_counts(setup, buffers)):
        time.muon_flops += counts.flops
        time.moved_bytes += counts.moved_bytes
        time.offloaded_bytes += counts.offloaded_bytes
        time.optimiser_s += overlapped(device_seconds(cluster, counts), host_seconds(counts))
        time.optimiser_s += 2 * host_copy_seconds(setup, counts.offloaded_bytes, 0, 0)
    time.gather_s = gathering.exposed_s
    time.closing_s = closing.exposed_s + time.optimiser_s


def rank_time(setup: Setup, pipeline_rank: int, buffers: list[Buffer]) -> RankTime:
    """Predicts one step of a pipeline rank. `buffers` are those of all its stages."""
    time = RankTime()
    _add_micro_batches(setup, pipeline_rank, time)
    _add_update(setup, pipeline_rank, buffers, time)
    return time


def least_seconds(setup: Setup) -> float:
    """Returns a quick lower bound on a step: the parts alone, spread evenly over the pipeline."""
    layout, parts = setup.layout, setup.all_parts
    is_paired = layout.pair_passes and setup.micro_batches > 1
    slots = [slot_time(setup.of_one_part, parts, parts)] if is_paired else _one_by_one(setup, parts)
    return sum(each.total for each in slots) / layout.pp * (setup.micro_batches + (layout.pp - 1) / layout.vpp)


def pipeline_seconds(setup: Setup, times: list[RankTime]) -> float:
    """Predicts the time from the first forward pass to the last backward pass."""
    pp, vpp, count = setup.layout.pp, setup.layout.vpp, setup.micro_batches
    each = [time.alone_s for time in times]
    if not times[0].slots_s:
        return count * max(each) + (sum(each) - max(each)) / vpp
    # Neighbours meet after every slot, so each takes as long as on its slowest rank.
    slowest = [max(seconds) for seconds in zip(*(time.slots_s for time in times), strict=True)]
    return ((count - pp) * vpp + pp - 1) * sum(slowest) / len(slowest) + pp * max(each)


def bubble_seconds(setup: Setup, times: list[RankTime]) -> float:
    """Predicts what the slowest rank loses while the pipeline fills and drains, and to slower slots elsewhere."""
    return pipeline_seconds(setup, times) - setup.micro_batches * max(time.micro_batch_s for time in times)


def step_seconds(setup: Setup, times: list[RankTime]) -> float:
    """Predicts a whole step's time from each pipeline rank's."""
    training = pipeline_seconds(setup, times) + sum(time.gather_s for time in times)
    return training + max(time.closing_s for time in times) + reference_seconds(setup)
