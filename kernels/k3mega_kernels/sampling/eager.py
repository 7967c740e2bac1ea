"""`reference.sample` on CPU, where the noise costs far more than all the rest. It draws the same tokens.

Only the rows that are drawn at a temperature get noise, and a few at a time, so that it stays in the processor's cache.
"""

from itertools import batched

import numpy as np
import torch
from torch import Tensor

from k3mega_kernels.sampling.reference import Rows, log_exponentials, tempered, with_log_probs

_VALUES_FOR_A_THREAD = 1 << 16


def sample(logits: Tensor, scores: Tensor, rows: Rows) -> tuple[Tensor, Tensor]:
    """Returns what `reference.sample` does."""
    vocab_size = scores.shape[1]
    values = tempered(scores, rows.temperatures).numpy()
    is_free = rows.given < 0
    chosen = np.where(is_free, values.argmax(1), rows.given)
    rows_at_once = max(1, _VALUES_FOR_A_THREAD * torch.get_num_threads() // vocab_size)
    for block in map(list, batched(np.flatnonzero(is_free & (rows.temperatures > 0)), rows_at_once)):
        noise = log_exponentials(torch.from_numpy(rows.streams[block, None]), vocab_size)
        chosen[block] = (values[block] - noise.numpy()).argmax(1)
    return with_log_probs(torch.from_numpy(chosen)[:, None], logits, rows.temperatures)
