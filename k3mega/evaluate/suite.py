"""A whole evaluation: loss for each source, loss by position, and retrieval."""

from typing import Any

from k3mega.config.schema import EvalConfig
from k3mega.data.split import Split
from k3mega.evaluate.losses import mean_loss, position_losses
from k3mega.evaluate.retrieval import retrieval
from k3mega.model.rank_model import RankModel


def evaluate(
    model: RankModel, splits: dict[str, Split], weights: dict[str, float], seq_len: int, settings: EvalConfig
) -> dict[str, Any]:
    """Every rank calls it. Retrieval takes its text from the heaviest source."""
    totals = {name: position_losses(model, split, seq_len, settings.tokens) for name, split in splits.items()}
    positions = [
        {"source": name, "context": 1 << bucket, "loss": loss / count, "tokens": int(count)}
        for name, buckets in totals.items()
        for bucket, (loss, count) in enumerate(buckets.T.tolist())
        if count
    ]
    return {
        "seq_len": seq_len,
        "loss": sum(weights[name] * mean_loss(buckets) for name, buckets in totals.items()),
        "sources": [
            {"source": name, "weight": weights[name], "loss": mean_loss(buckets), "tokens": int(buckets[1].sum())}
            for name, buckets in totals.items()
        ],
        "positions": positions,
        "retrieval": list(retrieval(model, splits[max(splits, key=weights.__getitem__)], seq_len, settings)),
    }
