"""Key retrieval by length and depth.

A probe is one document of held-out text. Somewhere in it stands a cue followed by a key, and it ends with the cue
again: the model should go on with the key. Both are random tokens of that text, so the test needs no tokenizer and no
language.
"""

from collections.abc import Iterator, Sequence
from itertools import batched, product

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from k3mega.batch.row import NO_TARGET, pack_documents, padded
from k3mega.batch.source import HeldOut
from k3mega.config.schema import EvalConfig
from k3mega.model.k3 import Prediction
from k3mega.model.rank_model import RankModel

CUE, KEY = 8, 4
_LEAST_LENGTH = 32
_TEXT_TOKENS = 1 << 21


def make_probe(text: np.ndarray, length: int, depth: float | None, sample: int) -> np.ndarray:
    """With `depth` None the key is not in the text, which shows what guessing scores."""
    rng = np.random.default_rng([length, sample])
    probe = text.take(rng.integers(len(text)) + np.arange(length), mode="wrap")
    needle = rng.choice(np.unique(probe), CUE + KEY)
    probe[-len(needle) :] = needle
    if depth is not None:
        first = round(depth * (length - 2 * len(needle)))
        probe[first : first + len(needle)] = needle
    return probe


def _score(model: RankModel, rows: list[Sequence[np.ndarray]], seq_len: int) -> Tensor:
    """[2, probes, KEY]: each key token's loss, and whether it was the likeliest. All probes have one length."""
    sequences = [padded(pack_documents(list(probes)), seq_len) for probes in rows]
    for sequence, probes in zip(sequences, rows, strict=True):
        left = (len(probes[0]) - 1 - np.arange(seq_len)) % len(probes[0])
        sequence.tokens[1, left > KEY] = NO_TARGET
    first_row, batches = model.share_out(sequences)
    coming, tp = iter(batches), model.groups.tp

    def keep(prediction: Prediction) -> tuple[Tensor, Tensor]:
        (asked,) = (next(coming).targets != NO_TARGET).nonzero(as_tuple=True)
        logits = (prediction.hidden[asked] @ model.stages[-1].output_layer.weight.T).float()
        everyone = logits.new_empty(tp.size() * len(logits), logits.shape[1])
        if len(asked):
            dist.all_gather_into_tensor(everyone, logits, group=tp)
        return asked, torch.stack([prediction.losses[asked], torch.cat(everyone.chunk(tp.size()), 1).argmax(1)])

    scores = torch.zeros(2, len(rows) * len(rows[0]) * KEY, device=model.device)
    size, length = model.layout.micro_batch_size, len(rows[0][0])
    for number, (asked, (losses, likeliest)) in enumerate(model.predict(batches, keep)):
        position = (first_row + number * size) * seq_len + batches[number].packing.local.start + asked
        probe = position // seq_len * len(rows[0]) + position % seq_len // length
        right = likeliest == batches[number].targets[asked]
        scores[:, probe * KEY + position % seq_len % length - (length - 1 - KEY)] = torch.stack([losses, right])
    scores *= model.reports_losses
    dist.all_reduce(scores)
    return scores.view(2, -1, KEY)


def retrieval(
    model: RankModel, held_out: HeldOut, seq_len: int, settings: EvalConfig
) -> Iterator[dict[str, float | None]]:
    """For each length and depth: the share of keys that were given exactly, and the loss of a key's token."""
    if not settings.retrieval_samples:
        return
    rows = held_out.rows(seq_len, min(_TEXT_TOKENS, 16 * seq_len))
    text = np.concatenate([row.tokens[0] for row in rows])
    wanted = settings.retrieval_lengths or (seq_len // 16, seq_len // 4, seq_len)
    depths, samples = [*settings.retrieval_depths, None], range(settings.retrieval_samples)
    for length in sorted({length for length in wanted if _LEAST_LENGTH <= length <= seq_len}):
        probes = [make_probe(text, length, depth, sample) for depth, sample in product(depths, samples)]
        scores = _score(model, list(batched(probes, seq_len // length)), seq_len)[:, : len(probes)]
        for depth, losses, right in zip(depths, *scores.view(2, len(depths), -1, KEY), strict=True):
            yield {
                "length": length,
                "depth": depth,
                "accuracy": right.amin(1).mean().item(),
                "loss": losses.mean().item(),
            }
