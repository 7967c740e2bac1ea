"""Draws tokens by the Gumbel-max rule: argmax(score / temperature - log E), with an exponential E for each token.

E is a hash of the row's stream and the token.

Shapes: N rows, V logits in a row.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

# SplitMix64's constants. Products wrap around, in int64 as in uint64.
STEP, FIRST, SECOND = (x - 2**64 for x in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))


class Rows(NamedTuple):
    """How to draw from each row. The arrays are on the host, and are [N]."""

    temperatures: np.ndarray
    """The fp32 temperatures. 0 takes the highest score, and gives its log-probability at 1."""
    streams: np.ndarray
    """The int64 seeds of the noise."""
    given: np.ndarray
    """The int64 id of a token that is only to be scored, or -1."""


def hashed[T: (Tensor, np.ndarray)](x: T) -> T:
    """Applies SplitMix64's mixing function to int64 values."""
    for shift, factor in ((30, FIRST), (27, SECOND)):
        x = (x ^ (x >> shift) & (2 ** (64 - shift) - 1)) * factor
    return x ^ (x >> 31) & (2**33 - 1)


def _column(values: np.ndarray, like: Tensor) -> Tensor:
    return torch.from_numpy(values).to(like.device, non_blocking=True)[:, None]


def log_exponentials(streams: Tensor, vocab_size: int) -> Tensor:
    """Returns the logarithm of exponential noise E, as [N, vocab_size].

    The smallest E let a rare token win, and fp32 holds those finely.
    """
    bits = hashed(streams + torch.arange(vocab_size, device=streams.device) * STEP) & (2**63 - 1)
    uniform = bits.float() * 2.0**-63
    return uniform.clamp_(2.0**-63, 1 - 2.0**-24).neg_().log1p_().neg_().log_()


def tempered(x: Tensor, temperatures: np.ndarray) -> Tensor:
    """Divides each row by its temperature, or by 1 if that is 0. It may also shift the row, so that none overflows."""
    if set(temperatures.tolist()) <= {0, 1}:
        return x
    return (x - x.amax(1, keepdim=True)) / _column(np.where(temperatures == 0, np.float32(1), temperatures), x)


def with_log_probs(chosen: Tensor, logits: Tensor, temperatures: np.ndarray) -> tuple[Tensor, Tensor]:
    """Returns the `chosen` ids, which are given as [N, 1], and their log-probabilities. Both results are [N]."""
    return chosen.flatten(), tempered(logits, temperatures).log_softmax(1).gather(1, chosen).flatten()


def sample(logits: Tensor, scores: Tensor, rows: Rows) -> tuple[Tensor, Tensor]:
    """Draws a token from each row of `scores`, and returns the ids with their log-probabilities under `logits`.

    logits: fp32 [N, V]. scores: fp32 [N, vocab_size], which is at most V. Both results are [N].
    """
    scores = tempered(scores, rows.temperatures)
    if rows.temperatures.any():
        noise = log_exponentials(_column(rows.streams, scores), scores.shape[1])
        scores = scores - noise * _column(rows.temperatures > 0, scores)
    chosen = scores.argmax(1, keepdim=True)
    if rows.given.max() >= 0:
        given = _column(rows.given, scores)
        chosen = torch.where(given < 0, chosen, given)
    return with_log_probs(chosen, logits, rows.temperatures)
