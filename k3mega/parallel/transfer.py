"""An all-to-all that travels while other work runs, in forward and in backward.

Autograd undoes operations in the opposite order. So whatever ran between a transfer's start and its finish also runs,
in backward, between the start and the finish of the gradients' journey back.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup


class _Exchange:
    """Buffers stay here until they have arrived, so autograd never holds one that is still being written."""

    def __init__(self, group: ProcessGroup, sent: list[int], received: list[int]) -> None:
        self._group, self._sent, self._received = group, sent, received
        self._in_flight: list[tuple[Any, Tensor]] = []

    def start(self, tensors: Sequence[Tensor], back: bool) -> None:
        sent, received = (self._received, self._sent) if back else (self._sent, self._received)
        for tensor in tensors:
            arriving = tensor.new_empty(sum(received), *tensor.shape[1:])
            work = dist.all_to_all_single(arriving, tensor.contiguous(), received, sent, self._group, async_op=True)
            self._in_flight.append((work, arriving))

    def finish(self) -> tuple[Tensor, ...]:
        in_flight, self._in_flight = self._in_flight, []
        for work, _ in in_flight:
            work.wait()  # with NCCL it is the stream that waits, not the host
        return tuple(arriving for _, arriving in in_flight)


class _Start(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, exchange: _Exchange, *tensors: Tensor) -> Tensor:
        ctx.exchange = exchange
        exchange.start(tensors, back=False)
        return tensors[0].new_empty(0)  # only links the two nodes

    @staticmethod
    def backward(ctx: Any, _link: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.exchange.finish()


class _Finish(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, exchange: _Exchange, _link: Tensor) -> tuple[Tensor, ...]:
        ctx.exchange = exchange
        return exchange.finish()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[None, Tensor]:
        ctx.exchange.start(gradients, back=True)
        return None, gradients[0].new_empty(0)


class Transfer:
    """It starts when it is made. Each tensor sends `sent[r]` of its rows to rank r, and gets `received[r]` from it."""

    def __init__(self, group: ProcessGroup, sent: list[int], received: list[int], *tensors: Tensor) -> None:
        self._exchange = _Exchange(group, sent, received)
        self._link = _Start.apply(self._exchange, *tensors)

    def finish(self) -> tuple[Tensor, ...]:
        return _Finish.apply(self._exchange, self._link)
