"""Moonshot's logits and every gradient, in each kind of layout."""

import random

import pytest

from tests.support.against_plain import assert_matches_plain
from tests.support.models import random_layout, random_model, random_policies, random_rows
from tests.support.oracle import K3_SMALL, assert_matches_oracle

ALONE = [
    "tp=2",
    "tp=4",
    "pp=2",
    "pp=4",
    "pp=3 cuts=[1,6]",
    "pp=2 vpp=2",
    "pp=2 vpp=5",
    "pp=4 vpp=3",
    "cp=2",
    "cp=3",
    "cp=4",
    "ep=2",
    "ep=4",
    "dp=2",
    "recompute=selective",
    "recompute=full",
    "ep=2 tp=2 recompute=[kda,keys,glu] offload=[sums,attention,kda,ffn,experts]",
]
MIXED = [
    "tp=2 pp=2 vpp=2 cp=2 ep=4 recompute=full",
    "tp=4 cp=2 ep=8 recompute=selective",  # tp x cp exceeds the four heads
    "tp=2 pp=2 dp=2 ep=2 cuts=[5]",
    "pp=4 vpp=2 cp=2 ep=2 micro_batch_size=2",
    "cp=8",
    "pp=8",
]


@pytest.mark.parametrize("layout", [*ALONE, MIXED[0], *(pytest.param(x, marks=pytest.mark.slow) for x in MIXED[1:])])
def test_matches_moonshots_code(layout):
    assert_matches_oracle(K3_SMALL, *(f"parallel.{setting}" for setting in layout.split()))


@pytest.mark.parametrize("seed", [*range(6), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(6, 36))])
def test_random_layouts_and_shapes_match_the_plain_reference(seed):
    rng = random.Random(seed)
    layout = random_layout(rng)
    stages = layout["pp"] * layout["vpp"]
    model = random_model(rng, layout["tp"], layout["ep"], least_layers=stages)
    if rng.random() < 0.5:
        layout["cuts"] = sorted(rng.sample(range(1, model.layers + 1), stages - 1))
    rows = layout["dp"] * layout["micro_batch_size"] * (layout["pp"] if layout["vpp"] > 1 else 1) * rng.randint(1, 2)
    length = layout["tp"] * layout["cp"] * rng.randint(5, 12)
    rows = random_rows(rng, model.vocab_size, rows, length)
    layout |= random_policies(rng) | {"node": rng.choice([None, 1, 2, 3])}
    assert_matches_plain(model, rows, slow_decay=seed % 2, **layout)
