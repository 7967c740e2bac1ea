"""The parameters that one rank holds, in the order of the modules'. Tests hold them equal to the built model's."""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Literal

from k3mega.config.fp8 import FP8_WEIGHTS
from k3mega.config.stages import Stage
from k3mega.plan.setup import SUBLAYERS, Part, Setup

Role = Literal["column", "row", "whole", "expert", "key_value", "vocabulary", "vector"]
_SPLIT_BY_TP = ("column", "row", "key_value", "vocabulary")
_FP8_TABLE = {"kda": "kda", "mla": "mla", "dense": "ffn", "moe": "ffn", "mtp_merge": "mtp"}


@dataclass(frozen=True)
class Matrix:
    """At its whole size."""

    name: str
    outputs: int
    inputs: int
    head_rows: int = 0
    """Rows of a piece, if per-head Muon cuts it."""


@dataclass(frozen=True, eq=False)
class Parameter:
    role: Role
    shape: tuple[int, int]
    """On this rank. Whatever is not a matrix counts as one row."""
    matrices: tuple[Matrix, ...] = ()
    """Those that it fuses."""
    fp8: bool = False
    fp32: bool = False
    is_replicated: bool = False
    """Whether each tensor-parallel rank has a copy."""
    is_tied: bool = False
    """Whether it is the embedding, of which the MTP stage has a copy."""

    @property
    def size(self) -> int:
        return self.shape[0] * self.shape[1]


class _Maker:
    def __init__(self, setup: Setup, part: Part) -> None:
        self.setup = setup
        self._fp8_names = FP8_WEIGHTS.get(_FP8_TABLE.get(part, ""), ()) if setup.fp8 else ()

    def linear(self, role: Role, *matrices: Matrix) -> Parameter:
        tp = self.setup.layout.tp if role in _SPLIT_BY_TP else 1
        outputs, inputs = sum(matrix.outputs for matrix in matrices), matrices[0].inputs
        shape = (outputs, inputs // tp) if role == "row" else (outputs // tp, inputs)
        return Parameter(role, shape, matrices, matrices[0].name in self._fp8_names, is_replicated=role == "whole")

    def vector(self, size: int, split: bool = False, fp32: bool = False) -> Parameter:
        return Parameter("vector", (1, size // self.setup.layout.tp if split else size), (), False, fp32, not split)

    def ffn(self, width: int) -> list[Parameter]:
        hidden = self.setup.model.hidden_size
        gate_up = self.linear("column", Matrix("gate_proj", width, hidden), Matrix("up_proj", width, hidden))
        return [gate_up, self.linear("row", Matrix("down_proj", hidden, width))]


def _kda(make: _Maker) -> list[Parameter]:
    hidden, kda = make.setup.model.hidden_size, make.setup.model.kda
    channels = kda.heads * kda.head_dim
    vectors = [
        make.vector(size, split=True, fp32=True) for size in (3 * channels * kda.conv_width, kda.heads, channels)
    ]
    qkv = [Matrix(f"{name}_proj", channels, hidden, kda.head_dim) for name in "qkv"]
    gate = Matrix("g_proj", channels, hidden)
    if not kda.full_rank_gate:
        down, up = Matrix("g_a_proj", kda.head_dim, hidden), Matrix("g_b_proj", channels, kda.head_dim)
        wide = [make.linear("column", *qkv), make.linear("whole", down), make.linear("column", up)]
    elif make.setup.fp8:
        wide = [make.linear("column", *qkv), make.linear("column", gate)]
    else:
        wide = [make.linear("column", *qkv, gate)]
    return [
        *vectors,
        make.vector(kda.head_dim, fp32=True),
        *wide,
        make.linear("whole", Matrix("f_a_proj", kda.head_dim, hidden), Matrix("b_proj", kda.heads, hidden)),
        make.linear("column", Matrix("f_b_proj", channels, kda.head_dim)),
        make.linear("row", Matrix("o_proj", hidden, channels)),
    ]


def _mla(make: _Maker) -> list[Parameter]:
    hidden, mla = make.setup.model.hidden_size, make.setup.model.mla
    values = mla.heads * mla.value_dim
    found = [make.linear("key_value", Matrix("kv_b_proj", mla.heads * mla.key_dim + values, mla.kv_rank, mla.key_dim))]
    if mla.q_rank:
        found += [make.linear("whole", Matrix("q_a_proj", mla.q_rank, hidden)), make.vector(mla.q_rank)]
    name = "q_b_proj" if mla.q_rank else "q_proj"
    return [
        *found,
        make.linear("column", Matrix(name, mla.heads * mla.query_dim, mla.q_rank or hidden, mla.query_dim)),
        make.linear("whole", Matrix("kv_a_proj_with_mqa", mla.kv_rank + mla.shared_key_dim, hidden)),
        make.vector(mla.kv_rank),
        *[make.linear("column", Matrix("g_proj", values, hidden))] * mla.output_gate,
        make.linear("row", Matrix("o_proj", hidden, values)),
    ]


def _moe(make: _Maker) -> list[Parameter]:
    setup, hidden, moe = make.setup, make.setup.model.hidden_size, make.setup.model.moe
    width = moe.latent_size or hidden
    found = [make.linear("whole", Matrix("gate", moe.experts, hidden))]
    # Transformer Engine has a parameter for each expert, and the `local` back end stacks them.
    separate, stacked = (setup.local_experts, 1) if setup.te else (1, setup.local_experts)
    found += [make.linear("expert", *[Matrix("w1", moe.expert_width, width)] * 2 * stacked)] * separate
    found += [make.linear("expert", *[Matrix("w2", width, moe.expert_width)] * stacked)] * separate
    if moe.latent_size:
        found.append(make.linear("whole", Matrix("routed_expert_down_proj", width, hidden)))
        found += [make.vector(width)] * moe.latent_norm
        found.append(make.linear("whole", Matrix("routed_expert_up_proj", hidden, width)))
    return found + make.ffn(moe.shared_width) if moe.shared_experts else found


@lru_cache(maxsize=256)
def part_parameters(setup: Setup, part: Part) -> list[Parameter]:
    """Without the norms and AttnRes sites between the parts."""
    model, make = setup.model, _Maker(setup, part)
    match part:
        case "kda":
            return _kda(make)
        case "mla":
            return _mla(make)
        case "dense":
            return make.ffn(model.dense_width)
        case "moe":
            return _moe(make)
        case "mtp_merge":
            return [make.linear("whole", Matrix("eh_proj", model.hidden_size, 2 * model.hidden_size))]
        case "embedding" | "head":
            return [Parameter("vocabulary", (model.vocab_size // setup.layout.tp, model.hidden_size))]


def stage_parameters(setup: Setup, stage: Stage) -> list[Parameter]:
    model, parts = setup.model, setup.parts(stage)
    of = {part: part_parameters(setup, part) for part in {part for part, _ in parts}}
    gain = [_Maker(setup, "head").vector(model.hidden_size)]
    site = gain * (3 if model.attn_res_block else 1)
    found = [replace(each, is_tied=model.mtp.enabled and setup.layout.pp > 1) for each in of.get("embedding", [])]
    for part, layer in parts:
        found += site + of[part] if part in SUBLAYERS and layer < model.layers else []
    if "head" not in of:
        return found
    found += site
    if model.mtp.enabled:
        attention, ffn = (of[part] for part, layer in parts if part in SUBLAYERS and layer == model.layers)
        found += gain * 2 + of["mtp_merge"] + gain + attention + gain + ffn + gain
    return found + of["head"]
