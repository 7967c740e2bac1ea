"""Permutes tokens into rows in Triton, as a counting sort in two kernel launches. `reference` defines the functions.

The tokens are cut into a few spans. The first kernel counts each span's rows for each place. From those counts the
second knows where its span's rows start, and numbers them in the order of the tokens.
Shapes: T tokens with K chosen experts each; P places; N rows.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from k3mega_kernels.permutation.reference import Padding, Permutation, Places

_MOST_SPANS = tl.constexpr(128)  # about one for each of an H100's multiprocessors
_MOST_PLACES = 32
_PAIRS_IN_A_TILE = 2048


@triton.jit
def _place(
    chosen: tl.tensor, tokens: tl.tensor, choice: tl.tensor, end: tl.tensor, first: tl.tensor, EXPERTS: tl.constexpr,
    STRIDE: tl.constexpr, P: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Gives the place of one choice of each token, or -1 if it lies elsewhere or the token is past the `end`."""
    place = tl.load(chosen + tokens * STRIDE + choice, mask=tokens < end, other=0).to(tl.int32) // EXPERTS - first
    return tl.where((tokens < end) & (place >= 0) & (place < P), place, -1)


@triton.jit
def _rows_needed(
    chosen: tl.tensor, tokens: tl.tensor, places: tl.tensor, end: tl.tensor, first: tl.tensor, EXPERTS: tl.constexpr,
    STRIDE: tl.constexpr, P: tl.constexpr, K: tl.constexpr, ONCE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Counts the rows that each token needs at each place, [tokens, places]. With `ONCE` that is one at most."""
    needed = tl.zeros([tokens.shape[0], places.shape[0]], tl.int32)
    for choice in range(K):
        needed += (_place(chosen, tokens, choice, end, first, EXPERTS, STRIDE, P)[:, None] == places).to(tl.int32)
    return tl.minimum(needed, 1) if ONCE else needed


@triton.jit(do_not_specialize=["T", "span", "first"], do_not_specialize_on_alignment=["counts"])
def _count_rows(
    chosen: tl.tensor, counts: tl.tensor, T: tl.tensor, span: tl.tensor, first: tl.tensor, WIDTH: tl.constexpr,
    EXPERTS: tl.constexpr, STRIDE: tl.constexpr, P: tl.constexpr, K: tl.constexpr, ONCE: tl.constexpr,
    TOKENS: tl.constexpr, PLACES: tl.constexpr,
) -> None:  # fmt: skip
    """Fills counts, [spans, P], whose rows are WIDTH apart."""
    number, places = tl.program_id(0), tl.program_id(1) * PLACES + tl.arange(0, PLACES)
    end, total = tl.minimum(T, (number + 1) * span), tl.zeros([PLACES], tl.int32)
    for start in range(number * span, end, TOKENS):
        tokens = start + tl.arange(0, TOKENS).to(tl.int64)
        total += tl.sum(_rows_needed(chosen, tokens, places, end, first, EXPERTS, STRIDE, P, K, ONCE), 0)
    tl.store(counts + number.to(tl.int64) * WIDTH + places, total, mask=places < P)


@triton.jit
def _sum_of_spans(counts: tl.tensor, places: tl.tensor, spans: tl.tensor, P: tl.constexpr) -> tl.tensor:
    """Sums the counts of the first `spans` spans, for these places."""
    numbers = tl.arange(0, _MOST_SPANS).to(tl.int64)[:, None]
    return tl.sum(tl.load(counts + numbers * P + places, mask=(numbers < spans) & (places < P), other=0), 0)


@triton.jit(do_not_specialize=["T", "span", "first", "N"])
def _number_rows(
    chosen: tl.tensor, counts: tl.tensor, token_of_row: tl.tensor, rows_of_token: tl.tensor, choice_of_row: tl.tensor,
    T: tl.tensor, span: tl.tensor, first: tl.tensor, N: tl.tensor, MULTIPLE: tl.constexpr, EXPERTS: tl.constexpr,
    STRIDE: tl.constexpr, P: tl.constexpr, K: tl.constexpr, ONCE: tl.constexpr, TOKENS: tl.constexpr,
    PLACES: tl.constexpr,
) -> None:  # fmt: skip
    """Fills a `Permutation`. Each place's rows are padded to a MULTIPLE."""
    number, block, spans = tl.program_id(0), tl.program_id(1), tl.num_programs(0)
    places, before = block * PLACES + tl.arange(0, PLACES), 0
    for earlier in range(block):
        totals = _sum_of_spans(counts, earlier * PLACES + tl.arange(0, PLACES), spans, P)
        before += tl.sum(tl.cdiv(totals, MULTIPLE) * MULTIPLE)
    totals = _sum_of_spans(counts, places, spans, P)
    padded = tl.cdiv(totals, MULTIPLE) * MULTIPLE
    ends = before + tl.cumsum(padded, 0)
    starts = ends - padded
    if MULTIPLE > 1:
        pads = (starts + totals)[:, None] + tl.arange(0, MULTIPLE)
        is_pad = (pads < ends[:, None]) & (pads < N) & (number == 0)
        tl.store(token_of_row + pads, -1, mask=is_pad)
        tl.store(choice_of_row + pads, -1, mask=is_pad)

    free, end = starts + _sum_of_spans(counts, places, number, P), tl.minimum(T, (number + 1) * span)
    for start in range(number * span, end, TOKENS):
        tokens = start + tl.arange(0, TOKENS).to(tl.int64)
        needed = _rows_needed(chosen, tokens, places, end, first, EXPERTS, STRIDE, P, K, ONCE)
        rows = free + tl.cumsum(needed, 0) - needed  # each token's first at each place
        free += tl.sum(needed, 0)
        if ONCE:
            pairs, has_row = tokens[:, None] * P + places, (needed > 0) & (rows < N)
            tl.store(rows_of_token + pairs, tl.where(has_row, rows, -1), mask=(tokens < end)[:, None] & (places < P))
            tl.store(token_of_row + rows, tokens[:, None], mask=has_row)
            tl.store(choice_of_row + rows, pairs, mask=has_row)
        else:
            for choice in range(K):
                place = _place(chosen, tokens, choice, end, first, EXPERTS, STRIDE, P)
                is_chosen = place[:, None] == places
                row = tl.sum(tl.where(is_chosen, rows, 0), 1)
                rows += is_chosen.to(tl.int32)
                # The program of its place writes a choice. That of the first places also writes those with none.
                is_written = (tl.maximum(place, 0) // PLACES == block) & (tokens < end)
                gets_row = is_written & (place >= 0) & (row < N)
                tl.store(rows_of_token + tokens * K + choice, tl.where(gets_row, row, -1), mask=is_written)
                tl.store(token_of_row + row, tokens, mask=gets_row)
                tl.store(choice_of_row + row, tokens * K + choice, mask=gets_row)


def _spans(chosen: Tensor) -> int:
    return max(1, min(_MOST_SPANS.value, len(chosen) // (_PAIRS_IN_A_TILE // _MOST_PLACES)))


def _launch_shape(chosen: Tensor, places: Places, once: bool) -> tuple[tuple[int, int], dict[str, Any]]:
    """Returns the grid, and the arguments that both kernels take."""
    together = min(_MOST_PLACES, max(4, triton.next_power_of_2(places.count)))
    spans = _spans(chosen)
    assert chosen.stride(1) == 1 or chosen.shape[1] == 1, "a token's choices lie side by side"
    arguments = {
        "T": len(chosen),
        "span": triton.cdiv(len(chosen), spans),
        "first": places.first,
        "EXPERTS": places.experts,
        "STRIDE": chosen.stride(0),
        "P": places.count,
        "K": chosen.shape[1],
        "ONCE": once,
        "TOKENS": _PAIRS_IN_A_TILE // together,
        "PLACES": together,
    }
    return (spans, triton.cdiv(places.count, together)), arguments


def count_tokens(chosen: Tensor, levels: Sequence[Places]) -> Tensor:
    sizes = [places.count for places in levels]
    counts = chosen.new_empty(_spans(chosen), sum(sizes), dtype=torch.int32)
    for places, own_counts in zip(levels, counts.split(sizes, dim=1), strict=True):
        grid, arguments = _launch_shape(chosen, places, once=True)
        _count_rows[grid](chosen, own_counts, WIDTH=sum(sizes), **arguments)
    return counts.sum(0, dtype=torch.int32)


def _permutation(chosen: Tensor, places: Places, once: bool, rows: int, multiple: int = 1) -> Permutation:
    choices = places.count if once else chosen.shape[1]
    shapes = (rows, 1), (len(chosen), choices), (rows, 1)
    permutation = Permutation(*(chosen.new_empty(shape, dtype=torch.int32) for shape in shapes))
    if len(chosen):  # a rank may be sent no token
        grid, arguments = _launch_shape(chosen, places, once)
        counts = chosen.new_empty(grid[0], places.count, dtype=torch.int32)
        _count_rows[grid](chosen, counts, WIDTH=places.count, **arguments)
        _number_rows[grid](chosen, counts, *permutation, N=rows, MULTIPLE=multiple, **arguments)
    return permutation


def by_place(chosen: Tensor, places: Places, rows: int) -> Permutation:
    return _permutation(chosen, places, True, rows)


def by_expert(chosen: Tensor, own: Places, are_all_own: bool, rows: int, padding: Padding | None) -> Permutation:
    if padding is None:
        return _permutation(chosen, own, False, rows)
    return _permutation(chosen, own, False, rows + int(padding.rows.sum()), padding.multiple)
