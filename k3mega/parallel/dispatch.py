"""Moves tokens to their experts and back."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

Experts = Callable[[Tensor, Tensor, Tensor], Tensor]


def through_experts(dispatcher: Any, experts: Experts, tokens: Tensor, weights: Tensor, chosen: Tensor) -> Tensor:
    """Each token's weighted sum over its experts, by one of megatron-core's dispatchers. No token is dropped.

    tokens: [T, width]. weights, chosen: [T, all experts]. `experts` takes rows sorted by local expert, how many
    each has, and the rows' weights.
    """
    tokens, weights = dispatcher.dispatch_preprocess(tokens, chosen, weights)
    if dispatcher.ep_size == 1:
        # The rows are already sorted. The dispatcher would copy them twice more, into the same order.
        return dispatcher.combine_postprocess(experts(tokens, chosen.sum(0), weights))
    outputs = experts(*dispatcher.dispatch_postprocess(*dispatcher.token_dispatch(tokens, weights)))
    return dispatcher.combine_postprocess(dispatcher.token_combine(dispatcher.combine_preprocess(outputs)))
