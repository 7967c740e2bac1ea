"""The arithmetic that a model needs, whatever the kernels spend. Recomputation does not count."""

from k3mega.config.curriculum import with_sparse_attention
from k3mega.config.model import ModelConfig
from k3mega.model_description.counts import active_parameters, head_parameters, layer_parameters
from k3mega.model_description.mixers import mixer_of

# A multiply and an add, once forward and twice backward.
_FLOPS_IN_A_PRODUCT = 6


def training_flops(
    model: ModelConfig, tokens: int, attended_pairs: int, frozen: bool = False, warms_up_indexers: bool = False
) -> int:
    """Counts the FLOPs of the forward and backward passes over `tokens`.

    `attended_pairs` counts each token with itself and with the earlier tokens of its document.
    """
    if warms_up_indexers:
        return _warm_up_flops(model, tokens, attended_pairs)
    weights = active_parameters(model)
    if model.mtp.enabled:
        weights += layer_parameters(model, model.layers, model.moe.top_k) + head_parameters(model)
    products = _FLOPS_IN_A_PRODUCT - (2 if frozen else 0)  # a frozen weight needs no gradient
    mixers = [mixer_of(model, layer) for layer in model.all_layers]
    mixing = sum(mixer.multiply_adds(model, tokens, attended_pairs) for mixer in mixers)
    forward_only = sum(mixer.forward_only_multiply_adds(model, tokens, attended_pairs) for mixer in mixers)
    return products * tokens * weights + round(_FLOPS_IN_A_PRODUCT * mixing + 2 * forward_only)


def _warm_up_flops(model: ModelConfig, tokens: int, attended_pairs: int) -> int:
    """Counts the indexers' warm-up: the dense model's forward pass, and both passes of the indexers' scores."""
    dense = with_sparse_attention(model, model.mla.sparse.model_copy(update={"top_k": None}))
    scores = sum(mixer_of(model, layer).indexer_multiply_adds(model, attended_pairs) for layer in model.all_layers)
    return training_flops(dense, tokens, attended_pairs) // 3 + round(_FLOPS_IN_A_PRODUCT * scores)


def flops_per_token(model: ModelConfig, document: int, frozen: bool = False, warms_up_indexers: bool = False) -> float:
    """Returns the mean FLOPs of a token in a document of that length."""
    return training_flops(model, document, document * (document + 1) // 2, frozen, warms_up_indexers) / document
