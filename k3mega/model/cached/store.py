"""The hybrid cache's memory: one pool of equal blocks, each of which can take either role.

    a state     every KDA layer's recurrent state and last convolution inputs, for one sequence
    a page      every MLA layer's latents, for as many tokens as fit in a state's bytes

So a few long sequences and many short ones draw on the same budget. The engine decides who holds which block.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from k3mega.config.model import ModelConfig

SCRATCH_STATE, SCRATCH_PAGE, FIRST_BLOCK = 0, 1, 2
"""Pads write to the first two blocks."""
_FP32, _ALIGNMENT_BYTES = 4, 16
_PAGE_MULTIPLE, _PAGE_WITHOUT_KDA, _PAGE_WITHOUT_MLA = 16, 256, 2**40


@dataclass(frozen=True)
class BlockShape:
    model: ModelConfig
    tp: int
    dtype: torch.dtype
    """Of latents. States are in fp32."""

    @property
    def state(self) -> tuple[int, int, int]:
        """Of one layer on one rank, as is `tail`."""
        return self.model.kda.heads // self.tp, self.model.kda.head_dim, self.model.kda.head_dim

    @property
    def tail(self) -> tuple[int, int]:
        return self.model.kda.conv_width - 1, 3 * math.prod(self.state[:2])

    @property
    def latent(self) -> int:
        """Every tensor-parallel rank has all of it."""
        return self.model.mla.kv_rank + self.model.mla.shared_key_dim

    def state_bytes(self, layers: Sequence[int]) -> int:
        return sum(not self.model.is_mla(n) for n in layers) * (math.prod(self.state) + math.prod(self.tail)) * _FP32

    def token_bytes(self, layers: Sequence[int]) -> int:
        return sum(map(self.model.is_mla, layers)) * self.latent * self.dtype.itemsize

    @cached_property
    def has_states(self) -> bool:
        return self.state_bytes(self.model.all_layers) > 0

    @cached_property
    def page_tokens(self) -> int:
        """The same on every pipeline rank."""
        state, token = self.state_bytes(self.model.all_layers), self.token_bytes(self.model.all_layers)
        if not (state and token):
            return _PAGE_WITHOUT_KDA if token else _PAGE_WITHOUT_MLA
        return max(1, state // token // _PAGE_MULTIPLE) * _PAGE_MULTIPLE

    def pages(self, tokens: int) -> int:
        return 0 if self.page_tokens == _PAGE_WITHOUT_MLA else -(-tokens // self.page_tokens)

    def block_bytes(self, layers: Sequence[int]) -> int:
        """On the rank that has those layers. It is a whole number of latents, so that they lie in rows."""
        size = max(1, self.state_bytes(layers), self.token_bytes(layers) * self.page_tokens)
        return size + -size % math.lcm(self.latent * self.dtype.itemsize, _ALIGNMENT_BYTES)


class Store:
    def __init__(self, shape: BlockShape, layers: Sequence[int], blocks: int, device: torch.device) -> None:
        self.shape = shape
        self.pool = torch.empty(blocks, shape.block_bytes(layers) // _FP32, dtype=torch.float32, device=device)
        rows = self.pool.view(shape.dtype).view(-1, shape.latent)
        self.rows_in_a_block = len(rows) // blocks
        mla = [layer for layer in layers if shape.model.is_mla(layer)]
        self.latents = {layer: rows[place * shape.page_tokens :] for place, layer in enumerate(mla)}
        """[rows, latent] for each MLA layer. A page starts at its block's first row."""
        self.states: dict[int, Tensor] = {}
        self.tails: dict[int, Tensor] = {}
        """[blocks, ...] for each KDA layer, as are `states`."""
        first = 0
        for views, size in ((self.states, shape.state), (self.tails, shape.tail)):
            for layer in (layer for layer in layers if layer not in mla):
                views[layer] = self.pool[:, first : first + math.prod(size)].unflatten(1, size)
                first += math.prod(size)
        self.pool[:FIRST_BLOCK] = 0
