"""`model.scale=N`: a family of K3s, from tens of thousands of active parameters to K3's own size and beyond.

One number, the ideal width, picks a member. Every size is K3's, times that width over K3's hidden size, and is then
rounded to what the kernels take. No size shrinks as the width grows, so bisection finds the member nearest to N.
"""

import math
from bisect import bisect_left
from collections.abc import Collection
from functools import cache, partial
from itertools import groupby

from omegaconf import DictConfig, OmegaConf

from k3mega.config.model import ModelConfig
from k3mega.config.schema import Config
from k3mega.config.tree import as_tree, flatten
from k3mega.utils.errors import UserError

SCALE = "model.scale"
TOKENS_PER_PARAMETER = "curriculum.tokens_per_parameter"

_K3 = ModelConfig()
_WIDTHS = (*range(16, 512), *range(512, 2048, 16), *range(2048, 4 * _K3.hidden_size + 1, 128))
_GPU_WIDTH = 512
"""The width from which a member has K3's own heads, key-value latent and number of experts."""
_ATTN_RES_BLOCKS = 8
_FURTHEST = 1.5
"""A scale is refused if the nearest member is more than this many times too large or too small."""

Sizes = dict[str, int]
"""Values of settings, by their dotted names."""


def _rounded(value: float, multiple: int) -> int:
    return max(1, math.floor(value / multiple + 0.5)) * multiple


