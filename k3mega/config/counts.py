"""Parameter counts in closed form. Tests hold them equal to the built modules'."""

from k3mega.config.model import ModelConfig


def _kda(model: ModelConfig) -> int:
    hidden, kda = model.hidden_size, model.kda
    channels = kda.heads * kda.head_dim
    low_rank = kda.head_dim * (hidden + channels)
    output_gate = hidden * channels if kda.full_rank_gate else low_rank
    vectors = 3 * kda.conv_width * channels + kda.heads + channels + kda.head_dim
    return 4 * hidden * channels + low_rank + output_gate + kda.heads * hidden + vectors


def _mla(model: ModelConfig) -> int:
    hidden, mla = model.hidden_size, model.mla
    query_width = mla.heads * mla.query_dim
    queries = mla.q_rank * (hidden + 1 + query_width) if mla.q_rank else hidden * query_width
    keys = mla.kv_rank * (hidden + 1 + mla.heads * (mla.key_dim + mla.value_dim)) + mla.shared_key_dim * hidden
    return queries + keys + (1 + mla.output_gate) * hidden * mla.heads * mla.value_dim


def _moe(model: ModelConfig, routed_experts: int) -> int:
    hidden, moe = model.hidden_size, model.moe
    latent = moe.latent_size * (2 * hidden + moe.latent_norm) if moe.latent_size else 0
    routed = routed_experts * 3 * (moe.latent_size or hidden) * moe.expert_width
    return routed + latent + 3 * hidden * moe.shared_width + moe.experts * (hidden + 1)


def _input_norm(model: ModelConfig) -> int:
    """A norm, and with AttnRes the query and key gain of the mix before it."""
    return model.hidden_size * (3 if model.attn_res_block else 1)


def layer_parameters(model: ModelConfig, layer: int, routed_experts: int) -> int:
    """One layer's, counting `routed_experts` of its experts. The MTP layer includes its merge and norms."""
    hidden = model.hidden_size
    attention = _mla(model) if model.is_mla(layer) else _kda(model)
    ffn = _moe(model, routed_experts) if model.is_moe(layer) else 3 * hidden * model.dense_width
    others = 2 * hidden * hidden + 5 * hidden if layer == model.layers else 2 * _input_norm(model)
    return attention + ffn + others


def head_parameters(model: ModelConfig) -> int:
    return model.vocab_size * model.hidden_size + _input_norm(model)


def total_parameters(model: ModelConfig) -> int:
    """Everything in a released checkpoint, router biases included. MTP is left out."""
    layers = sum(layer_parameters(model, layer, model.moe.experts) for layer in range(model.layers))
    return model.vocab_size * model.hidden_size + layers + head_parameters(model)


def active_parameters(model: ModelConfig) -> int:
    """Those that one token uses. As in Moonshot's report, the input embedding and MTP are left out."""
    layers = sum(layer_parameters(model, layer, model.moe.top_k) for layer in range(model.layers))
    return layers + head_parameters(model)
