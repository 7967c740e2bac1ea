"""Translates between our architecture settings and the `config.json` of Kimi K3, K3.1 or Kimi Linear."""

import json
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from k3mega.config.compose import explain
from k3mega.config.model import MOST_LAYERS, ModelConfig
from k3mega.utils.errors import UserError
from k3mega.utils.files import read_json

MXFP4_FORMAT = "mxfp4-pack-quantized"
MOONSHOT_MLA_EPS = 1e-6
MTP_LOSS_WEIGHT = "k3mega_mtp_loss_weight"
"""The key that marks an MTP layer as ours. Another trainer's may be built otherwise, and is set aside."""
MXFP8_INPUTS = "mxfp8_expert_inputs"
"""Our own key, for a model that was trained with QAT. The release leaves the experts' inputs to each engine."""
_MODEL_TYPES = ("kimi_k3", "kimi_k31", "kimi_k3_text", "kimi_linear")
# Keys whose other values would need maths that K3 does not have.
_REQUIRED = {
    "mla_use_nope": (True, "rotary positions"),
    "moe_router_activation_func": ("sigmoid", "a router that is not sigmoid"),
    "tie_word_embeddings": (False, "tied embeddings"),
    "attention_bias": (False, "biases in attention"),
}
# The same for K3.1's `dsa_config`.
_REQUIRED_OF_INDEXERS = {
    "index_rope_dim": (0, "rotary positions in the indexers"),
    "index_k_norm_type": ("layernorm", "another norm of the indexers' keys"),
    "index_topk_freq": (1, "layers that share their choice of keys"),
}
_INDEXER_SIZES = {"index_topk": "top_k", "index_num_heads": "heads", "index_head_dim": "head_dim"}
"""Our name for each size in `dsa_config`. None is optional, since vLLM's defaults are not K3.1's."""
_UNUSED_OF_INDEXERS = {"indexer_use_fp8": False, "index_skip_topk_offset": 1}
"""The entries of `dsa_config` that k3mega does not use.

The first chooses an engine's precision, and the second matters only where layers share their choice of keys.
"""


def read_architecture(folder: Path) -> ModelConfig:
    """Returns the architecture that a folder's `config.json` describes, or refuses one that K3 cannot express."""
    path = folder / "config.json"
    outer = read_json(path)
    text = outer.get("text_config") or outer
    if not isinstance(text, dict):
        raise UserError(f"{path} has a text_config that is not an object. Restore the file.")
    for key, (value, feature) in _REQUIRED.items():
        if text.get(key, value) != value:
            raise UserError(f"{path} asks for {feature}, with {key}. k3mega supports only {key}={json.dumps(value)}.")
    if outer.get("model_type") not in _MODEL_TYPES:
        raise UserError(f"{path} has model_type {outer.get('model_type')!r}. k3mega reads {', '.join(_MODEL_TYPES)}.")
    if outer["model_type"] == "kimi_k31" and text.get("dsa_config") is None:
        raise UserError(f"{path} has model_type 'kimi_k31', and no dsa_config to describe its indexers. Restore it.")
    try:
        quantised = text.get("quantization_config") or outer.get("quantization_config")
        if quantised and (method := quantised.get("format") or quantised.get("quant_method")) != MXFP4_FORMAT:
            raise ValueError(f"its quantization_config is {method}, and k3mega reads only {MXFP4_FORMAT}")
        return ModelConfig.model_validate(_translate(text))
    except ValidationError as error:
        raise UserError(f"{path} describes an impossible model: {explain(error)}") from None
    except KeyError as error:
        raise UserError(f"{path} lacks the key {error}. Add it.") from None
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise UserError(f"{path} is not supported: {error}.") from None


def rounds_inputs(folder: Path) -> bool:
    """Returns whether the folder's model was trained with QAT, and so rounds its experts' inputs to MXFP8."""
    outer = read_json(folder / "config.json")
    return bool((outer.get("text_config") or outer).get(MXFP8_INPUTS))


def _mla_layers(text: dict[str, Any]) -> list[int]:
    """Returns the numbers of the MLA layers, from 0. Moonshot's lists count from 1."""
    if text.get("layer_types"):  # as transformers saves it
        return [layer for layer, kind in enumerate(text["layer_types"]) if kind == "full_attention"]
    layers = text["num_hidden_layers"]
    linear = text["linear_attn_config"]
    named = sorted(linear["kda_layers"] + linear["full_attn_layers"])
    if len(named) != layers or named != list(range(1, layers + 1)):
        raise ValueError(f"kda_layers and full_attn_layers must name each of layers 1 to {layers} once")
    return sorted(number - 1 for number in linear["full_attn_layers"])


