"""Whole optimiser steps against the plain reference."""

import random

import numpy as np
import pytest
import torch

from k3mega.config.schema import OptimConfig
from k3mega.evaluate.logits import gather_whole
from k3mega.optim.optimiser import Optimiser
from k3mega.train.step import train_step
from tests.support.models import as_batch, on_ranks, small_model
from tests.support.oracle import assert_close
from tests.support.plain_k3 import PlainK3
from tests.support.plain_training import PlainOptimiser, histogram_bias

LR = 0.02
CASES = {
    "muon": ({"qk_clip": 4.0}, [], {}),
    "muon on whole matrices": ({"per_head": False, "qk_clip": None, "clip_grad": 0}, [], {}),
    "muon with no query latent": ({"qk_clip": 4.0}, ["mla.q_rank=null", "kda.full_rank_gate=false"], {}),
    "adamw": ({"name": "adamw", "qk_clip": None}, [], {}),
    "muon, split": ({"qk_clip": 4.0}, [], {"tp": 2, "dp": 2, "ep": 2}),
    "muon on whole matrices, split": ({"per_head": False, "qk_clip": None}, [], {"tp": 2}),
    "adamw with the clip, split": ({"name": "adamw", "qk_clip": 4.0}, [], {"dp": 3}),
}


@pytest.mark.parametrize("case", CASES)
def test_each_step_matches_the_plain_reference(case):
    settings, overrides, parallel = CASES[case]
    optim = OptimConfig(**settings)
    architecture = small_model("layers=3", "mtp.enabled=true", *overrides)
    rng = random.Random(0)
    # Few documents, since the reference runs each alone.
    tokens = np.random.default_rng(0).integers(architecture.vocab_size, size=(3, 6, 20))
    batches = [[np.split(row, [rng.randint(1, 19)] * (n < 2)) for n, row in enumerate(rows)] for rows in tokens]

    def run(model):
        optimiser, history, results = Optimiser(optim, model), [gather_whole(model.boxes())], []
        gradients, update = [], optimiser.update

        def record_then_update(*arguments):
            gradients.append(gather_whole(box for m in optimiser.masters for box in m.boxes(m.values.grad.clone())))
            update(*arguments)

        optimiser.update = record_then_update
        for rows in batches:
            results.append(train_step(model, optimiser, as_batch(model, rows), LR))
            history.append(gather_whole(model.boxes()))
        return history, results, gradients

    history, results, gradients = on_ranks(run, architecture, **parallel)
    reference = PlainOptimiser(optim, architecture)
    for rows, result, gradient, before, after in zip(batches, results, gradients, history, history[1:], strict=False):
        plain = PlainK3(architecture, before)
        loss, mtp_loss = plain.losses([document for row in rows for document in row])
        exact = plain.gradients(loss + architecture.mtp.loss_weight * mtp_loss)
        assert_close(gradient, {name: value for name, value in exact.items() if "correction" not in name}, 1e-3)
        # Both optimisers get the same gradient, since AdamW magnifies the rounding of one that is nearly zero.
        norm = reference.step(plain.w, {name: value.double() for name, value in gradient.items()}, LR)
        assert (result.loss, result.mtp_loss) == pytest.approx((loss.item(), mtp_loss.item()), abs=2e-5)
        assert result.grad_norm == pytest.approx(norm.item(), rel=1e-5) and norm > 1
        assert result.clipped_heads == reference.clip_heads(plain.w, plain.largest_logits)
        for name, expected in plain.w.items():
            if name.endswith("correction_bias"):
                scores = torch.cat(plain.scores[name.removesuffix(".gate.e_score_correction_bias")])
                expected = histogram_bias(scores, expected.detach(), architecture.moe.top_k)
                assert (after[name] - expected).abs().max() <= 1e-3, name
            else:
                assert (after[name] - expected).norm() <= 1e-4 * (expected - before[name]).norm(), name
    if optim.qk_clip:
        assert 0 < results[0].clipped_heads < 2 * architecture.mla.heads, "some heads are clipped, and some not"