def _sizes_at(width: int) -> Sizes:
    """Returns the sizes of the member with this ideal width."""
    ratio = width / _K3.hidden_size
    # Matrices are whole tiles: of 16 as FP8 needs, and from `_GPU_WIDTH` on of 128, which is FP8's scaling block.
    tile = next(tile for tile in (128, 64, 32, 16) if width >= 4 * tile or tile == 16)
    # SGLang's AttnRes kernel needs a multiple of 1024. In a narrower model, that step would be too coarse for a ladder.
    hidden_tile = 1024 if width >= 2048 else 256 if width >= 1024 else tile
    heads = ratio * _K3.kda.heads * _K3.kda.head_dim / tile
    heads = _rounded(heads, 8 if heads >= 24 else 4 if width >= _GPU_WIDTH else 1)  # for tensor parallelism
    layers = max(_K3.kda_per_mla + 1, _rounded(ratio * _K3.layers, 1))
    # With all 896 experts, a small model would be mostly router, and each expert would see almost no tokens.
    sparsity = min(1, width / _GPU_WIDTH)
    top_k = max(2, _rounded(sparsity * _K3.moe.top_k, 1))
    return {
        "model.hidden_size": _rounded(width, hidden_tile),
        "model.layers": layers,
        "model.attn_res_block": math.ceil(layers / _ATTN_RES_BLOCKS),
        "model.dense_width": _rounded(ratio * _K3.dense_width, tile),
        "model.kda.heads": heads,
        "model.kda.head_dim": tile,
        "model.mla.heads": heads,
        "model.mla.q_rank": _rounded(ratio * (_K3.mla.q_rank or 0), tile),
        "model.mla.kv_rank": max(16, tile * tile // 32),
        "model.mla.key_dim": tile,
        "model.mla.shared_key_dim": max(16, tile // 2),
        "model.mla.value_dim": tile,
        "model.moe.experts": _rounded(top_k * sparsity * _K3.moe.experts / _K3.moe.top_k, 8),
        "model.moe.top_k": top_k,
        "model.moe.expert_width": _rounded(ratio * _K3.moe.expert_width, tile),
        "model.moe.shared_experts": _K3.moe.shared_experts,
        "model.moe.latent_size": _rounded(ratio * (_K3.moe.latent_size or 0), tile),
    }


SIZE_SETTINGS = tuple(_sizes_at(_K3.hidden_size))
"""The settings that `model.scale` decides."""


@cache
def family() -> list[Sizes]:
    """Returns the sizes of every member, from the smallest to the largest."""
    return [sizes for sizes, _ in groupby(map(_sizes_at, _WIDTHS))]


def matrix_parameters(sizes: Sizes, vocab_size: int) -> int:
    """Counts the active parameters in a member's matrices.

    `model_description` has the exact count of any model, but it needs finished settings. This one leaves out the norms
    and convolutions, which are under a tenth of the smallest member.
    """
    size = {key.rpartition(".")[2]: value for key, value in sizes.items()}
    hidden, layers, head_dim, latent = size["hidden_size"], size["layers"], size["head_dim"], size["latent_size"]
    channels = size["heads"] * head_dim
    kda = hidden * (5 * channels + head_dim + size["heads"]) + head_dim * channels
    queries = size["q_rank"] * (hidden + channels + size["heads"] * size["shared_key_dim"])
    keys_and_values = hidden * (size["kv_rank"] + size["shared_key_dim"]) + 2 * size["kv_rank"] * channels
    mla = queries + keys_and_values + 2 * hidden * channels
    experts = 3 * size["expert_width"] * (size["top_k"] * latent + size["shared_experts"] * hidden)
    moe = experts + hidden * (size["experts"] + 2 * latent)
    mla_layers = math.ceil(layers / (_K3.kda_per_mla + 1))
    mixers = mla_layers * mla + (layers - mla_layers) * kda
    return mixers + 3 * hidden * size["dense_width"] + (layers - 1) * moe + vocab_size * hidden


def _nearest(scale: float, vocab_size: int) -> Sizes:
    count = partial(matrix_parameters, vocab_size=vocab_size)
    above = bisect_left(family(), scale, key=count)
    neighbours = family()[max(0, above - 1) : above + 1]
    return min(neighbours, key=lambda sizes: abs(math.log(count(sizes)) - math.log(scale)))


def sizes_of(scale: float, vocab_size: int) -> Sizes:
    """Returns the sizes of the member whose active parameters, with a head of `vocab_size`, are nearest to `scale`."""
    sizes = _nearest(scale, vocab_size)
    if not scale / _FURTHEST <= matrix_parameters(sizes, vocab_size) <= scale * _FURTHEST:
        least, most = (matrix_parameters(family()[end], vocab_size) for end in (0, -1))
        raise UserError(
            f"No K3 has about {SCALE}={scale:g} active parameters. With a head for model.vocab_size={vocab_size}, they "
            f"have from {least:.2g} to {most:.2g}. Choose a scale in that range."
        )
    return sizes


def _request(tree: DictConfig) -> Config:
    """Validates the few settings that this module reads, before the others are complete."""
    return Config.model_validate(
        {
            "model": {"scale": tree.model.scale, "vocab_size": tree.model.vocab_size},
            "curriculum": {"tokens_per_parameter": tree.curriculum.tokens_per_parameter},
        }
    )


def _own_sizes(model: ModelConfig) -> set[str]:
    """Returns the sizes of a scaled model that are not the family's, since an override or an ablation set them."""
    if model.scale is None:
        return set()
    values = flatten(as_tree(model), "model.")
    return {key for key, size in _nearest(model.scale, model.vocab_size).items() if values[key] != size}


def apply_scale(tree: DictConfig, kept: Collection[str], before: ModelConfig | None = None) -> bool:
    """Writes the sizes of `model.scale` into `tree`, but for those in `kept`, and returns whether it did.

    A size that is null stays so, since that switches a mechanism off. `before` is the stored model that `tree` came
    from. It keeps all its sizes if the scale is its own, and otherwise those that were not the family's.
    """
    model = _request(tree).model
    if model.scale is None or (before and model.scale == before.scale):
        return False
    kept = {*kept, *(_own_sizes(before) if before else ())}
    for key, size in sizes_of(model.scale, model.vocab_size).items():
        if key not in kept and OmegaConf.select(tree, key) is not None:
            OmegaConf.update(tree, key, size)
    if "model.mla_layers" not in kept:  # a list of layers suits only the depth that it was written for
        tree.model.mla_layers = None
    return True


def apply_tokens_per_parameter(tree: DictConfig, given: Collection[str], is_resolved: bool) -> bool:
    """Sets the run's tokens from `curriculum.tokens_per_parameter`, and returns whether it did.

    It counts the parameters of the family's member, so a size gets the same tokens under every override and ablation.
    `given` has the command line's keys. A stored run of the same scale `is_resolved`, and keeps its tokens.
    """
    curriculum = tree.curriculum
    if curriculum.tokens_per_parameter is None:
        return False
    if other := next((key for key in ("curriculum.tokens", "data.epochs", "rl.steps") if key in given), None):
        if TOKENS_PER_PARAMETER in given:
            raise UserError(f"{other} and {TOKENS_PER_PARAMETER} both set the run's length. Remove one of them.")
        curriculum.tokens_per_parameter = None  # the user's budget wins over a recipe's
        return False
    if is_resolved and TOKENS_PER_PARAMETER not in given:
        return False
    request = _request(tree)
    model = request.model
    ratio = request.curriculum.tokens_per_parameter
    if model.scale is None or ratio is None:
        raise UserError(f"{TOKENS_PER_PARAMETER} needs {SCALE}. Add that, or give curriculum.tokens in its place.")
    tokens = ratio * matrix_parameters(sizes_of(model.scale, model.vocab_size), model.vocab_size)
    if not curriculum.phases:
        curriculum.tokens = math.ceil(tokens)
        return True
    phases = Config.model_validate({"curriculum": {"phases": OmegaConf.to_container(curriculum.phases, resolve=True)}})
    shares = {name: phase.tokens for name, phase in phases.curriculum.phases.items()}
    for name, share in shares.items():
        curriculum.phases[name].tokens = math.ceil(tokens * share / sum(shares.values()))
    return True


def derived_settings(config: Config) -> set[str]:
    """Returns the settings whose values follow from the run's `model.scale` and `curriculum.tokens_per_parameter`."""
    if config.model.scale is None:
        return set()
    derived = set(SIZE_SETTINGS) - _own_sizes(config.model)
    if config.curriculum.tokens_per_parameter:
        derived |= {"curriculum.tokens", *(f"curriculum.phases.{name}.tokens" for name in config.curriculum.phases)}
    return derived
