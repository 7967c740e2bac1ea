"""The one list of the model's weights, under Moonshot's names.

The modules, the parameter counts, the planner, FP8 and Hugging Face files all read it. Shapes are those of the whole
model, and a matrix is [outputs, inputs].
"""

import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Literal

from k3mega.config.model import ModelConfig

Init = Literal["normal", "zeros", "ones", "conv", "dt_bias", "adapter"]
ROWS, COLUMNS = 0, 1
ANY_EXPERT = "experts.*"
"""In a name, it stands for each routed expert: K3 has 82,000 of them."""
_LAYER, _EXPERT = re.compile(r"model\.layers\.(\d+)\."), re.compile(r"\bexperts\.\d+")


@dataclass(frozen=True)
class Weight:
    name: str
    shape: tuple[int, ...]
    split: int | None = None
    """The axis that tensor parallelism splits."""
    init: Init = "normal"
    head_rows: tuple[int, ...] = ()
    """The repeating row counts into which per-head Muon cuts it."""
    fp8: bool = False
    """Whether its products run in FP8 under `precision=fp8`."""
    fp32: bool = False
    """Whether it stays in fp32 in every precision, as it does in the released files."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_routed_expert(self) -> bool:
        return ANY_EXPERT in self.name or bool(_EXPERT.search(self.name))


def _matrix(
    name: str, outputs: int, inputs: int, split: int | None = None, fp8: bool = False, heads: tuple[int, ...] = ()
) -> Weight:
    return Weight(f"{name}.weight", (outputs, inputs), split, head_rows=heads, fp8=fp8)


def _gain(name: str, width: int, fp32: bool = False) -> Weight:
    return Weight(f"{name}.weight", (width,), init="ones", fp32=fp32)


def _under(prefix: str, weights: Iterable[Weight]) -> Iterator[Weight]:
    return (replace(weight, name=f"{prefix}.{weight.name}") for weight in weights)


def kda_weights(model: ModelConfig) -> Iterator[Weight]:
    hidden, kda = model.hidden_size, model.kda
    channels = kda.heads * kda.head_dim
    yield Weight("A_log", (kda.heads,), ROWS, "zeros", fp32=True)
    yield Weight("dt_bias", (channels,), ROWS, "dt_bias", fp32=True)
    for name in "qkv":
        yield _matrix(f"{name}_proj", channels, hidden, ROWS, fp8=True, heads=(kda.head_dim,))
    for name in "qkv":
        yield Weight(f"{name}_conv1d.weight", (channels, 1, kda.conv_width), ROWS, "conv", fp32=True)
    yield _matrix("f_a_proj", kda.head_dim, hidden)
    yield _matrix("f_b_proj", channels, kda.head_dim, ROWS)
    yield _matrix("b_proj", kda.heads, hidden)
    if kda.full_rank_gate:
        yield _matrix("g_proj", channels, hidden, ROWS)
    else:
        yield _matrix("g_a_proj", kda.head_dim, hidden)
        yield _matrix("g_b_proj", channels, kda.head_dim, ROWS)
    yield _gain("o_norm", kda.head_dim, fp32=True)
    yield _matrix("o_proj", hidden, channels, COLUMNS, fp8=True)


def mla_weights(model: ModelConfig) -> Iterator[Weight]:
    hidden, mla = model.hidden_size, model.mla
    queries, values = mla.heads * mla.query_dim, mla.heads * mla.value_dim
    if mla.q_rank:
        yield _matrix("q_a_proj", mla.q_rank, hidden, fp8=True)
        yield _gain("q_a_layernorm", mla.q_rank)
        yield _matrix("q_b_proj", queries, mla.q_rank, ROWS, fp8=True, heads=(mla.query_dim,))
    else:
        yield _matrix("q_proj", queries, hidden, ROWS, fp8=True, heads=(mla.query_dim,))
    yield _matrix("kv_a_proj_with_mqa", mla.kv_rank + mla.shared_key_dim, hidden, fp8=True)
    yield _gain("kv_a_layernorm", mla.kv_rank)
    yield _matrix("kv_b_proj", mla.heads * mla.key_dim + values, mla.kv_rank, ROWS, heads=(mla.key_dim, mla.value_dim))
    if mla.output_gate:
        yield _matrix("g_proj", values, hidden, ROWS, fp8=True)
    yield _matrix("o_proj", hidden, values, COLUMNS, fp8=True)


def ffn_weights(model: ModelConfig, width: int) -> Iterator[Weight]:
    yield _matrix("gate_proj", width, model.hidden_size, ROWS, fp8=True)
    yield _matrix("up_proj", width, model.hidden_size, ROWS, fp8=True)
    yield _matrix("down_proj", model.hidden_size, width, COLUMNS, fp8=True)


def moe_weights(model: ModelConfig) -> Iterator[Weight]:
    hidden, moe = model.hidden_size, model.moe
    latent = moe.latent_size or hidden
    yield _matrix("gate", moe.experts, hidden)
    yield Weight("gate.e_score_correction_bias", (moe.experts,), init="zeros", fp32=True)
    if moe.latent_size:
        yield _matrix("routed_expert_down_proj", latent, hidden, fp8=True)
    yield _matrix(f"{ANY_EXPERT}.w1", moe.expert_width, latent, fp8=True)  # the gate
    yield _matrix(f"{ANY_EXPERT}.w3", moe.expert_width, latent, fp8=True)  # up
    yield _matrix(f"{ANY_EXPERT}.w2", latent, moe.expert_width, fp8=True)  # down
    if moe.latent_size:
        if moe.latent_norm:
            yield _gain("routed_expert_norm", latent)
        yield _matrix("routed_expert_up_proj", hidden, latent, fp8=True)
    if moe.shared_experts:
        yield from _under("shared_experts", ffn_weights(model, moe.shared_width))


def mtp_weights(model: ModelConfig) -> Iterator[Weight]:
    """What the MTP layer has beside an ordinary layer's."""
    hidden = model.hidden_size
    yield from (_gain(name, hidden) for name in ("enorm", "hnorm", "shared_head.norm"))
    yield _matrix("eh_proj", hidden, 2 * hidden, fp8=True)


