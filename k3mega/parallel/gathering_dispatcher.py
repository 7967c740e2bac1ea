"""megatron-core's all-to-all dispatcher, for when Transformer Engine's fused permutation is not there."""

from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.transformer.moe.token_dispatcher import MoEAlltoAllTokenDispatcher
from torch import Tensor


class _Copies(torch.autograd.Function):
    """Copies each token to its experts' rows, or sums those rows for each token. Each is the other's gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, token_of_row: Tensor, rows_of_token: Tensor, summing: bool) -> Tensor:
        ctx.arguments = token_of_row, rows_of_token, not summing
        return F.embedding_bag(rows_of_token, x.detach(), mode="sum") if summing else x.index_select(0, token_of_row)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, None, None, None]:
        return _Copies.apply(d_out.contiguous(), *ctx.arguments), None, None, None


class GatheringDispatcher(MoEAlltoAllTokenDispatcher):
    """Its parent scatters and adds, which is slower, and on a GPU rounds after each expert and in no fixed order."""

    def dispatch_preprocess(self, tokens: Tensor, chosen: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        # One channel is enough for the parent to work out the order.
        _, weights = super().dispatch_preprocess(tokens.detach()[:, :1], chosen, weights)
        token_of_row = self.reversed_local_input_permutation_mapping
        self._order = token_of_row, token_of_row.argsort(stable=True).view(len(tokens), -1)
        self.probs = None  # it would keep the router's graph alive
        return _Copies.apply(tokens, *self._order, False), weights

    def combine_postprocess(self, rows: Tensor) -> Tensor:
        return _Copies.apply(rows.contiguous(), *self._order, True)
