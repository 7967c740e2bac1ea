"""What `precision=fp8` covers, and the shapes that it needs. Weights are stored in bf16 either way."""

import re

from k3mega.base.errors import UserError
from k3mega.config.layout import Layout
from k3mega.config.model import ModelConfig

ALIGNMENT = 16

# The products that run in FP8, forward and backward, by the kind of sublayer and Moonshot's name for the weight.
# Nothing else ever does: not the router, KDA's gates or state, attention, AttnRes, norms, the embedding or the head.
FP8_WEIGHTS = {
    "kda": ("q_proj", "k_proj", "v_proj", "o_proj"),
    "mla": ("q_proj", "q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "g_proj", "o_proj"),
    "ffn": ("gate_proj", "up_proj", "down_proj", "routed_expert_down_proj", "routed_expert_up_proj", "w1", "w2", "w3"),
    "mtp": ("eh_proj",),
}
_NAME = re.compile(r"model\.layers\.(?P<layer>\d+)\.(?P<path>(?:\w+\.)*)(?P<weight>\w+)\.weight")


def is_fp8(model: ModelConfig, name: str) -> bool:
    found = _NAME.fullmatch(name)
    if found is None:
        return False
    if found["path"] == "self_attn.":
        return found["weight"] in FP8_WEIGHTS["mla" if model.is_mla(int(found["layer"])) else "kda"]
    return found["weight"] in FP8_WEIGHTS["ffn" if found["path"] else "mtp"]


def _sizes(model: ModelConfig, tp: int) -> dict[str, int]:
    """Every side of an FP8 weight, as one rank holds it."""
    kda, mla, moe, layers = model.kda, model.mla, model.moe, model.all_layers
    sizes = {"model.hidden_size": model.hidden_size}
    if not all(map(model.is_mla, layers)):
        sizes["model.kda.heads x head_dim / tp"] = kda.heads * kda.head_dim // tp
    if any(map(model.is_mla, layers)):
        sizes["model.mla.q_rank"] = mla.q_rank or 0
        sizes["model.mla.kv_rank + shared_key_dim"] = mla.kv_rank + mla.shared_key_dim
        sizes["model.mla.heads x (key_dim + shared_key_dim) / tp"] = mla.heads * mla.query_dim // tp
        sizes["model.mla.heads x value_dim / tp"] = mla.heads * mla.value_dim // tp
    if not all(map(model.is_moe, layers)):
        sizes["model.dense_width / tp"] = model.dense_width // tp
    if model.moe_layers:
        sizes["model.moe.latent_size"] = moe.latent_size or 0
        sizes["model.moe.expert_width"] = moe.expert_width
        sizes["model.moe.shared_experts x expert_width / tp"] = moe.shared_width // tp
    return sizes


def check_fp8_shapes(model: ModelConfig, layout: Layout, seq_len: int | None) -> None:
    sizes = _sizes(model, layout.tp)
    if seq_len is not None:
        sizes["curriculum.seq_len / (tp x cp)"] = seq_len // (layout.tp * layout.cp)
    if wrong := [f"  {name} is {size}" for name, size in sizes.items() if size % ALIGNMENT]:
        fix = "Change them, or use precision=bf16."
        raise UserError("\n".join([f"precision=fp8 needs multiples of {ALIGNMENT}, but:", *wrong, fix]))
