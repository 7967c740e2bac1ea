"""Unbroken documents far longer than any chunk, segment or rank's slice."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from k3mega.config.compose import compose
from k3mega.evaluate.logits import gather_gradients
from k3mega_kernels.kda import chunked, reference
from tests.support.models import as_batch, on_ranks
from tests.support.oracle import assert_close

pytestmark = pytest.mark.slow


def test_a_64k_document_crosses_the_context_cut():
    model = compose(["model=narrow", "model.layers=2", "model.mla.heads=1", "model.moe.first_layer=2"]).model
    document = np.random.default_rng(0).integers(272, size=65536)

    def gradients(documents, **parallel):
        def run(model):
            model.prepare_gradients()
            model.backward(as_batch(model, [documents]))
            return gather_gradients(model)

        return on_ranks(run, model, slow_decay=True, **parallel)

    whole = gradients([document])
    assert_close(gradients([document], cp=2), whole, 1e-3)
    with pytest.raises(AssertionError):
        assert_close(gradients(np.split(document, 2), cp=2), whole, 1e-3)


def test_kda_remembers_across_an_unbroken_million_tokens():
    """Only the two ends write, so the middle acts as one token that decays: the recurrence can check the whole."""
    length, end = 2**20, 40
    q, k = F.normalize(torch.randn(2, 1, length, 1, 16), dim=-1)
    v, log_decay, beta = torch.randn_like(q), -(2.0**-20) * torch.randint(3, q.shape), torch.rand(1, length, 1)
    beta[:, end:-end] = 0
    short = [torch.cat([x[:, : end + 1], x[:, -end:]], dim=1).double() for x in (q, k, v, log_decay, beta)]
    short[3][:, end] = log_decay[:, end:-end].double().sum(1)

    def results(function, inputs):
        inputs = [x.requires_grad_() for x in inputs]
        starts, state = torch.zeros(inputs[0].shape[:2], dtype=torch.bool), inputs[0].new_zeros(1, 1, 16, 16)
        out = function(*inputs, starts, state)[0][:, -end:]
        gradients = torch.autograd.grad(out.square().sum(), inputs[1:])
        return dict(enumerate([out, *(gradient[:, :end] for gradient in gradients)]))

    assert_close(results(chunked.delta_rule, [q, k, v, log_decay, beta]), results(reference.delta_rule, short), 1e-3)