def _sparse(text: dict[str, Any]) -> dict[str, Any]:
    """Returns the settings of sparse attention. It refuses unknown keys, and indexers other than K3.1's."""
    dsa = text.get("dsa_config")
    if dsa is None:
        return {}
    if not isinstance(dsa, dict):
        raise ValueError("dsa_config is not an object")
    if unknown := dsa.keys() - {"dsa_layers", *_INDEXER_SIZES, *_REQUIRED_OF_INDEXERS, *_UNUSED_OF_INDEXERS}:
        raise ValueError(f"dsa_config has the key {min(unknown)!r:.100}, which K3.1's does not")
    for key, (value, feature) in _REQUIRED_OF_INDEXERS.items():
        if dsa.get(key, value) != value:
            raise ValueError(f"it asks for {feature}, and k3mega has only dsa_config.{key}={json.dumps(value)}")
    for key in (*_INDEXER_SIZES, "dsa_layers"):
        if dsa.get(key) is None:
            raise KeyError(f"dsa_config.{key}")
    for key in _INDEXER_SIZES:
        if type(dsa[key]) is not int:
            raise ValueError(f"dsa_config.{key} is {json.dumps(dsa[key]):.100}, and should be a whole number")
    if sorted(dsa["dsa_layers"]) != [layer + 1 for layer in _mla_layers(text)]:
        raise ValueError("dsa_config.dsa_layers must name every MLA layer, counted from 1, and no other")
    return {ours: dsa[theirs] for theirs, ours in _INDEXER_SIZES.items()}


def _dsa_config(model: ModelConfig) -> dict[str, Any]:
    """Returns K3.1's description of a sparse model's indexers."""
    return {
        "dsa_layers": [layer + 1 for layer in model.layers_with("mla")],
        **{theirs: getattr(model.mla.sparse, ours) for theirs, ours in _INDEXER_SIZES.items()},
        **{key: value for key, (value, _) in _REQUIRED_OF_INDEXERS.items()},
        **_UNUSED_OF_INDEXERS,
    }


def _activation(text: dict[str, Any]) -> dict[str, Any]:
    if "hidden_act" not in text and text.get("activation_situ_beta"):
        raise KeyError("hidden_act")  # the default, silu, would ignore the caps
    match text.get("hidden_act", "silu"):
        case "silu":
            return {"gate_cap": None, "up_cap": None}
        case "situ":
            return {
                "gate_cap": text.get("activation_situ_beta") or 1.0,
                "up_cap": text.get("activation_situ_linear_beta"),
            }
        case other:
            raise ValueError(f"hidden_act is {other!r}, and only situ and silu are")


def _moe(text: dict[str, Any]) -> dict[str, Any]:
    experts = text.get("num_experts", text.get("num_local_experts"))
    if not experts:
        return {"first_layer": text["num_hidden_layers"]}
    groups = text.get("num_expert_group", text.get("n_group")) or 1
    if (text.get("topk_group") or 1) < groups:
        raise ValueError(f"it routes within {groups} expert groups, and K3 has none")
    top_k = text.get("num_experts_per_token") or text["num_experts_per_tok"]
    kinds = text.get("mlp_layer_types")  # as transformers saves it
    renormalises = text.get("moe_renormalize", text.get("norm_topk_prob", True))
    # Moonshot's code leaves a lone weight as it is, whatever the key says. transformers obeys the key.
    if renormalises != (top_k > 1) and (top_k > 1 or kinds):
        raise ValueError(f"moe_renormalize is {json.dumps(renormalises)}, and K3 renormalises unless top-k is 1")
    first = kinds.count("dense") if kinds else text.get("first_k_dense_replace", 0)
    if kinds and "dense" in kinds[first:]:
        raise ValueError("mlp_layer_types has a dense layer after a sparse one")
    return {
        "experts": experts,
        "top_k": top_k,
        "expert_width": text["moe_intermediate_size"],
        "shared_experts": text.get("num_shared_experts", text.get("n_shared_experts")) or 0,
        "latent_size": text.get("routed_expert_hidden_size"),
        "latent_norm": text.get("latent_moe_use_norm", False),
        "routed_scale": text.get("routed_scaling_factor", 1.0),
        "first_layer": first,
        "every": 1 if kinds else text.get("moe_layer_freq", 1),
        "balancing": "quantile" if top_k < experts else "none",
    }


