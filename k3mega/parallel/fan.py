"""Which rows are copies of which token, when rows are sorted by where they go.

Copying tokens to their rows and summing each token's rows are each the other's gradient, so neither has to scatter.
"""

from typing import NamedTuple

import torch
from torch import Tensor


class Fan(NamedTuple):
    """T tokens with K choices each make N rows. All are int32, with -1 for none."""

    token_of_row: Tensor  # [N, 1]
    rows_of_token: Tensor  # [T, K]
    choice_of_row: Tensor  # [N, 1], among all T K


def fan_out(places: Tensor, count: int, padding: Tensor | None = None) -> Fan:
    """places: int32 [T, K]. The `count` choices with the lowest places get a row, so the host need not look at them.

    padding: [places], on the host: the empty rows that follow each place's.
    """
    sorted_places, choices = (x[:count] for x in places.flatten().sort(stable=True))
    rows = torch.arange(count, dtype=torch.int32, device=places.device)
    choice_of_row = choices.int()
    if padding is not None:
        rows += (padding.cumsum(0) - padding).int().to(places.device, non_blocking=True)[sorted_places]
        choice_of_row = rows.new_full([count + int(padding.sum())], -1).index_put_([rows], choice_of_row)
    rows_of_token = torch.full_like(places, -1)
    rows_of_token.view(-1).scatter_(0, choices, rows)
    return Fan(choice_of_row[:, None] // places.shape[1], rows_of_token, choice_of_row[:, None])
