"""The flat buffers in which megatron-core keeps weights and gradients, and how data-parallel ranks share them.

Muon needs whole matrices, so each rank's share is padded to the largest. With more ranks than a stage has large
matrices, that padding can outweigh the model. Tests hold these sizes equal to megatron-core's.
"""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby

from k3mega.config.limits import bucket_size
from k3mega.config.stages import Stage
from k3mega.plan.parameters import Parameter, stage_parameters
from k3mega.plan.setup import Setup

_PARAMETER_ALIGNMENT, _BUCKET_ALIGNMENT = 64, 128
# megatron-core closes a Muon bucket only when it is this full, and lets a share exceed the mean by this much.
_LEAST_FILL, _MOST_SHARE = 0.9, 1.3


@dataclass(frozen=True)
class Buffer:
    parameters: list[Parameter]
    ranks: int
    muon: bool
    value_bytes: int
    buckets: list[int]
    """Elements in each, padding included."""
    owned: list[int]
    """For each rank, the elements whose master weights and optimiser state it keeps."""

    @property
    def size(self) -> int:
        return sum(self.buckets)

    @cached_property
    def kinds(self) -> Counter[Parameter]:
        return Counter(self.parameters)

    @property
    def unpadded_size(self) -> int:
        return sum(parameter.size * count for parameter, count in self.kinds.items())

    @property
    def of_experts(self) -> bool:
        return self.parameters[0].role == "expert"


def _round_up(size: int, multiple: int = _PARAMETER_ALIGNMENT) -> int:
    return -(-size // multiple) * multiple


def _adamw_buckets(parameters: list[Parameter], ranks: int, limit: float) -> Iterator[int]:
    multiple, size = math.lcm(ranks, _BUCKET_ALIGNMENT), 0
    for parameter in reversed(parameters):
        if parameter.is_tied and size:
            yield _round_up(size, multiple)
            size = 0
        size = _round_up(size) + parameter.size
        if size >= limit or parameter.is_tied:
            yield _round_up(size, multiple)
            size = 0
    if size:
        yield _round_up(size, multiple)


def _muon_buckets(parameters: list[Parameter], ranks: int, limit: float, multiple: int) -> Iterator[list[Parameter]]:
    bucket: list[Parameter] = []
    shares, size, largest, fullest = [0] * ranks, 0, 0, 0
    for parameter in reversed(parameters):
        is_full = size >= max(limit, int(ranks * largest * _LEAST_FILL))
        if is_full and _round_up(shares[0]) + parameter.size > _round_up(fullest, multiple):
            yield bucket
            bucket, shares, size, largest, fullest = [], [0] * ranks, 0, 0, 0
        grown = _round_up(shares[0]) + parameter.size
        heapq.heapreplace(shares, grown)
        bucket.append(parameter)
        size, largest, fullest = size + parameter.size, max(largest, parameter.size), max(fullest, grown)
    yield bucket


def _share_out(bucket: list[Parameter], work: list[int]) -> list[int]:
    """Dearest first, each matrix goes to the least busy rank with room, or failing that to the emptiest.

    `work` is each rank's Newton-Schulz cost so far, and grows.
    """

    def cost(shape: tuple[int, int]) -> int:
        return shape[0] * shape[1] * min(shape)

    ranks, shares = len(work), [0] * len(work)
    room = sum(parameter.size for parameter in bucket) / ranks * _MOST_SHARE
    for shape, alike in groupby(sorted((parameter.shape for parameter in bucket), key=cost, reverse=True)):
        size = shape[0] * shape[1]

        def turn(rank: int, size: int = size) -> tuple[bool, int, int]:
            is_full = _round_up(shares[rank]) + size > room
            return is_full, shares[rank] if is_full else work[rank], rank

        queue = sorted(map(turn, range(ranks)))
        for _ in alike:
            rank = queue[0][-1]
            shares[rank], work[rank] = _round_up(shares[rank]) + size, work[rank] + cost(shape)
            heapq.heapreplace(queue, turn(rank))
    return shares


def _lay_out(parameters: list[Parameter], ranks: int, muon: bool, value_bytes: int, limit: float) -> Buffer:
    if not muon:
        buckets = list(_adamw_buckets(parameters, ranks, limit))
        return Buffer(parameters, ranks, muon, value_bytes, buckets, [sum(buckets) // ranks] * ranks)
    multiple = math.lcm(_PARAMETER_ALIGNMENT, math.lcm(ranks, _BUCKET_ALIGNMENT) // ranks)
    work = [0] * ranks
    shares = [_share_out(bucket, work) for bucket in _muon_buckets(parameters, ranks, limit, multiple)]
    buckets = [ranks * _round_up(max(each), multiple) for each in shares]
    return Buffer(parameters, ranks, muon, value_bytes, buckets, [sum(own) for own in zip(*shares, strict=True)])


def stage_buffers(setup: Setup, stage: Stage) -> list[Buffer]:
    layout, groups = setup.layout, defaultdict(list)
    replicas = layout.dp * layout.cp
    for parameter in stage_parameters(setup, stage):
        ranks = replicas * layout.tp // layout.ep if parameter.role == "expert" else replicas
        muon = setup.optim.name == "muon" and bool(parameter.matrices)
        groups[parameter.role == "expert", ranks, muon, 4 if parameter.fp32 else setup.value_bytes].append(parameter)
    limit = bucket_size(replicas) if layout.fills_buckets(stage) else math.inf
    return [_lay_out(parameters, *key[1:], limit) for key, parameters in groups.items()]


def rank_buffers(setup: Setup, pipeline_rank: int) -> list[Buffer]:
    return [buffer for stage in setup.stages_of(pipeline_rank) for buffer in stage_buffers(setup, stage)]
