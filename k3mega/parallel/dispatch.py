"""Moves tokens to their experts and back, with megatron-core's dispatchers. No token is dropped.

In two chunks, every transfer has work to hide behind. Backward runs the same table from right to left.

    travels     chunk 0 out       chunk 1 out         chunk 0 back        chunk 1 back
    computes    `before`          experts, chunk 0    experts, chunk 1    `after`
"""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from k3mega.parallel.transfer import Transfer

Experts = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Takes rows sorted by local expert, how many each expert has, and the rows' weights."""


class _Chunk:
    """Some tokens and their own copy of the dispatcher, which remembers how it sorted them."""

    def __init__(self, dispatcher: Any, tokens: Tensor, weights: Tensor, chosen: Tensor) -> None:
        self._dispatcher = copy.copy(dispatcher)
        self._outgoing = self._dispatcher.dispatch_preprocess(tokens, chosen, weights)

    def send(self) -> None:
        dispatcher, (tokens, weights) = self._dispatcher, self._outgoing
        dispatcher.d2h_event.synchronize()  # an all-to-all needs its sizes on the host
        self._sizes = dispatcher.input_splits.tolist(), dispatcher.output_splits.tolist()
        # The small one goes first: on a GPU with one work queue, a transfer that waits would hold up the compute.
        self._transfer = Transfer(dispatcher.ep_group, *self._sizes, weights, tokens)
        self._outgoing = None

    def receive(self) -> None:
        self._arrived = self._transfer.finish()

    def compute(self, experts: Experts) -> None:
        weights, tokens = self._arrived
        outputs = experts(*self._dispatcher.dispatch_postprocess(tokens, weights))
        self._arrived, self._outgoing = (), self._dispatcher.combine_preprocess(outputs)

    def send_back(self) -> None:
        sent, received = self._sizes
        self._transfer = Transfer(self._dispatcher.ep_group, received, sent, self._outgoing)
        self._outgoing = None

    def receive_back(self) -> Tensor:
        return self._dispatcher.combine_postprocess(*self._transfer.finish())


def through_experts_overlapped[T](
    dispatcher: Any,
    experts: Experts,
    routed: tuple[Tensor, Tensor, Tensor],
    count: int,
    before: Callable[[], T],
    after: Callable[[T], T],
) -> tuple[Tensor, T]:
    """`through_experts` of `routed` in `count` chunks, and `after(before())`, which is any other work."""
    pieces = (tensor.chunk(count) for tensor in routed)
    chunks = [_Chunk(dispatcher, *piece) for piece in zip(*pieces, strict=True)]
    results = []
    chunks[0].send()
    other = before()
    for index, chunk in enumerate(chunks):
        chunk.receive()
        if index > 0:
            chunks[index - 1].send_back()
        if index + 1 < len(chunks):
            chunks[index + 1].send()
        chunk.compute(experts)
        if index > 0:
            results.append(chunks[index - 1].receive_back())
    chunks[-1].send_back()
    other = after(other)
    return torch.cat([*results, chunks[-1].receive_back()]), other


def through_experts(dispatcher: Any, experts: Experts, tokens: Tensor, weights: Tensor, chosen: Tensor) -> Tensor:
    """Each token's weighted sum over its experts. tokens: [T, width]. weights, chosen: [T, all experts]."""
    tokens, weights = dispatcher.dispatch_preprocess(tokens, chosen, weights)
    if dispatcher.ep_size == 1:
        # The rows are already sorted. The dispatcher would copy them twice more, into the same order.
        return dispatcher.combine_postprocess(experts(tokens, chosen.sum(0), weights))
    outputs = experts(*dispatcher.dispatch_postprocess(*dispatcher.token_dispatch(tokens, weights)))
    return dispatcher.combine_postprocess(dispatcher.token_combine(dispatcher.combine_preprocess(outputs)))
