"""The losses of DPO (arXiv 2305.18290) and KTO (arXiv 2402.01306).

A reply's log-ratio d is its summed log-probability under the model, minus that under the frozen reference. Its reward
is beta d.

    DPO, for a pair                 -log sigmoid(beta (d_chosen - d_rejected))
    KTO, for a desirable answer     desirable_weight (1 - sigmoid(beta (d - z)))
    KTO, for an undesirable one     undesirable_weight (1 - sigmoid(beta (z - d)))

z estimates the KL divergence of the model from the reference, and has no gradient. `source.py` computes it.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from k3mega.config.schema import DpoConfig
from k3mega.objectives.objective import REFERENCE_LOG_PROB, SequenceObjective, Sequences
from k3mega.utils.errors import UserError

IS_DESIRABLE = "is_desirable"
"""The name of the extra that holds an unpaired answer's label."""
KL_ESTIMATE = "kl_estimate"
"""The name of the extra that holds KTO's z, the batch's estimate of the KL divergence from the reference."""


class _PreferenceObjective(SequenceObjective):
    """What the two losses share: their settings, and each reply's reward."""

    uses_reference = True

    def __init__(self, settings: DpoConfig) -> None:
        self._settings = settings

    def _rewards(self, sequences: Sequences) -> Tensor:
        """Returns each reply's reward, [G, M]."""
        return self._settings.beta * (sequences.log_probs - sequences.sums[REFERENCE_LOG_PROB])


class Dpo(_PreferenceObjective):
    """Direct preference optimisation. A group is a pair, whose member 0 is chosen and member 1 rejected."""

    group_metric_names = (
        *("accuracy", "reward_margin", "reward_chosen", "reward_rejected"),
        *("log_prob_chosen", "log_prob_rejected"),
    )

    def group_losses(self, sequences: Sequences) -> Tensor:
        rewards = self._rewards(sequences)
        if rewards.shape[1] != 2:
            raise UserError("DPO's loss needs pairs. Give each group a member 0, which is chosen, and a member 1.")
        margins = rewards[:, 0] - rewards[:, 1]
        sequences.metrics.update(
            accuracy=margins > 0,
            reward_margin=margins,
            reward_chosen=rewards[:, 0],
            reward_rejected=rewards[:, 1],
            log_prob_chosen=sequences.log_probs[:, 0],
            log_prob_rejected=sequences.log_probs[:, 1],
        )
        return -F.logsigmoid(margins)


class Kto(_PreferenceObjective):
    """Kahneman-Tversky optimisation. A group is one answer. As in TRL, metrics call a desirable one chosen."""

    group_metric_names = ("accuracy", "kl", "reward_chosen", "reward_rejected", "log_prob_chosen", "log_prob_rejected")

    def group_losses(self, sequences: Sequences) -> Tensor:
        settings = self._settings
        rewards = self._rewards(sequences)[:, 0]
        log_probs = sequences.log_probs[:, 0]
        is_desirable = sequences.mean(IS_DESIRABLE)[:, 0] > 0
        kl = sequences.mean(KL_ESTIMATE)[:, 0]
        gains = torch.where(is_desirable, 1, -1) * (rewards - settings.beta * kl)
        sequences.metrics.update(
            accuracy=gains > 0,
            kl=kl,
            reward_chosen=rewards.where(is_desirable, torch.nan),
            reward_rejected=rewards.where(~is_desirable, torch.nan),
            log_prob_chosen=log_probs.where(is_desirable, torch.nan),
            log_prob_rejected=log_probs.where(~is_desirable, torch.nan),
        )
        losses = torch.sigmoid(-gains)
        return torch.where(is_desirable, settings.desirable_weight * losses, settings.undesirable_weight * losses)
