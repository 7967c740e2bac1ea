"""Packed documents never see each other. The decay is slow, since a fast one would hide a leak."""

import numpy as np
import pytest
import torch

from k3mega.batch.row import NO_TARGET, pack_documents
from k3mega.evaluate.logits import gather_gradients
from tests.support.against_plain import assert_matches_plain
from tests.support.models import on_ranks, small_model

LAYOUTS = [
    {},
    {"cp": 2},
    {"cp": 4},
    pytest.param({"tp": 2, "cp": 2, "pp": 2, "ep": 2, "recompute": "full"}, marks=pytest.mark.slow),
]
# Boundaries before, on and after the cuts between ranks, with documents shorter than the convolution.
AWKWARD = [[37, 51, 40], [31, 1, 1, 30, 1, 2, 62], [128], [1] * 64 + [64], [3] * 42 + [2]]


def documents(lengths):
    """Every token of the row has an id of its own."""
    return np.split(np.arange(sum(lengths)), np.cumsum(lengths)[:-1])


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_packed_equals_separate(layout):
    model = small_model("layers=3", "mtp.enabled=true")
    assert_matches_plain(model, [documents(lengths) for lengths in AWKWARD], slow_decay=True, **layout)


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_no_gradient_passes_from_one_document_to_another(layout):
    def run(model):
        sequence = pack_documents(documents([37, 51, 40]))
        sequence.tokens[1:, :37] = sequence.tokens[1:, 88:] = NO_TARGET
        model.prepare_gradients()
        model.backward(model.batch_of([sequence]))
        return gather_gradients(model).get("model.embed_tokens.weight")

    by_token = on_ranks(run, small_model("layers=3", "mtp.enabled=true"), slow_decay=True, **layout).abs().sum(1)
    assert (by_token[37:87] > 0).all()
    assert torch.equal(by_token[:37], torch.zeros(37)) and torch.equal(by_token[88:128], torch.zeros(40))


def test_a_rank_that_is_dealt_no_queries_takes_part_all_the_same():
    # Each document is too short to deal, and none begins in the last rank's slice.
    assert_matches_plain(small_model("layers=2"), [documents([6, 3, 7])], cp=4)
