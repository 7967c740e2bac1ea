"""Packs the first rank's examples into rows, and gives each rank only its own."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch.distributed as dist

from k3mega.batch.example import Example
from k3mega.batch.global_batch import GlobalBatch, Totals
from k3mega.batch.row import Row, filler_like, pack, padded
from k3mega.config.layout import Layout
from k3mega.data.chats.packing import fill_rows
from k3mega.objectives.objective import ADVANTAGE, IS_FRESH, TEACHER_LOG_PROB
from k3mega.parallel.groups import Groups


def _rows(examples: list[Example], seq_len: int, multiple: int) -> list[Row]:
    places = fill_rows([example.inputs for example in examples], seq_len)
    rows = [padded(pack([examples[place] for place in own]), seq_len) for own in places]
    for row in rows:
        row.weights[1] = 0  # MTP's loss would teach every sample, good or bad, to the layers below it
    return rows + [filler_like(rows[0])] * (-len(rows) % multiple)


def _is_flat(example: Example) -> bool:
    extras = example.extras
    return (
        TEACHER_LOG_PROB not in extras and not extras[ADVANTAGE].any() and (extras[IS_FRESH] == example.weights).all()
    )


def share_out(examples: list[Example], seq_len: int, layout: Layout, groups: Groups) -> GlobalBatch:
    """Every rank calls it. With routes, a whole batch would be too large to send to each."""
    shares: Any = None
    if not dist.get_rank():
        rows = _rows(examples, seq_len, layout.sequence_multiple)
        trained = sum(int(np.count_nonzero(row.weights[0])) for row in rows)
        totals, size = (
            replace(Totals.of(rows), trained=trained, is_flat=all(map(_is_flat, examples))),
            len(rows) // layout.dp,
        )
        shares = [(totals, rows[first : first + size]) for first in range(0, len(rows), size)]
    own: list[Any] = shares or [None]
    if layout.dp > 1 and not (groups.pp.rank() or groups.tp_cp.rank()):
        dist.scatter_object_list(own := [None], shares, group=groups.dp, group_src=0)
    for group in [groups.tp_cp] * (not groups.pp.rank()) + [groups.pp]:
        if group.size() > 1:
            dist.broadcast_object_list(own, group=group, group_src=0)
    totals, rows = own[0]
    return GlobalBatch(len(rows) * layout.dp, lambda number: rows[number % len(rows)], totals)
