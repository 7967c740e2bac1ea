"""`reference.ExpertRows` on CPU. It sorts the rows by expert, and makes one product for each expert that has any.

For so few rows, lists in Python are quicker than tensors.
"""

from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from k3mega_kernels.decode_experts import reference
from k3mega_kernels.decode_experts.reference import Matrices
from k3mega_kernels.matmul import padded_rows, takes_one_row, times_columns
from k3mega_kernels.recording import reads_values


class _Sorted(NamedTuple):
    """The order in which the products take the rows."""

    experts: list[int]
    """The rank's own numbers of the experts that have rows."""
    counts: list[int]
    """How many rows each of those experts has, with padding."""
    rows: Tensor
    """The row at each place."""
    tokens: Tensor
    """The token at each place."""
    places: Tensor
    """The place of each row. That of a row for another rank's expert is just past the last."""


@lru_cache(maxsize=1)  # all products of a layer have the same
def _sorted(choices: tuple[int, ...], top_k: int, own: range) -> _Sorted:
    by_expert = defaultdict(list)
    for row, expert in enumerate(choices):
        if expert in own:
            by_expert[expert - own.start].append(row)
    counts = [padded_rows(len(group)) for group in by_expert.values()]
    rows: list[int] = []
    places = [sum(counts)] * len(choices)
    for group, count in zip(by_expert.values(), counts, strict=True):
        for place, row in enumerate(group, len(rows)):
            places[row] = place
        rows += group + group[:1] * (count - len(group))
    order = np.array(rows, np.int64)
    return _Sorted(list(by_expert), counts, *map(torch.from_numpy, (order, order // top_k, np.array(places))))


def _each(matrices: Matrices, experts: Iterable[int], dtype: torch.dtype) -> Iterable[Tensor]:
    """Returns these experts' matrices. Each is unpacked only when it is reached."""
    if matrices.are_plain:
        return map(matrices.stored.__getitem__, experts)
    return (matrices.of(expert, dtype) for expert in experts)


def _product_of_one_token(x: Tensor, each: Iterable[Tensor], top_k: int, height: int) -> Tensor:
    """Multiplies by `top_k` matrices with nothing to sort. x has a row for each of them, or one for all."""
    copies = 1 if takes_one_row(height * x.shape[1]) else padded_rows(1)
    columns = x[:, None].expand(-1, copies, -1).contiguous().mT.unbind() * (top_k // len(x))
    return torch.stack(list(map(torch.mm, each, columns)))[..., 0].contiguous()


@reads_values
def _product(x: Tensor, matrices: Matrices, chosen: Tensor, own: range, are_all_own: bool) -> Tensor:
    tokens, top_k = chosen.shape
    height = matrices.stored.shape[1]
    if tokens == 1 and are_all_own:
        return _product_of_one_token(x, _each(matrices, chosen.tolist()[0], x.dtype), top_k, height)
    order = _sorted(tuple(chosen.numpy().ravel().tolist()), top_k, own)
    columns = x.index_select(0, order.tokens if len(x) == tokens else order.rows).T.split_with_sizes(order.counts, 1)
    products = list(map(times_columns, _each(matrices, order.experts, x.dtype), columns))
    if not are_all_own:
        products.append(x.new_zeros(height, 1))
    return torch.cat(products, 1).T.index_select(0, order.places)


class ExpertRows(reference.ExpertRows):
    def product(self, x: Tensor, matrices: Matrices) -> Tensor:
        return _product(x, matrices, self.chosen, self.own, self.are_all_own)
