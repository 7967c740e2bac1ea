"""An objective: cross-entropy with PaLM's z-loss, which keeps the logits from drifting.

python examples/z_loss.py run.dir=runs/z
"""

import sys

from torch import Tensor

from k3mega import api


class ZLoss(api.Objective):
    name = "z_loss"
    metric_names = ("log_z",)
    skips_spikes = True  # like the cross-entropy, it is always positive

    def __init__(self, weight: float = 1e-4) -> None:
        self.weight = weight

    def losses(self, predictions: api.Predictions) -> Tensor:
        log_z = predictions.metrics["log_z"] = predictions.log_normalisers
        return self.weight * log_z.square() - predictions.log_probs


if __name__ == "__main__":
    api.train(sys.argv[1:], objective=ZLoss())
