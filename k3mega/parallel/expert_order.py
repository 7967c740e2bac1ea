"""Copies each token to a row for each of its experts, sorted by expert, and sums those rows again."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

SumRows = Callable[[Tensor, Tensor], Tensor]


class _Sums(torch.autograd.Function):
    """Copying a token to its rows and summing its rows are each the other's gradient, so neither has to scatter."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, rows: Tensor, inverse: Tensor, kernel: SumRows) -> Tensor:
        ctx.arguments = inverse, rows, kernel
        return kernel(x, rows)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, None, None, None]:
        return _Sums.apply(d_out.contiguous(), *ctx.arguments), None, None, None


class ExpertOrder:
    """T tokens with K experts each make N = T K rows."""

    def __init__(self, experts: Tensor, sum_rows: SumRows) -> None:
        """experts: [T, K]."""
        self._kernel = sum_rows
        choice_of_row = experts.flatten().int().argsort(stable=True)
        self._choice_of_row, self._token_of_row = choice_of_row, (choice_of_row // experts.shape[1])[:, None]
        rows = torch.arange(experts.numel(), device=experts.device)
        self._rows_of_token = torch.empty_like(rows).scatter_(0, choice_of_row, rows).view(experts.shape)

    def rows(self, tokens: Tensor) -> Tensor:
        """[T, D] -> [N, D]."""
        return _Sums.apply(tokens, self._token_of_row, self._rows_of_token, self._kernel)

    def row_weights(self, weights: Tensor) -> Tensor:
        """[T, K] -> [N]."""
        return weights.flatten().gather(0, self._choice_of_row)

    def token_sums(self, rows: Tensor) -> Tensor:
        """[N, D] -> [T, D]."""
        return _Sums.apply(rows.contiguous(), self._rows_of_token, self._token_of_row, self._kernel)
