from functools import partial

import pytest
import torch

from k3mega_kernels.attention import flash, max_logit, reference, tiled
from k3mega_kernels.attention.spans import Spans
from tests.support.kernels import assert_same_function

SHAPES = [((40,), (40,)), ((1, 17, 1, 30), (1, 17, 1, 30)), ((5, 1, 20), (50, 9, 20)), ((300, 2), (700, 2))]


def make_inputs(lengths, key_width=12, value_width=8):
    queries, keys = map(sum, lengths)
    tensors = torch.randn(queries, 3, key_width), torch.randn(keys, 3, key_width), torch.randn(keys, 3, value_width)
    return Spans(*lengths, torch.device("cpu")), *tensors


@pytest.mark.parametrize("lengths", SHAPES)
@pytest.mark.parametrize("value_width", [8, 12, 20])
@pytest.mark.parametrize("most_tiled_keys", [0, 1024])
def test_flash_matches_the_full_matrix(lengths, value_width, most_tiled_keys, monkeypatch):
    monkeypatch.setattr(tiled, "MOST_KEYS", most_tiled_keys)
    spans, *inputs = make_inputs(lengths, value_width=value_width)
    functions = (partial(function, spans=spans, scale=0.4) for function in (flash.cpu_attention, reference.attention))
    assert_same_function(*functions, *inputs)


@pytest.mark.parametrize("lengths", SHAPES)
@pytest.mark.parametrize("floor", [-torch.inf, 6.0, 1000.0])
def test_largest_logit_is_exact_above_the_floor(lengths, floor, monkeypatch):
    monkeypatch.setattr(max_logit, "_QUERY_TILE", 16)
    monkeypatch.setattr(max_logit, "_KEY_TILE", 24)
    spans, q, k, _ = make_inputs(lengths)
    q = q * torch.tensor([0.1, 1.0, 5.0])[:, None]
    expected = reference.logits(q, k, spans, 0.4).amax((1, 2)).clamp(min=floor)
    torch.testing.assert_close(max_logit.max_logits(q, k, spans, 0.4, floor), expected)
