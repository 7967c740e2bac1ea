"""Routing, balancing and the ranks that hold experts."""

import random

import pytest
import torch
from megatron.core.distributed.finalize_model_grads import _update_router_expert_bias
from megatron.core.transformer.moe.moe_utils import get_updated_expert_bias_with_quantile

from k3mega.config.schema import OptimConfig
from k3mega.evaluate.logits import gather_whole
from k3mega.model.router import Router
from k3mega.optim.optimiser import Optimiser
from k3mega.train.step import train_step
from tests.support.models import as_batch, on_ranks, random_rows, small_model
from tests.support.oracle import assert_close
from tests.support.plain_k3 import PlainK3
from tests.support.training import from_all_ranks, optimiser_state

ROWS = random_rows(random.Random(0), 272, rows=4, length=64)


@pytest.mark.parametrize("layout", [{}, {"tp": 2, "dp": 2, "ep": 4, "recompute": "full"}], ids=str)
def test_the_new_bias_is_the_exact_quantile_to_within_one_bin(layout):
    architecture = small_model("layers=2")

    def run(model):
        before = gather_whole(model.boxes())
        model.prepare_gradients()
        model.backward(as_batch(model, ROWS))
        return before, gather_whole(model.boxes())

    before, after = on_ranks(run, architecture, **layout)
    plain, prefix = PlainK3(architecture, before), "model.layers.1.block_sparse_moe"
    plain.losses([document for row in ROWS for document in row])
    scores, bias = torch.cat(plain.scores[prefix]), before[f"{prefix}.gate.e_score_correction_bias"]
    cut = (scores + bias).topk(4).values[:, -1:]
    ordered, target = (cut - scores).sort(0).values, 256 * 3 // 8
    # Any value between these two order statistics gives an expert exactly its share.
    low, high, width = ordered[target - 1], ordered[target], (bias.max() - bias.min() + 2) / 1000
    new = after[f"{prefix}.gate.e_score_correction_bias"]
    assert abs(new.mean()) < 1e-6
    assert (low - new).max() - width <= (high - new).min() + width, "one shift puts every bias in its interval"
    assert (low - bias).max() - width > (high - bias).min() + width, "which the old bias fails"


@pytest.mark.parametrize("optimiser", ["muon", "adamw"])
def test_a_rank_with_no_tokens_still_takes_its_step(optimiser):
    def run(model):
        steps = Optimiser(OptimConfig(name=optimiser, eps=1e-4), model)
        for step in range(3):
            # After the first step, which gives every expert momentum, only experts 0 to 2 get tokens.
            for router in model.modules(Router):
                router.expert_bias[:3] += 10 * (step > 0)
            dirt = [torch.full((size,), torch.nan) for size in range(64, 20000, 64)]
            del dirt
            train_step(model, steps, as_batch(model, ROWS), 1e-3)
        return optimiser_state(steps), from_all_ranks(router.load for router in model.modules(Router))

    model = small_model("layers=2", "moe.balancing=none")
    (expected, _), (actual, loads) = on_ranks(run, model), on_ranks(run, model, ep=2)
    assert sum(loads).tolist() == [256, 256, 256, 0, 0, 0, 0, 0]
    assert_close(actual, expected, 1e-3)
    idle = next(values for name, values in actual.items() if "experts.7.w1" in name and "weights/" not in name)
    assert idle.abs().max() > 0


@pytest.mark.parametrize("count", [40_000, 2**24 + 1, 2**31 + 1])
def test_the_sign_rule_sees_a_difference_of_one_token(count):
    def run(model):
        (router,) = model.modules(Router)
        router.expert_bias.zero_()
        router.local_tokens_per_expert.copy_(count + torch.tensor([1, -1, 0, 0, 0, 0, 0, 0]) * model.groups.dp.rank())
        _update_router_expert_bias(model.chunks, model.config, model.groups.tp_dp_cp)
        return router.expert_bias.tolist()

    bias = on_ranks(run, small_model("layers=2", "moe.balancing=sign_bias"), torch.bfloat16, dp=2)
    assert bias == pytest.approx([-1e-3, 1e-3, 0, 0, 0, 0, 0, 0])


@pytest.mark.parametrize("count", [40_000, 2**24 + 1])
def test_the_histogram_counts_exactly_in_bf16_runs(count):
    def run(model):
        (router,) = model.modules(Router)
        router.qb_histogram[:, 0] = count
        router(torch.ones(1, 32, dtype=torch.bfloat16))
        return router.qb_histogram.sum(1).tolist()

    assert on_ranks(run, small_model("layers=2"), torch.bfloat16) == [count + 1] * 8
    # One token fewer in an early bin moves that expert's quantile to a later one.
    histogram = torch.zeros(2, 10, dtype=torch.int32)
    histogram[:, 1], histogram[:, 8] = torch.tensor([count - 1, count - 2]), torch.tensor([count - 1, count])
    bias, _ = get_updated_expert_bias_with_quantile(histogram, torch.tensor([-1.0, 1.0]), torch.zeros(2), 1)
    assert (bias[1] - bias[0]).item() == pytest.approx(1.2, abs=1e-3)