def _translate(text: dict[str, Any]) -> dict[str, Any]:
    """Returns our settings for a text config. A missing optional key takes the default of Moonshot's class."""
    for key, value in text.items():
        if key.startswith(("num_", "topk_group")) and not isinstance(value, int | None):
            raise ValueError(f"{key} is {json.dumps(value)}, and should be a whole number")
    if text["num_hidden_layers"] > MOST_LAYERS:
        raise ValueError(f"num_hidden_layers is over the limit of {MOST_LAYERS:,}")
    heads = text["num_attention_heads"]
    if (text.get("num_key_value_heads") or heads) != heads:
        raise ValueError("num_key_value_heads differs from num_attention_heads")
    linear = text.get("linear_attn_config") or {}
    return {
        "vocab_size": text["vocab_size"],
        "hidden_size": text["hidden_size"],
        "layers": text["num_hidden_layers"],
        "mla_layers": _mla_layers(text),
        "attn_res_block": text.get("attn_res_block_size"),
        "dense_width": text["intermediate_size"],
        "norm_eps": text.get("rms_norm_eps", 1e-6),
        "init_std": text.get("initializer_range", 0.02),
        "kda": {
            "heads": linear.get("num_heads") or text["linear_num_heads"],
            "head_dim": linear.get("head_dim") or text["linear_head_dim"],
            "conv_width": linear.get("short_conv_kernel_size") or text["linear_conv_kernel_dim"],
            "gate_lower_bound": linear.get("gate_lower_bound"),
            "full_rank_gate": linear.get("use_full_rank_gate", False),
        },
        "mla": {
            "heads": heads,
            "q_rank": text.get("q_lora_rank"),
            "kv_rank": text["kv_lora_rank"],
            "key_dim": text["qk_nope_head_dim"],
            "shared_key_dim": text["qk_rope_head_dim"],
            "value_dim": text["v_head_dim"],
            "output_gate": text.get("mla_use_output_gate", False),
            "norm_eps": text.get("mla_norm_eps", MOONSHOT_MLA_EPS),
            "sparse": _sparse(text),
        },
        "moe": _moe(text),
        "activation": _activation(text),
        "mtp": {"enabled": True, "loss_weight": text[MTP_LOSS_WEIGHT]} if MTP_LOSS_WEIGHT in text else {},
    }


def text_config(model: ModelConfig) -> dict[str, Any]:
    """Returns Moonshot's text config for an architecture. Every key is written, since readers' defaults differ."""
    kda, mla, moe, activation = model.kda, model.mla, model.moe, model.activation
    is_situ = bool(activation.gate_cap or activation.up_cap)
    situ = {"activation_situ_beta": activation.gate_cap, "activation_situ_linear_beta": activation.up_cap}
    return {
        "architectures": ["KimiLinearForCausalLM"],
        "model_type": "kimi_linear",
        "vocab_size": model.vocab_size,
        "hidden_size": model.hidden_size,
        "num_hidden_layers": model.layers,
        "attn_res_block_size": model.attn_res_block,
        "intermediate_size": model.dense_width,
        "rms_norm_eps": model.norm_eps,
        "initializer_range": model.init_std,
        "linear_attn_config": {
            "kda_layers": [layer + 1 for layer in model.layers_with("kda")],
            "full_attn_layers": [layer + 1 for layer in model.layers_with("mla")],
            "num_heads": kda.heads,
            "head_dim": kda.head_dim,
            "short_conv_kernel_size": kda.conv_width,
            "gate_lower_bound": kda.gate_lower_bound,
            "use_full_rank_gate": kda.full_rank_gate,
        },
        "num_attention_heads": mla.heads,
        "num_key_value_heads": mla.heads,
        "q_lora_rank": mla.q_rank,
        "kv_lora_rank": mla.kv_rank,
        "qk_nope_head_dim": mla.key_dim,
        "qk_rope_head_dim": mla.shared_key_dim,
        "v_head_dim": mla.value_dim,
        "mla_use_nope": True,
        "mla_use_output_gate": mla.output_gate,
        **({"dsa_config": _dsa_config(model)} if mla.sparse.top_k else {}),
        # Our own key. Moonshot's format has none for this.
        **({"mla_norm_eps": mla.norm_eps} if mla.norm_eps != MOONSHOT_MLA_EPS else {}),
        "hidden_act": "situ" if is_situ else "silu",
        **(situ if is_situ else {}),
        "num_experts": moe.experts,
        "num_experts_per_token": moe.top_k,
        "num_shared_experts": moe.shared_experts,
        "moe_intermediate_size": moe.expert_width,
        "routed_expert_hidden_size": moe.latent_size,
        "latent_moe_use_norm": moe.latent_norm,
        "routed_scaling_factor": moe.routed_scale,
        "first_k_dense_replace": moe.first_layer,
        "moe_layer_freq": moe.every,
        "moe_renormalize": moe.top_k > 1,
        "moe_router_activation_func": "sigmoid",
        "topk_method": "noaux_tc",
        "use_grouped_topk": True,
        "num_expert_group": 1,
        "topk_group": 1,
        "num_nextn_predict_layers": 0,
        "tie_word_embeddings": False,
    }
