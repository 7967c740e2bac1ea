"""Draws tokens by the Gumbel-max rule: argmax(log p - log E), with an exponential E for each word.

E is a hash of the seed, the position and the word. So a draw depends on no neighbour and no earlier draw. And a draft
that is drawn with the same E can be accepted just when it equals the model's own draw, which then stays exact.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from k3mega.engine.request import Request, Token

# SplitMix64's constants. Products wrap around, in int64 as in uint64.
_STEP, _FIRST, _SECOND = (x - 2**64 for x in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))
_COLDEST, _HOTTEST = 1e-30, 1e30


class Draw(NamedTuple):
    request: Request
    position: int
    """Of the token that is drawn."""
    given: int = -1
    """A prompt's token, which is only scored."""


def _mixed[T: (Tensor, np.ndarray)](x: T) -> T:
    for shift, factor in ((30, _FIRST), (27, _SECOND)):
        x = (x ^ (x >> shift) & (2 ** (64 - shift) - 1)) * factor
    return x ^ (x >> 31) & (2**33 - 1)


def _log_exponentials(draws: list[Draw], words: int, device: torch.device) -> Tensor:
    """[draws, words]. It is the smallest values that let a rare word win, and fp32 holds those finely."""
    seeds, positions = np.array([(each.request.seed, each.position) for each in draws], np.int64).T
    streams = torch.from_numpy(_mixed(_mixed(seeds) + positions * _STEP)).to(device, non_blocking=True)
    uniform = (_mixed(streams[:, None] + torch.arange(words, device=device) * _STEP) & (2**63 - 1)).float() * 2.0**-63
    return uniform.clamp_(2.0**-63, 1 - 2.0**-24).neg_().log1p_().neg_().log_()


def _in_the_nucleus(log_probs: Tensor, top_p: Tensor) -> Tensor:
    """Keeps the fewest likeliest words whose probabilities reach `top_p`."""
    probabilities, order = log_probs.softmax(1).sort(descending=True, stable=True)
    is_left_out = (probabilities.cumsum(1) - probabilities >= top_p) & (top_p < 1)
    is_left_out[:, 0] = False
    return log_probs.masked_fill(is_left_out.scatter(1, order, is_left_out), -torch.inf)


def draw(logits: Tensor, draws: list[Draw], words: int) -> list[Token]:
    """logits: fp32 [draws, V]. Those from `words` on are the head's padding: they count, but are never drawn."""
    requests, device = [each.request for each in draws], logits.device

    def column(values: list[float]) -> Tensor:
        return torch.tensor(values, dtype=torch.float32).to(device, non_blocking=True)[:, None]

    scores, tempered = logits[:, :words], logits
    if any(each.temperature not in (0, 1) for each in requests):
        temperatures = column([min(max(each.temperature or 1, _COLDEST), _HOTTEST) for each in requests])
        tempered = (logits - logits.amax(1, keepdim=True)) / temperatures
        scores = (scores - scores.amax(1, keepdim=True)) / temperatures
    if any(each.top_p < 1 for each in requests):
        scores = _in_the_nucleus(scores, column([each.top_p for each in requests]))
    if any(each.temperature for each in requests):
        scores = scores - _log_exponentials(draws, words, device) * column([each.temperature > 0 for each in requests])
    chosen, log_probs = scores.argmax(1, keepdim=True), tempered.log_softmax(1)
    if any(each.given >= 0 for each in draws):
        given = torch.tensor([[each.given] for each in draws], device=device)
        chosen = torch.where(given < 0, chosen, given)
    found = zip(chosen.flatten().tolist(), log_probs.gather(1, chosen).flatten().tolist(), strict=True)
    if not (most := min(words, max(each.alternatives for each in requests))):
        return [Token(*each) for each in found]
    values, ids = (x.tolist() for x in log_probs[:, :words].topk(most))
    return [
        Token(*each, tuple(zip(own_ids, own_values, strict=True))[: request.alternatives])
        for each, own_ids, own_values, request in zip(found, ids, values, requests, strict=True)
    ]
