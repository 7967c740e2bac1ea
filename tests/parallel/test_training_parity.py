"""Training in any layout is training on one rank."""

import random

import pytest
import torch

from k3mega.config.tree import as_override
from tests.support.models import random_layout, random_policies, small_run
from tests.support.oracle import assert_close
from tests.support.seeds import seeds
from tests.support.training import trace_training

STEPS = 4
# The published initial weights give tiny logits, so the clip needs a tiny threshold to fire.
EVERYTHING = ["model.layers=6", "model.mtp.enabled=true", "optim.qk_clip=0.03", "optim.warmup=0", "optim.lr=3e-3"]
LAYOUTS = [
    "tp=2",
    pytest.param("pp=3 micro_batch_size=2", marks=pytest.mark.slow),
    "pp=2 vpp=3",
    "cp=2",
    "ep=2",
    "dp=2",
    pytest.param("tp=2 pp=2 vpp=2 cp=2 ep=4 recompute=full", marks=pytest.mark.slow),
    pytest.param("tp=2 pp=2 dp=2 ep=2", marks=pytest.mark.slow),
    pytest.param("tp=4 cp=2 ep=8 recompute=selective", marks=pytest.mark.slow),
    pytest.param("cp=2 dp=4 ep=2", marks=pytest.mark.slow),
]


def overrides(layout):
    return [f"parallel.{setting}" for setting in layout.split()]


@pytest.fixture(scope="module")
def one_rank(corpus, tmp_path_factory):
    folder = tmp_path_factory.mktemp("reference")
    return {
        optim: trace_training(small_run(corpus, f"optim={optim}", *EVERYTHING, f"run.dir={folder}"), STEPS)
        for optim in ("muon", "adamw")
    }


def assert_same_training(actual, expected):
    assert all(torch.equal(actual.weights[0][name], values) for name, values in expected.weights[0].items())
    for ours, theirs in zip(actual.metrics, expected.metrics, strict=True):
        assert (ours["data_hash"], ours["clipped_heads"]) == (theirs["data_hash"], theirs["clipped_heads"])
        assert (ours["loss"], ours["mtp_loss"]) == pytest.approx((theirs["loss"], theirs["mtp_loss"]), abs=2e-5)
        assert ours["grad_norm"] == pytest.approx(theirs["grad_norm"], rel=1e-4)
    assert sum(metrics["clipped_heads"] for metrics in expected.metrics) > 0
    assert set(actual.histogram_totals) == {512}

    biases = [name for name in expected.weights[0] if name.endswith("correction_bias")]
    steps = list(zip(actual.weights, expected.weights, strict=True))
    bias_gap = max((ours[name] - theirs[name]).abs().max() for ours, theirs in steps for name in biases)
    assert bias_gap <= 2 / 1000  # no bin is narrower

    # A tensor's first moments are its gradient, and show any fault of scale that the optimisers would hide.
    assert_close(actual.first_moments, expected.first_moments, 1e-4)
    errors, sizes = (
        torch.stack(
            [(weights[name] - final).norm() for name, final in expected.weights[-1].items() if name not in biases]
        )
        for weights in (actual.weights[-1], expected.weights[0])
    )
    each = errors / sizes.clamp(min=1e-30)
    print(f"update error {errors.norm() / sizes.norm():.1e}, worst tensor {each.max():.1e}, bias gap {bias_gap:.1e}")
    assert errors.norm() <= 1e-4 * sizes.norm()
    # Both optimisers magnify the rounding of a gradient near zero. So a few tensors pass 1e-4, on one rank too.
    assert each.quantile(0.95) <= 1e-4 and each.max() <= 1e-2

    # The routers' own choices may differ only where a tie is closer than the biases are.
    for key, (chosen, margins) in expected.routing.items():
        flipped = (actual.routing[key][0] != chosen).any(1)
        assert (margins[flipped] <= 2 * bias_gap + 1e-5).all()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_muon_updates_match_one_rank(layout, corpus, one_rank):
    actual = trace_training(small_run(corpus, *EVERYTHING, *overrides(layout)), STEPS, one_rank["muon"].routing)
    assert_same_training(actual, one_rank["muon"])


@pytest.mark.slow
def test_sharded_adamw_updates_match_one_rank(corpus, one_rank):
    arguments = small_run(corpus, "optim=adamw", *EVERYTHING, *overrides("tp=2 pp=2 dp=2 ep=2 micro_batch_size=2"))
    assert_same_training(trace_training(arguments, STEPS, one_rank["adamw"].routing), one_rank["adamw"])


@pytest.mark.parametrize("seed", seeds(quick=0, slow=4, long=8))
def test_random_layouts_match_one_rank(seed, corpus, one_rank):
    rng = random.Random(seed)
    # What the small model and its batch of eight sequences allow.
    layout = random_layout(rng)
    while (
        3 in (layout["tp"], layout["cp"], layout["dp"], layout["pp"])
        or layout["pp"] * layout["vpp"] > 6
        or layout["dp"] * layout["micro_batch_size"] * layout["pp"] > 8
    ):
        layout = random_layout(rng)
    settings = (f"parallel.{key}={as_override(value)}" for key, value in (layout | random_policies(rng)).items())
    arguments = small_run(corpus, *EVERYTHING, *settings, "cluster.gpus_per_node=2")
    assert_same_training(trace_training(arguments, STEPS, one_rank["muon"].routing), one_rank["muon"])


@pytest.mark.parametrize(
    "layout", ["", pytest.param("pp=2 vpp=2 cp=2 ep=2 dispatch_chunks=2 micro_batch_size=2", marks=pytest.mark.slow)]
)
def test_recomputation_offloading_pairing_and_evaluation_change_no_bit(layout, corpus):
    def trace(*more, evaluate=False):
        return trace_training(
            small_run(corpus, *EVERYTHING, "model.layers=4", *overrides(layout), *more), 2, evaluate=evaluate
        )

    plain = trace()
    lean = "parallel.recompute=[kda,keys,glu]", "parallel.offload=[sums,attention,kda,ffn,experts,optimiser]"
    # Full recomputation also unpairs the passes.
    for other in (trace("parallel.recompute=selective"), trace("parallel.recompute=full", evaluate=True), trace(*lean)):
        assert other.metrics == plain.metrics
        assert set(other.histogram_totals) == {512}
        assert all(torch.equal(other.weights[-1][name], values) for name, values in plain.weights[-1].items())


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_replicas_are_still_equal_after_twenty_steps(precision, corpus):
    settings = [*EVERYTHING, "model.layers=2", f"precision={precision}", "curriculum.tokens=10240"]
    trace = trace_training(small_run(corpus, *settings, *overrides("tp=2 dp=2")), 20)
    assert trace.metrics[-1]["loss"] < trace.metrics[0]["loss"] - 0.3
