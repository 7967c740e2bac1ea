"""Bytes counted at the collectives, against the formulas of docs/parallelism.md."""

import numpy as np
import pytest

from k3mega.parallel.query_deal import assign_pieces
from tests.support.models import as_batch, layout_of, on_ranks, small_model
from tests.support.traffic import Traffic
from tests.support.training import from_all_ranks

FLOAT = 4


def transfers(architecture, rows, length, **parallel):
    """Of every rank, over one forward and backward pass."""

    def run(model):
        batch = as_batch(model, [[np.arange(row, row + length) % 272] for row in range(rows)])
        model.prepare_gradients()
        with Traffic(model.groups) as traffic:
            model.backward(batch.micro_batches)
        return from_all_ranks(traffic.transfers)

    return on_ranks(run, architecture, **parallel)


def test_only_the_latent_is_dispatched():
    sent = {}
    for latent in (16, "null"):
        model = small_model("layers=3", f"moe.latent_size={latent}")
        dispatch = [t for t in transfers(model, rows=2, length=48, ep=2) if t.group == "ep"]
        sent[latent] = sum(t.bytes for t in dispatch if len(t.shape) == 2)
        copies = 2 * 48 * model.moe.top_k * len(model.moe_layers)
        assert sum(t.bytes for t in dispatch if len(t.shape) == 1) == 2 * copies * FLOAT  # the router's weights
    assert sent[16] == 4 * copies * 16 * FLOAT  # there and back, forward and backward
    assert sent[16] / sent["null"] == 16 / model.hidden_size


@pytest.mark.parametrize(
    ("block", "parallel"),
    [
        (2, {"pp": 4}),
        (3, {"pp": 3, "cuts": [1, 7]}),
        (1, {"pp": 4, "vpp": 2}),
        (3, {"pp": 2, "vpp": 4}),
        (2, {"pp": 2, "vpp": 2, "cuts": [1, 2, 7], "tp": 2}),
        ("null", {"pp": 2, "vpp": 2}),
    ],
)
def test_the_pipeline_sends_only_what_the_next_rank_lacks(block, parallel):
    model = small_model("layers=8", f"attn_res_block={block}")
    layout = layout_of(model, **parallel)
    snapshots = [sum(block != "null" and layer % block == 0 for layer in stage.layers) for stage in layout.stages]
    rows = sum(1 + sum(snapshots[max(0, chunk - layout.pp + 1) : chunk]) for chunk in range(1, len(snapshots)))
    sent = sum(t.bytes for t in transfers(model, rows=4, length=16, **parallel) if t.operation == "send")
    assert sent == 2 * rows * 4 * 16 * model.hidden_size * FLOAT


def test_kdas_context_traffic_does_not_grow_with_length():
    model, ranks = small_model("layers=2", "mla_layers=[]"), 3
    heads, width, halo = model.kda.heads, model.kda.head_dim, model.kda.conv_width - 1
    summary, state_gradient, convolution = heads * width * 2 * width, heads * width * width, halo * 3 * heads * width
    for length in (48, 768):
        sent = sum(t.bytes for t in transfers(model, rows=1, length=length, cp=ranks) if t.group == "cp")
        assert sent == model.layers * ranks * (summary + state_gradient + 2 * convolution) * FLOAT


def test_mla_gathers_only_the_latent():
    model = small_model("layers=1")
    gathered = [t for t in transfers(model, 1, 64, cp=2) if t.group == "cp" and t.operation == "_allgather_base_"]
    assert [t.shape for t in gathered] == [(32, model.mla.kv_rank + model.mla.shared_key_dim)] * 2


@pytest.mark.parametrize("seed", range(10))
def test_causal_work_is_even(seed):
    rng, ranks = np.random.default_rng(seed), [2, 3, 8, 32][seed % 4]
    tokens = ranks * 4096
    lengths = np.diff([0, *np.sort(rng.choice(np.arange(1, tokens), seed, replace=False)), tokens])
    attender, document, start, end = assign_pieces(lengths, ranks).T
    assert (start[1:] == end[:-1]).all() and (start[0], end[-1]) == (0, tokens)
    work = np.bincount(attender, (end - start) * (start + end - 2 * document + 1) / 2)
    assert work.max() <= 1.02 * work.mean()
