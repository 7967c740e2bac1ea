"""KDA over shared prefixes: each segment's convolution and state continue from its parent's.

Both functions take the kernel that does the work, so the cores in PyTorch and on fla share them. Autograd adds the
children's gradients into their parent's last tokens and final state.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from k3mega.parallel.forks import Forks
from k3mega.parallel.packing import Packing, unsplit_packing

Scan = Callable[[Sequence[Tensor], Packing, Tensor], tuple[Tensor, Tensor]]
"""Runs the delta rule over N documents from their fp32 states, [N, H, K, K]. Returns outputs and final states."""


class _WithHistory(NamedTuple):
    """The segments as separate documents, each of which begins with the last few tokens of its ancestors."""

    packing: Packing
    tokens: Tensor
    """The micro-batch's token that each position of those documents holds."""
    own: Tensor
    """[T]: the position in those documents of each of the micro-batch's tokens, within its own segment."""


class _Level(NamedTuple):
    """The segments of one depth."""

    packing: Packing
    parents: Tensor
    """Each segment's parent, counted from 1 within the level before. It is 0 for a segment with no parent."""


def _on_device(indices: np.ndarray, device: torch.device) -> Tensor:
    return torch.from_numpy(indices).to(device, non_blocking=True)


@lru_cache(maxsize=8)
def _with_history(forks: Forks, history: int, device: torch.device) -> _WithHistory:
    borrowed = np.minimum(forks.starts, history)
    lengths = forks.lengths + borrowed
    tokens = np.concatenate([context[-length:] for context, length in zip(forks.contexts, lengths, strict=True)])
    own = np.arange(forks.lengths.sum()) + np.repeat(borrowed.cumsum(), forks.lengths)
    return _WithHistory(unsplit_packing(lengths, device), _on_device(tokens, device), _on_device(own, device))


@lru_cache(maxsize=8)
def _levels(forks: Forks, device: torch.device) -> list[_Level]:
    levels = []
    first_parent = 0
    for level in forks.levels:
        parents = np.maximum(0, forks.parents[level] - first_parent + 1)
        levels.append(_Level(unsplit_packing(forks.lengths[level], device), _on_device(parents, device)))
        first_parent = level.start
    return levels


def convolve_across_forks(convolve: Callable[[Tensor, Packing], Tensor], x: Tensor, taps: int, forks: Forks) -> Tensor:
    """Convolves x, [T, D], so that each segment's first tokens see its ancestors' last ones.

    `convolve` does that within packed documents. The tokens before a segment may come from several short ancestors.
    """
    documents = _with_history(forks, taps - 1, x.device)
    return convolve(x.index_select(0, documents.tokens), documents.packing).index_select(0, documents.own)


def scan_across_forks(scan: Scan, inputs: Sequence[Tensor], forks: Forks) -> Tensor:
    """Runs the delta rule with one call of `scan` for each depth.

    `inputs` are q, k, v, the decay and beta. They and the result are [T, H, K], but for beta, which is [T, H].
    """
    levels = _levels(forks, inputs[0].device)
    sizes = [int(level.packing.offsets[-1]) for level in levels]
    outputs = []
    _, heads, width = inputs[0].shape
    zeros = inputs[0].new_zeros(1, heads, width, width, dtype=torch.float32)
    finals = zeros[:0]
    for level, own_inputs in zip(levels, zip(*(x.split(sizes) for x in inputs), strict=True), strict=True):
        out, finals = scan(own_inputs, level.packing, torch.cat([zeros, finals]).index_select(0, level.parents))
        outputs.append(out)
    return torch.cat(outputs)
