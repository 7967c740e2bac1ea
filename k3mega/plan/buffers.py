"""The flat buffers in which megatron-core keeps weights and gradients, and how data-parallel ranks share them.

Muon's buffers are compact: every rank gets all the sums, and updates the whole matrices that it owns. AdamW's are cut
into equal shares. Tests hold these sizes equal to megatron-core's.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from operator import attrgetter

from k3mega.config.limits import bucket_size
from k3mega.config.stages import Stage
from k3mega.plan.parameters import Parameter, stage_parameters
from k3mega.plan.setup import Setup

_PARAMETER_ALIGNMENT = 64
_BUCKET_ALIGNMENT = 128


@dataclass(frozen=True)
class Buffer:
    """One flat buffer of parameters, which `ranks` data-parallel ranks update together."""

    parameters: list[Parameter]
    ranks: int
    muon: bool
    value_bytes: int
    buckets: list[int]
    """The number of elements in each bucket, padding included."""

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
    """Yields the sizes of AdamW's buckets, each padded so that the ranks get equal shares."""
    multiple = math.lcm(ranks, _BUCKET_ALIGNMENT)
    size = 0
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


def _muon_buckets(parameters: list[Parameter], limit: float) -> Iterator[int]:
    """Yields the sizes of Muon's buckets, which have no padding."""
    size = 0
    for parameter in reversed(parameters):
        size += parameter.size
        if size >= limit:
            yield size
            size = 0
    if size:
        yield size


def _lay_out(parameters: list[Parameter], ranks: int, muon: bool, value_bytes: int, limit: float) -> Buffer:
    buckets = _muon_buckets(parameters, limit) if muon else _adamw_buckets(parameters, ranks, limit)
    return Buffer(parameters, ranks, muon, value_bytes, list(buckets))


def stage_buffers(setup: Setup, stage: Stage) -> list[Buffer]:
    """Groups a stage's trained parameters into buffers: by expert or not, by optimiser, and by precision."""
    layout = setup.layout
    groups: dict[tuple[bool, int, bool, int], list[Parameter]] = defaultdict(list)
    replicas = layout.dp * layout.cp
    # With Transformer Engine, one parameter stands for each of a layer's hundreds of experts.
    for parameter, copies in groupby(filter(attrgetter("is_trained"), stage_parameters(setup, stage))):
        ranks = replicas * layout.tp // layout.ep if parameter.role == "expert" else replicas
        muon = setup.optim.shards_by_matrix and bool(parameter.matrices)
        groups[parameter.role == "expert", ranks, muon, 4 if parameter.fp32 else setup.value_bytes] += copies
    limit = bucket_size(replicas) if layout.fills_buckets(stage) else math.inf
    return [_lay_out(parameters, *key[1:], limit) for key, parameters in groups.items()]


def rank_buffers(setup: Setup, pipeline_rank: int) -> list[Buffer]:
    return [buffer for stage in setup.stages_of(pipeline_rank) for buffer in stage_buffers(setup, stage)]


@dataclass(frozen=True)
class Share:
    """What one rank updates."""

    matrices: Counter[Parameter]
    """The parameters that it updates with Muon, each with its count."""
    elements: int
    movable_bytes: int
    """The bytes of its master weights and optimiser state. An fp32 weight is its own master, and is not counted."""


def largest_share(setup: Setup, buffers: list[Buffer]) -> Share:
    """Returns the largest share of the optimiser's work that a rank owns. `buffers` are those of all its stages."""
    matrices: Counter[Parameter] = Counter()
    for of_experts in (False, True):
        if own := [buffer for buffer in buffers if buffer.muon and buffer.of_experts == of_experts]:
            # megatron-core sorts them by size, and assigns them to ranks 0, 1, ..., n - 1, n - 1, ..., 0, and so on.
            ordered = sorted((each for buffer in own for each in buffer.parameters), key=attrgetter("size"))
            ranks = own[0].ranks
            by_rank = (ordered[rank :: 2 * ranks] + ordered[2 * ranks - 1 - rank :: 2 * ranks] for rank in range(ranks))
            matrices.update(max(by_rank, key=lambda owned: sum(each.size for each in owned)))
    # Each piece is (elements, optimiser states for an element, bytes of a weight).
    pieces = [(each.size * count, 1, setup.value_bytes) for each, count in matrices.items()]
    pieces += [(buffer.size // buffer.ranks, 2, buffer.value_bytes) for buffer in buffers if not buffer.muon]
    movable = sum(4 * size * (states + 1 if value_bytes < 4 else states) for size, states, value_bytes in pieces)
    return Share(matrices, sum(size for size, *_ in pieces), movable)
