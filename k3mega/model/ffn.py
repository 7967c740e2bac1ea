"""The SiTU-GLU feed-forward network of the dense layers and the shared experts."""

from collections.abc import Callable
from functools import partial

from megatron.core.transformer import MegatronModule
from torch import Tensor

from k3mega.model.builder import Builder
from k3mega.model.cached.passes import CachedPass
from k3mega.model.saved import shelf
from k3mega.parallel.packing import Packing


def bind_glu(make: Builder) -> Callable[[Tensor, Tensor | None], Tensor]:
    activation = make.config.k3.activation
    kernel = partial(make.leaves.glu, gate_cap=activation.gate_cap, up_cap=activation.up_cap)

    def glu(x: Tensor, weights: Tensor | None) -> Tensor:
        """`weights` are the router's, in a routed expert."""
        if weights is None or not make.config.k3_layout.recomputes("glu"):
            return kernel(shelf.quantisable(x), weights)
        return shelf.remade(lambda *inputs: (kernel(*inputs),), shelf.quantisable(x), weights)[0]

    return glu


class FeedForward(MegatronModule):
    def __init__(self, make: Builder) -> None:
        super().__init__(make.config)
        self.gate_up = make.linear("gate_proj", "up_proj")
        self.glu = bind_glu(make)
        self.down = make.linear("down_proj")

    def forward(self, x: Tensor, _packing: Packing | CachedPass) -> Tensor:
        """[T, hidden] -> [T, hidden]."""
        return self.down(self.widen(x))

    def widen(self, x: Tensor) -> Tensor:
        return self.glu(self.gate_up(x), None)
