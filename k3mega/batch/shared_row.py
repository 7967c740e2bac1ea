"""A micro-batch on the host, in which each shared prefix is stored once."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from k3mega.batch.example import ROUTES
from k3mega.batch.prefix_tree import NO_PARENT, Document, PrefixTree
from k3mega.batch.row import NO_TARGET, Row, filler


@dataclass(frozen=True)
class SharedRow:
    """The S segments of some documents laid end to end in T tokens, and the E targets of those documents.

    The segments are sorted by depth, then longest first, and the pads come last. The layers run on the tokens, and the
    head runs on the targets. Those are listed document by document, so a shared token is scored once for each document
    that trains on it, with that document's weight and extras. Targets with no weight are left out.
    """

    tokens: np.ndarray
    """int64 [2, T]: each token and the next one."""
    routes: np.ndarray | None
    """[T, MoE layers, top_k]: the routes to replay, as in `Packing`."""
    lengths: np.ndarray
    """[S]: each segment's number of tokens."""
    parents: np.ndarray
    """[S]: each segment's parent, or -1."""
    copies: np.ndarray
    """[S]: how many documents pass through each segment."""
    predictors: np.ndarray
    """[E]: the token that predicts each target."""
    targets: np.ndarray
    """int64 [2, E]: the targets of the two heads. A last entry of no weight keeps E above 0."""
    weights: np.ndarray
    """float32 [2, E]: the targets' loss weights."""
    extras: dict[str, np.ndarray]
    """[E, ...]: the examples' extras at each target, by name."""
    origins: np.ndarray
    """[E - 1]: each target's position in the global batch's rows, laid end to end."""


def trained_positions(rows: Sequence[Row], document: Document) -> np.ndarray:
    """Returns the positions in a document whose targets have weight, for either head."""
    return np.flatnonzero(rows[document.row].weights[:, document.start : document.stop].any(0))


def shared_row(rows: Sequence[Row], tree: PrefixTree, documents: Sequence[int], width: int) -> SharedRow:
    """Lays out these documents of the tree in a row of `width` tokens."""
    segments, paths = tree.subtree(documents)
    order = sorted(segments, key=lambda number: (segments[number].depth, -segments[number].place.length))
    places = [segments[number].place for number in order]
    index_of = {number: index for index, number in enumerate(order)} | {NO_PARENT: NO_PARENT}
    offsets = np.cumsum([0, *(place.length for place in places)])
    parents = [index_of[segments[number].parent] for number in order]
    pads = filler(width - int(offsets[-1]))

    trained: list[tuple[int, np.ndarray]] = []  # for each document, its row and the positions in it that have weight
    predictors = []
    for document, path in zip(documents, paths, strict=True):
        row, start, _ = tree.documents[document]
        positions = trained_positions(rows, tree.documents[document])
        own_tokens = np.concatenate([np.arange(*offsets[index_of[number] :][:2]) for number in path])
        trained.append((row, start + positions))
        predictors.append(own_tokens[positions])

    like = rows[0]
    routes = None
    if ROUTES in like.extras:
        parts = (rows[row].extras[ROUTES][start:stop] for row, start, stop in places)
        routes = _joined(parts, like.extras[ROUTES], zeros=len(pads))
    return SharedRow(
        tokens=np.hstack([*(rows[row].tokens[:2, start:stop] for row, start, stop in places), pads.tokens[:2]]),
        routes=routes,
        lengths=np.array([*np.diff(offsets), *pads.lengths], np.int64),
        parents=np.array(parents + [NO_PARENT] * len(pads.lengths)),
        copies=np.array([segments[number].copies for number in order] + [0] * len(pads.lengths)),
        predictors=np.concatenate([*predictors, [0]]),
        targets=np.hstack([*(rows[row].tokens[1:, own] for row, own in trained), np.full((2, 1), NO_TARGET)]),
        weights=np.hstack([*(rows[row].weights[:, own] for row, own in trained), np.zeros((2, 1), np.float32)]),
        extras={
            name: _joined((rows[row].extras[name][own] for row, own in trained), values, zeros=1)
            for name, values in like.extras.items()
            if name != ROUTES
        },
        origins=np.concatenate([np.arange(0), *(row * len(like) + own for row, own in trained)]),
    )


def _joined(parts: Iterable[np.ndarray], like: np.ndarray, zeros: int) -> np.ndarray:
    """Joins arrays along their first axis, and adds `zeros` entries of zeros, shaped as those of `like`."""
    return np.concatenate([*parts, np.zeros((zeros, *like.shape[1:]), like.dtype)])
