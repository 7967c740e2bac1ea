"""Made-up micro-batches that between them take every path through the kernels.

fla picks kernels by the count of documents and of their 64-token chunks, each times the heads. With context parallelism
it also matters whether a document crosses into or out of a rank's slice.
"""

from collections.abc import Iterator

import numpy as np

_MOST_DOCUMENTS = 1024
_LAST_THRESHOLD = 4096  # of fla's, in chunks times heads


def trial_documents(tokens: int, ranks: int, heads: int) -> Iterator[np.ndarray]:
    """Documents' lengths in a whole row. Each of the context-parallel `ranks` holds `tokens`, and KDA's `heads`."""
    row = tokens * ranks
    yield np.array([row])
    if ranks > 1:
        yield np.full(ranks, tokens)
    count = 1
    while count <= min(max(_MOST_DOCUMENTS, _LAST_THRESHOLD // heads), tokens // 2):
        # About `count` more on each rank, which start neither where a slice does nor where a chunk does.
        yield np.diff([0, *(np.arange(count * ranks) * tokens // count + min(5, tokens // count - 1)), row])
        count *= 2