def _reader_weights(model: ModelConfig, site: str, norm: str, mixes: bool) -> Iterator[Weight]:
    """A norm, and with AttnRes the query and the key gain of the mix before it."""
    if mixes:
        yield Weight(f"{site}_proj.weight", (1, model.hidden_size), init="zeros")
        yield _gain(f"{site}_norm", model.hidden_size)
    yield _gain(norm, model.hidden_size)


def layer_weights(model: ModelConfig, layer: int) -> dict[str, Weight]:
    """By their names within the layer. The MTP layer's number is `model.layers`."""
    return _layer_weights(model, model.is_mla(layer), model.is_moe(layer), layer == model.layers)


@lru_cache(maxsize=64)
def _layer_weights(model: ModelConfig, is_mla: bool, is_moe: bool, is_mtp: bool) -> dict[str, Weight]:
    mixes = bool(model.attn_res_block) and not is_mtp
    weights = [
        *_reader_weights(model, "self_attention_res", "input_layernorm", mixes),
        *_under("self_attn", mla_weights(model) if is_mla else kda_weights(model)),
        *_reader_weights(model, "mlp_res", "post_attention_layernorm", mixes),
        *(
            _under("block_sparse_moe", moe_weights(model))
            if is_moe
            else _under("mlp", ffn_weights(model, model.dense_width))
        ),
        *(mtp_weights(model) if is_mtp else ()),
    ]
    return {weight.name: weight for weight in weights}


def outer_weights(model: ModelConfig) -> dict[str, Weight]:
    """The embedding, and what follows the last layer."""
    weights = [
        _matrix("model.embed_tokens", model.vocab_size, model.hidden_size, ROWS),
        *_reader_weights(model, "model.output_attn_res", "model.norm", bool(model.attn_res_block)),
        _matrix("lm_head", model.vocab_size, model.hidden_size, ROWS),
    ]
    return {weight.name: weight for weight in weights}


def find_weight(model: ModelConfig, name: str) -> Weight:
    """By its whole name, such as `model.layers.1.block_sparse_moe.experts.7.w1.weight`."""
    if not (layer := _LAYER.match(name)):
        return outer_weights(model)[name]
    return replace(layer_weights(model, int(layer[1]))[_EXPERT.sub(ANY_EXPERT, name[layer.end() :])], name=name)


def released_weights(model: ModelConfig, with_mtp: bool = False) -> Iterator[Weight]:
    """Every tensor of a Hugging Face folder, in the order of its files. Moonshot's have no MTP layer."""
    yield from outer_weights(model).values()
    for layer in range(model.layers + with_mtp):
        weights = list(_under(f"model.layers.{layer}", layer_weights(model, layer).values()))
        expert = [weight for weight in weights if weight.is_routed_expert]
        for weight in weights:
            if not weight.is_routed_expert:
                yield weight
            elif weight is expert[0]:
                for number in range(model.moe.experts):
                    yield from (replace(x, name=x.name.replace(ANY_EXPERT, f"experts.{number}")) for x in expert)
