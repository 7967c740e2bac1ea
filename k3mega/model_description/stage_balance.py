"""Chooses where to cut the layers into pipeline stages, so that the slowest stage is as fast as can be."""

import math
from functools import cache
from itertools import accumulate

from k3mega.config.model import ModelConfig
from k3mega.config.rates import FP8_EFFICIENCY, GEMM_EFFICIENCY
from k3mega.model_description.counts import head_parameters, layer_parameters
from k3mega.model_description.mixers import mixer_of

_ALIGNMENT_WORTH = 1.05


def _times(model: ModelConfig, seq_len: int, fp8: bool) -> list[int]:
    """Estimates a token's time in each layer, and then in the head with MTP, in multiply-adds at a GPU's peak."""
    rate = 2 * FP8_EFFICIENCY if fp8 else GEMM_EFFICIENCY
    times = [
        round(
            3 * layer_parameters(model, layer, model.moe.top_k) / rate
            + mixer_of(model, layer).mixing_time(model, seq_len)
        )
        for layer in model.all_layers
    ]
    head = 3 * head_parameters(model) * (2 if model.mtp.enabled else 1) / GEMM_EFFICIENCY
    return [*times[: model.layers], round(head + sum(times[model.layers :]))]


def _most_even(before: list[int], starts: list[int], count: int, walls: range) -> tuple[float, float, tuple[int, ...]]:
    """Finds the most even cuts into `count` stages, among the layers in `starts`.

    Returns the slowest stage's time, the sum of the times' squares, and the cuts. `before[n]` is the time of all layers
    before layer n. No stage may cross a layer number in `walls`.
    """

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
    """Returns the first layers of stages 1 onwards. The last stage may be left with only the head and MTP.

    Stages are whole AttnRes blocks if there are enough. Otherwise each stays inside one, unless the blocks cannot
    all have as many stages, and that costs time.
    """
    before = list(accumulate(_times(model, seq_len, fp8), initial=0))
    blocks = range(0, model.layers, model.attn_res_block or 1)
    if len(blocks) >= count:
        return _most_even(before, [*blocks, model.layers], count, range(0))[2]
    inside, free = (_most_even(before, list(range(model.layers + 1)), count, walls) for walls in (blocks, range(0)))
    return (inside if count % len(blocks) == 0 or inside[0] <= _ALIGNMENT_WORTH * free[0] else free)[2]
