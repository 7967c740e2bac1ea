"""Draws tokens by the Gumbel-max rule: argmax(log p - log E), with an exponential E for each token of the vocabulary.

E is a hash of the seed, the position and the token. So a draw depends on no other request and no earlier draw. A draft
that is drawn with the same E can be accepted just when it equals the model's own draw, which then stays exact.

The order is that of vLLM and transformers: penalties and grammar, temperature, top_k, top_p, min_p.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from k3mega.inference.logits_processor import Adjustment, LogitsProcessor
from k3mega.inference.request import NO_TOKEN, Request, Token
from k3mega_kernels.sampling.reference import STEP, Rows, hashed, sample, tempered

_LOWEST_TEMPERATURE = 1e-30
_HIGHEST_TEMPERATURE = 1e30


class Draw(NamedTuple):
    """One token to draw or to score, from one row of logits."""

    request: Request
    position: int
    """The token's position in its sequence."""
    given: int = NO_TOKEN
    """A prompt's token, which is only scored."""
    processor: LogitsProcessor | None = None
    speculative: tuple[int, ...] = ()
    """The tokens just before this one that the scheduler has not accepted yet."""


class Drawn(NamedTuple):
    """The sampler's results for N draws, which the device may still be computing."""

    requests: list[Request]
    dead_ends: list[int]
    """The rows whose grammar allows no token."""
    tensors: list[Tensor]
    """The ids and their log-probabilities, [N]. If any request wants alternatives, the same of those, [N, most]."""

    def tokens(self) -> list[Token]:
        """Waits for the results, and returns them."""
        ids, log_probs, *alternatives = (x.tolist() for x in self.tensors)
        tokens = list(map(Token, ids, log_probs))
        for row, (own_ids, own_values) in enumerate(zip(*alternatives, strict=True)):
            pairs = tuple(zip(own_ids, own_values, strict=True))
            tokens[row] = tokens[row]._replace(alternatives=pairs[: self.requests[row].alternatives])
        for row in self.dead_ends:
            tokens[row] = Token(NO_TOKEN, 0.0)
        return tokens


def _column(values: list[float], device: torch.device) -> Tensor:
    """Returns fp32 [len(values), 1]."""
    return torch.tensor(values, dtype=torch.float32).to(device, non_blocking=True)[:, None]


def _adjusted(scores: Tensor, adjustments: dict[int, Adjustment], requests: list[Request]) -> Tensor:
    """Returns a copy of `scores` with each row's penalties and grammar applied."""
    scores = scores.clone()
    for row, (bias, repeated, _) in adjustments.items():
        if repeated is not None:
            penalty = requests[row].penalties.repetition
            penalised = torch.where(scores[row] > 0, scores[row] / penalty, scores[row] * penalty)
            scores[row] = torch.where(torch.from_numpy(repeated).to(scores.device), penalised, scores[row])
        scores[row] += torch.from_numpy(bias).to(scores.device, non_blocking=True)
    return scores


def _keep_top_k(scores: Tensor, top_k: list[int]) -> Tensor:
    """Sets all but each row's `top_k` highest scores to -inf. Ties with the last stay, and 0 keeps the whole row."""
    top_k = [k if k < scores.shape[1] else 0 for k in top_k]
    last = torch.tensor(top_k).to(scores.device, non_blocking=True)[:, None] - 1
    lowest_kept = scores.topk(max(1, *top_k)).values.gather(1, last.clamp(min=0))
    return scores.masked_fill((scores < lowest_kept) & (last >= 0), -torch.inf)


def _likeliest_first(probabilities: Tensor) -> tuple[Tensor, Tensor]:
    """Sorts each row, with equal probabilities in the order of their ids. Returns the probabilities and the ids."""
    if not probabilities.is_cpu:
        return probabilities.sort(descending=True, stable=True)
    # NumPy is ten times as fast, but only for a plain sort. So each key has a probability's bits, and then its id.
    keys = probabilities.view(torch.int32).long().neg_().bitwise_left_shift_(32)
    keys.add_(torch.arange(keys.shape[1])).numpy().sort()
    order = keys.bitwise_and_(2**32 - 1)
    return probabilities.gather(1, order), order


def _keep_top_p(scores: Tensor, top_p: Tensor) -> Tensor:
    """Keeps the fewest likeliest tokens whose probabilities reach `top_p`, and sets the others' scores to -inf."""
    probabilities, order = _likeliest_first(scores.softmax(1))
    is_left_out = (probabilities.cumsum(1) - probabilities >= top_p) & (top_p < 1)
    is_left_out[:, 0] = False
    return scores.masked_fill(is_left_out.scatter(1, order, is_left_out), -torch.inf)


def _truncated(scores: Tensor, temperatures: np.ndarray, requests: list[Request]) -> Tensor:
    """Sets the scores of the tokens that top_k, top_p and min_p leave out to -inf. Each is free unless it is used."""
    if not any(each.top_k or each.top_p < 1 or each.min_p for each in requests):
        return scores
    kept = tempered(scores, temperatures)
    if any(each.top_k for each in requests):
        kept = _keep_top_k(kept, [each.top_k for each in requests])
    if any(each.top_p < 1 for each in requests):
        kept = _keep_top_p(kept, _column([each.top_p for each in requests], scores.device))
    if any(each.min_p for each in requests):
        log_min_p = _column([math.log(each.min_p) if each.min_p else -math.inf for each in requests], scores.device)
        kept = kept.masked_fill(kept < kept.amax(1, keepdim=True) + log_min_p, -torch.inf)
    return scores.masked_fill(kept == -torch.inf, -torch.inf)


def _rows(draws: list[Draw]) -> Rows:
    """Returns the sampling kernel's settings for these draws."""
    asked = (each.request.temperature for each in draws)
    temperatures = [each and min(max(each, _LOWEST_TEMPERATURE), _HIGHEST_TEMPERATURE) for each in asked]
    seeds, positions, given = np.array([(each.request.seed, each.position, each.given) for each in draws], np.int64).T
    streams = hashed(hashed(seeds) + positions * STEP) if any(temperatures) else seeds
    return Rows(np.array(temperatures, np.float32), streams, given)


def draw(
    logits: Tensor, draws: list[Draw], vocab_size: int, kernel: Callable[..., tuple[Tensor, Tensor]] = sample
) -> Drawn:
    """Draws or scores one token for each row of `logits`, which is fp32 [draws, V].

    Ids from `vocab_size` on are the head's padding. They count in the softmax, but are never drawn.
    """
    requests = [each.request for each in draws]
    rows = _rows(draws)
    scores = logits[:, :vocab_size]
    adjustments = {row: each.processor.adjustment(each.speculative) for row, each in enumerate(draws) if each.processor}
    if adjustments:
        scores = _adjusted(scores, adjustments, requests)
    tensors = list(kernel(logits, _truncated(scores, rows.temperatures, requests), rows))
    if most := min(vocab_size, max(each.alternatives for each in requests)):
        values, ids = tempered(logits, rows.temperatures).log_softmax(1)[:, :vocab_size].topk(most)
        tensors += ids, values
    return Drawn(requests, [row for row, adjustment in adjustments.items() if adjustment.is_dead_end], tensors)
