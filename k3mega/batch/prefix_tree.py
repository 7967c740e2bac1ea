"""The prefix tree of a batch's documents, in which each shared run of tokens is one segment.

    documents    p q r a b          segments    0: p q r
                 p q r a c d                    1: a      2: x y        children of 0
                 p q r x y                      3: b      4: c d        children of 1

Two documents share a position only if they also agree on the token after it, and on any replayed routes. So a position
has one target and one input to the MTP layer, whichever document it is read for, and the token just before a fork is
repeated in each child.

K3's routes take 3 KB a token. They are never copied here, and are read only where the tokens agree.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np

from k3mega.batch.example import ROUTES
from k3mega.batch.row import Row

NO_PARENT = -1
LEAST_SHARED_SEGMENT = 16
"""The fewest tokens in a shared segment. A shorter run is repeated in each document.

Sharing it would add a level to the tree, and so a call of KDA's scan.
"""
_COMPARED_AT_ONCE = 1 << 17  # values, so that a comparison stops soon after the first difference


class Document(NamedTuple):
    """The positions from `start` to `stop` of one of the batch's rows."""

    row: int
    start: int
    stop: int

    @property
    def length(self) -> int:
        return self.stop - self.start


class Segment(NamedTuple):
    """A run of tokens in a micro-batch's tree. `place` is where one of its `copies` lies in the batch."""

    place: Document
    parent: int
    depth: int
    copies: int


class _Text(NamedTuple):
    """A document, with views of the arrays [tokens, ...] on which another must agree to share its positions."""

    document: Document
    columns: list[np.ndarray]


class PrefixTree:
    """Finds the segments of the documents in some rows. Pads are left out."""

    def __init__(self, rows: Sequence[Row]) -> None:
        self.documents: list[Document] = []
        """The documents in depth-first order, so that those with a common prefix are neighbours."""
        self._paths: list[list[int]] = []
        """The numbers of each document's segments, from its root on."""
        self._lengths: list[int] = []
        """Each segment's number of tokens."""
        # Each entry has texts that agree on some positions, and the path of the segments that are made so far for them.
        pending: list[tuple[list[_Text], int, list[int]]] = []
        if texts := [text for number, row in enumerate(rows) for text in _texts(number, row)]:
            pending.append((texts, 0, []))
        while pending:
            texts, agreed, path = pending.pop()
            fork = _first_difference(texts, agreed)
            length = fork - sum(self._lengths[number] for number in path)
            if length >= (LEAST_SHARED_SEGMENT if len(texts) > 1 else 1):
                path = [*path, len(self._lengths)]
                self._lengths.append(length)
            if len(texts) > 1:
                pending += [(branch, fork, path) for branch in reversed(_branches(texts, fork))]
            else:
                self.documents.append(texts[0].document)
                self._paths.append(path)

    def tokens(self, documents: Sequence[int]) -> int:
        """Counts the tokens of these documents, with those that they share counted once."""
        return sum(self._lengths[number] for number in {number for each in documents for number in self._paths[each]})

    def common_tokens(self, one: int, other: int) -> int:
        """Counts the tokens that two documents share."""
        return self.documents[one].length + self.documents[other].length - self.tokens([one, other])

    def repeated_tokens(self, documents: Sequence[int]) -> Iterator[int]:
        """Yields for each of these documents the length of the prefix that it shares with those before it."""
        seen: set[int] = set()
        for document in documents:
            yield sum(self._lengths[number] for number in self._paths[document] if number in seen)
            seen.update(self._paths[document])

    def subtree(self, documents: Sequence[int]) -> tuple[dict[int, Segment], list[list[int]]]:
        """Returns the segments of these documents alone, by number, and the numbers along each document's path.

        Where only other documents fork, a segment is joined to its parent.
        """
        copies = Counter(number for document in documents for number in self._paths[document])
        segments: dict[int, Segment] = {}
        paths = []
        for document in documents:
            row, start, _ = self.documents[document]
            path: list[int] = []
            for count, joined in groupby(self._paths[document], copies.__getitem__):
                numbers = list(joined)
                place = Document(row, start, start + sum(self._lengths[number] for number in numbers))
                segments.setdefault(numbers[0], Segment(place, path[-1] if path else NO_PARENT, len(path), count))
                path.append(numbers[0])
                start = place.stop
            paths.append(path)
        return segments, paths


def _texts(number: int, row: Row) -> Iterator[_Text]:
    """Yields the documents of a row, without its pads."""
    columns = [row.tokens[0], row.tokens[1], *([row.extras[ROUTES]] if ROUTES in row.extras else [])]
    for start, stop in pairwise([0, *row.lengths.cumsum().tolist()]):
        if stop <= len(row) - row.pads:
            yield _Text(Document(number, start, stop), [values[start:stop] for values in columns])


def _first_difference(texts: list[_Text], start: int) -> int:
    """Returns the first position at which one of the texts ends or differs from another. They agree before `start`."""
    first, *others = texts
    stop = min(text.document.length for text in texts)
    for column, values in enumerate(first.columns):
        width = max(1, values[0].size)
        step = max(1, _COMPARED_AT_ONCE // width)
        for other in others:
            for begin in range(start, stop, step):
                compared = slice(begin, min(stop, begin + step))
                differs = values[compared] != other.columns[column][compared]
                if differs.any():
                    stop = begin + int(differs.argmax()) // width
                    break
    return stop


def _branches(texts: list[_Text], position: int) -> list[list[_Text]]:
    """Groups the texts by what they hold at a position. Each that has ended by then is a group of its own."""
    branches: dict[bytes, list[_Text]] = {}
    for text in texts:
        key = b"".join(values[position : position + 1].tobytes() for values in text.columns)
        branches.setdefault(key, []).append(text)
    ended = [[text] for text in branches.pop(b"", [])]
    return ended + [branches[key] for key in sorted(branches)]
