"""Layers to pipeline stages, and what crosses each boundary."""

from dataclasses import dataclass
from functools import cache
from itertools import accumulate, pairwise

from k3mega.config.counts import head_parameters, layer_parameters
from k3mega.config.model import ModelConfig


@dataclass(frozen=True)
class Stage:
    """Stage `index` runs on pipeline rank `index % pp`. Blocks are numbered as in the AttnRes bank."""

    index: int
    layers: range
    cached_blocks: range
    """Those that this rank already holds from its earlier stage."""
    received_blocks: range
    """Those that arrive with the running sum."""


@cache
def balanced_cuts(model: ModelConfig, count: int) -> tuple[int, ...]:
    """The first layers of stages 1 onwards: whole AttnRes blocks if there are enough, else whole layers."""
    blocks = range(0, model.layers, model.attn_res_block or 1)
    starts = blocks if len(blocks) >= count else range(model.layers)
    # Active parameters stand for compute. The last stage also runs the head, twice with MTP.
    costs = [layer_parameters(model, layer, model.moe.top_k) for layer in model.all_layers]
    before = list(accumulate(costs, initial=0))
    total = before[-1] + head_parameters(model) * (1 + model.mtp.enabled)

    @cache
    def best(first: int, stages: int) -> tuple[int, int, tuple[int, ...]]:
        """The slowest stage, then the sum of squares, then the cuts, for the layers from starts[first] on."""
        if stages == 1:
            cost = total - before[starts[first]]
            return cost, cost**2, ()
        choices = []
        for following in range(first + 1, len(starts) - stages + 2):
            cost = before[starts[following]] - before[starts[first]]
            slowest, squares, cuts = best(following, stages - 1)
            choices.append((max(cost, slowest), cost**2 + squares, (starts[following], *cuts)))
        return min(choices)

    return best(0, count)[2]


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
