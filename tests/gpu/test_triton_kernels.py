"""Our Triton kernels against their references, on a GPU or under the interpreter."""

from functools import partial

import pytest
import torch

from k3mega.runtime.process import device, has_gpu
from k3mega_kernels.attention import fused_max_logit
from k3mega_kernels.attention import reference as attention
from k3mega_kernels.attention.spans import Spans
from k3mega_kernels.attn_res import fused as attn_res
from k3mega_kernels.attn_res import reference as attn_res_reference
from k3mega_kernels.attn_res import with_fla
from k3mega_kernels.attn_res.bank import Bank
from k3mega_kernels.glu import fused as glu
from k3mega_kernels.glu import reference as glu_reference
from tests.support.kernels import assert_same_function, through_sites

PLAIN_BANK = partial(Bank, attn_res_reference.mix_and_norm)


@pytest.mark.parametrize("caps", [(4.0, 25.0), (None, None), (1.5, None), (None, 0.7)])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(("width", "size"), [(7, 10.0), (1100, 1e-3), (64, 1e4)])
def test_glu(caps, weighted, width, size):
    def bound(module):
        return lambda x, weight=None: module.glu(x, weight, *caps)

    x = torch.randn(3, 2 * width) * torch.tensor([[size], [min(size, 1)], [min(size, 3)]])
    assert_same_function(bound(glu), bound(glu_reference), x, *[torch.rand(3)] * weighted)


def test_glu_takes_no_rows_and_saves_only_its_inputs():
    x, weight = (torch.ones(shape, device=device(), requires_grad=True) for shape in ((0, 8), (0,)))
    out = glu.glu(x, weight, 4.0, 25.0)
    assert [id(saved) for saved in out.grad_fn.saved_tensors] == [id(x), id(weight)]
    assert [gradient.shape for gradient in torch.autograd.grad(out.sum(), (x, weight))] == [(0, 8), (0,)]


@pytest.mark.parametrize(
    ("blocks", "sites", "between", "tokens", "width"),
    [(0, 1, 1, 3, 16), (0, 5, 1, 2, 10), (2, 11, 10, 3, 37), (8, 2, 24, 2, 1100), (1, 2, 24, 35, 8)],
)
def test_depth_mix(blocks, sites, between, tokens, width):
    sources = [(index + 0.1) * torch.randn(tokens, width) for index in range(blocks + 1)]
    functions = (through_sites(bank, between) for bank in (attn_res.FusedBank, PLAIN_BANK))
    assert_same_function(*functions, torch.randn(sites, width) * width**-0.5, torch.randn(sites, width), *sources)


def from_one_payload(bank):
    return lambda queries, gains, payload: through_sites(bank, 24)(queries, gains, *payload.chunk(3))


def test_depth_mix_survives_scores_beyond_the_range_of_exp():
    # Scores of about -130, 130 and 130. The tie leaves the query a gradient to compare.
    low, high = -torch.randn(4, 16).abs(), torch.randn(4, 16).abs()
    functions = map(from_one_payload, (attn_res.FusedBank, PLAIN_BANK))
    payload = torch.cat([low, high, high.flip(1)])
    assert_same_function(*functions, torch.full((1, 16), 10.0), torch.randn(1, 16), payload, tolerance=1e-4)


def test_depth_mix_takes_sources_at_any_address():
    functions = map(from_one_payload, (attn_res.FusedBank, PLAIN_BANK))
    assert_same_function(*functions, torch.randn(2, 7), torch.randn(2, 7), torch.randn(9, 7))


def test_flas_depth_mix():
    functions = (through_sites(bank, 2) for bank in (partial(Bank, with_fla.mix_and_norm), PLAIN_BANK))
    assert_same_function(*functions, torch.randn(3, 32) / 6, torch.randn(3, 32), *torch.randn(2, 3, 32))


@pytest.mark.parametrize(("queries", "keys"), [((1,), (1,)), ((70, 1, 9), (70, 1, 9)), ((5, 66), (140, 67))])
def test_largest_logit(queries, keys):
    spans = Spans(queries, keys, device())
    q, k = (torch.randn(sum(lengths), 3, 24, device=device())[..., :20] for lengths in (queries, keys))
    q = q * torch.tensor([[0.01], [1], [5]], device=device())  # the first head stays under the floor
    expected = attention.logits(q, k, spans, 0.3).amax((1, 2)).clamp(min=0.5)
    assert fused_max_logit.max_logits(q, k, spans, 0.3, 0.5).tolist() == pytest.approx(expected.tolist(), rel=1e-5)


@pytest.mark.slow
@pytest.mark.skipif(not has_gpu(), reason="the interpreter would take hours")
def test_rows_past_two_billion_elements():
    rows, width = 2**31 // 4096 + 8, 4096
    x = torch.randn(rows, width, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    query, gain = torch.randn(2, width, device="cuda") / 64

    def mix(bank):
        return lambda x: bank().plus(x).mix_and_norm(x.flip(1), query, gain, 1e-5)

    def gated(module):
        return lambda x: module.glu(x, None, 4.0, 25.0)

    for fast, plain in ((gated(glu), gated(glu_reference)), (mix(attn_res.FusedBank), mix(PLAIN_BANK))):
        actual, expected = fast(x)[-4:], plain(x[-4:])
        torch.testing.assert_close(actual, expected, atol=1e-2, rtol=2e-2)
        gradients = (torch.autograd.grad(out.square().sum(), x)[0][-4:].float() for out in (actual, expected))
        assert torch.cosine_similarity(*gradients).min() > 0.999
        del actual, expected
