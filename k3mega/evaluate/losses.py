"""Loss on held-out text."""

import numpy as np
import torch
import torch.distributed as dist

from k3mega.batch.micro_batch import padded
from k3mega.data.split import Split, read_sequence
from k3mega.model.rank_model import RankModel
from k3mega.parallel.cross_entropy import NO_TARGET


def position_losses(model: RankModel, split: Split, seq_len: int, tokens: int) -> np.ndarray:
    """[2, buckets]: summed loss and count of targets. Bucket b has tokens with 2^b to 2^(b+1) - 1 in context."""
    windows = split.validation(seq_len, tokens)
    _, batches = model.share_out([padded(read_sequence(split.corpus, spans), seq_len) for spans in windows])
    totals = torch.zeros(2, seq_len.bit_length(), dtype=torch.float64, device=model.device)
    losses = model.predict(batches, lambda prediction: prediction.losses)
    if model.reports_losses:
        for batch, loss in zip(batches, losses, strict=True):
            buckets = torch.frexp((batch.packing.positions + 1).double()).exponent - 1
            totals.index_add_(1, buckets, torch.stack([loss, batch.targets != NO_TARGET]).double())
    dist.all_reduce(totals)
    return totals.cpu().numpy()


def mean_loss(totals: np.ndarray) -> float:
    return float(totals[0].sum() / max(1, totals[1].sum()))
