"""In which order a pipeline rank meets micro-batches. It is megatron-core's, whether or not passes are paired."""

from typing import NamedTuple

from k3mega.config.layout import Layout


class Visit(NamedTuple):
    stage: int
    """Among the rank's own."""
    micro_batch: int


def forward_order(pp: int, vpp: int, micro_batches: int) -> list[Visit]:
    """`pp` micro-batches go through one of the rank's stages, and then through its next."""
    rounds = (range(first, min(first + pp, micro_batches)) for first in range(0, micro_batches, pp))
    return [Visit(stage, number) for numbers in rounds for stage in range(vpp) for number in numbers]


def backward_order(pp: int, vpp: int, micro_batches: int) -> list[Visit]:
    return [Visit(vpp - 1 - stage, number) for stage, number in forward_order(pp, vpp, micro_batches)]


def first_ticks(pp: int, vpp: int, rank: int) -> tuple[int, int]:
    """With paired passes: when a rank's forward passes begin, and its backward passes. It runs one of each a tick.

    Whatever a rank makes in one tick, its neighbour takes up in the next.
    """
    return rank, pp * vpp + pp - 1 - rank


def paired_ticks(pp: int, vpp: int, rank: int, micro_batches: int) -> tuple[dict[int, Visit], dict[int, Visit]]:
    """Its forward and its backward passes, by tick. A last round that is not full leaves gaps."""
    forwards, backwards = (
        {
            tick: visit
            for tick, visit in enumerate(order(pp, vpp, -(-micro_batches // pp) * pp), first)
            if visit.micro_batch < micro_batches
        }
        for order, first in zip((forward_order, backward_order), first_ticks(pp, vpp, rank), strict=True)
    )
    return forwards, backwards


def held_at_first(layout: Layout, pipeline_rank: int) -> int:
    """The forward passes that a rank has ended when its first backward pass begins."""
    forward, backward = first_ticks(layout.pp, layout.vpp, pipeline_rank)
    return backward - forward if layout.vpp > 1 or layout.pair_passes else layout.pp - pipeline_rank
