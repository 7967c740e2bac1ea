"""The finished blocks that every later site reads."""

import copy
from collections.abc import Callable, Sequence
from typing import Self

from torch import Tensor

from k3mega_kernels.attn_res import eager


class Bank:
    """Each block is [T, D]. They stay separate tensors, so that no site copies them."""

    def __init__(
        self, kernel: Callable[[Sequence[Tensor], Tensor, Tensor, float], Tensor] = eager.mix_and_norm
    ) -> None:
        self._kernel = kernel
        self.blocks: tuple[Tensor, ...] = ()

    def plus(self, *blocks: Tensor) -> Self:
        """A larger bank. This one does not change, since a recomputed sublayer will read it again."""
        larger = copy.copy(self)
        larger.blocks = (*self.blocks, *blocks)
        return larger

    def mix_and_norm(self, running_sum: Tensor, query: Tensor, gain: Tensor, eps: float) -> Tensor:
        """`reference.mix_and_norm` of the blocks and the running sum."""
        return self._kernel([*self.blocks, running_sum], query, gain, eps)
