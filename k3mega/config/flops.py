"""The arithmetic that a model needs, whatever the kernels spend. Recomputation does not count."""

from k3mega.config.counts import active_parameters, head_parameters, layer_parameters
from k3mega.config.model import ModelConfig

# A multiply and an add, once forward and twice backward.
_FLOPS_IN_A_PRODUCT = 6
# For each element of KDA's state: decay, read with the key, write, and read with the query.
KDA_PASSES = 4


def training_flops(model: ModelConfig, tokens: int, attended_pairs: int, frozen: bool = False) -> int:
    """Forward and backward. `attended_pairs` counts each token with itself and the earlier ones of its document."""
    weights = active_parameters(model)
    if model.mtp.enabled:
        weights += layer_parameters(model, model.layers, model.moe.top_k) + head_parameters(model)
    products = _FLOPS_IN_A_PRODUCT - 2 * frozen  # a frozen weight needs no gradient
    mla_layers = sum(map(model.is_mla, model.all_layers))
    states = (len(model.all_layers) - mla_layers) * KDA_PASSES * model.kda.heads * model.kda.head_dim**2
    in_a_pair = mla_layers * model.mla.heads * (model.mla.query_dim + model.mla.value_dim)
    return products * tokens * weights + _FLOPS_IN_A_PRODUCT * (tokens * states + attended_pairs * in_a_pair)


def flops_per_token(model: ModelConfig, document: int, frozen: bool = False) -> float:
    """The mean over a document of that many tokens, in which a token attends to (document + 1) / 2."""
    return training_flops(model, document, document * (document + 1) // 2, frozen) / document
