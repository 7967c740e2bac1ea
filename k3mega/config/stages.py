"""Layers to pipeline stages, and what crosses each boundary."""

import math
from dataclasses import dataclass
from functools import cache
from itertools import accumulate, pairwise

from k3mega.config.counts import head_parameters, layer_parameters
from k3mega.config.flops import KDA_PASSES
from k3mega.config.model import ModelConfig
from k3mega.config.rates import ATTENTION_EFFICIENCY, FP8_EFFICIENCY, GEMM_EFFICIENCY, KDA_BACKWARD, KDA_EFFICIENCY

_ALIGNMENT_WORTH = 1.05


@dataclass(frozen=True)
class Stage:
    """Stage `index` runs on pipeline rank `index % pp`. Blocks are numbered as in the AttnRes bank."""

    index: int
    layers: range
    cached_blocks: range
    """Those that this rank already holds from its earlier stage."""
    received_blocks: range
    """Those that arrive with the running sum."""


def _times(model: ModelConfig, seq_len: int, fp8: bool) -> list[int]:
    """A token's, in each layer and then in the head with MTP. The unit is one multiplication at a GPU's peak."""
    kda, mla = model.kda, model.mla
    in_kda = (1 + KDA_BACKWARD) * KDA_PASSES * kda.heads * kda.head_dim**2 / KDA_EFFICIENCY
    in_mla = seq_len / 2 * mla.heads * (4 * mla.query_dim + 3 * mla.value_dim) / ATTENTION_EFFICIENCY
    rate = 2 * FP8_EFFICIENCY if fp8 else GEMM_EFFICIENCY
    times = [
        round(3 * layer_parameters(model, layer, model.moe.top_k) / rate + (in_mla if model.is_mla(layer) else in_kda))
        for layer in model.all_layers
    ]
    head = 3 * head_parameters(model) * (1 + model.mtp.enabled) / GEMM_EFFICIENCY
    return [*times[: model.layers], round(head + sum(times[model.layers :]))]


def _evenest(before: list[int], starts: list[int], count: int, walls: range) -> tuple[float, float, tuple[int, ...]]:
    """The slowest stage, the sum of squares, and the cuts among `starts`. No stage reaches across one of `walls`."""

    @cache
    def best(first: int, stages: int) -> tuple[float, float, tuple[int, ...]]:
        wall = next((each for each in walls if each > starts[first]), math.inf)
        if stages == 1:
            time = before[-1] - before[starts[first]] if wall == math.inf else math.inf
            return time, time**2, ()
        choices = [(math.inf, math.inf, ())]
        for following in range(first + 1, len(starts) - stages + 2):
            if starts[following] > wall:
                break
            time = before[starts[following]] - before[starts[first]]
            slowest, squares, cuts = best(following, stages - 1)
            choices.append((max(time, slowest), time**2 + squares, (starts[following], *cuts)))  # type: ignore[arg-type]
        return min(choices)

    return best(0, count)


@cache
def balanced_cuts(model: ModelConfig, count: int, seq_len: int, fp8: bool) -> tuple[int, ...]:
    """The first layers of stages 1 onwards. The last stage may be left with only the head and MTP.

    Stages are whole AttnRes blocks if there are enough. Otherwise each stays inside one, unless the blocks cannot
    all have as many stages, and that costs time.
    """
    before = list(accumulate(_times(model, seq_len, fp8), initial=0))
    blocks = range(0, model.layers, model.attn_res_block or 1)
    if len(blocks) >= count:
        return _evenest(before, [*blocks, model.layers], count, range(0))[2]
    inside, free = (_evenest(before, list(range(model.layers + 1)), count, walls) for walls in (blocks, range(0)))
    return (inside if count % len(blocks) == 0 or inside[0] <= _ALIGNMENT_WORTH * free[0] else free)[2]


def make_stages(model: ModelConfig, cuts: tuple[int, ...], pp: int) -> tuple[Stage, ...]:
    stages: list[Stage] = []
    for index, (first, end) in enumerate(pairwise((0, *cuts, model.layers))):
        held = model.snapshots_before(stages[index - pp].layers.stop) if index >= pp else 0
        stages.append(Stage(index, range(first, end), range(held), range(held, model.snapshots_before(first))))
    return tuple(stages)


def describe_stages(stages: tuple[Stage, ...], pp: int) -> list[str]:
    lines = []
    for stage in stages:
        received = f"receives {len(stage.received_blocks) + 1} x hidden" if stage.index else "embedding"
        head = ", head" if stage is stages[-1] else ""
        layers = f", layers {stage.layers[0]}-{stage.layers[-1]}" if stage.layers else ""
        lines.append(f"stage {stage.index} on pipeline rank {stage.index % pp}: {received}{layers}{head}")
    return lines
