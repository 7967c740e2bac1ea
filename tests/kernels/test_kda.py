import pytest
import torch
import torch.nn.functional as F

from k3mega_kernels.kda import chunked, reference
from tests.support.oracle import assert_close

NAMES = ("q", "k", "v", "log_decay", "beta", "state")
GATES = {
    "random": lambda shape: -5 * torch.rand(shape),
    "at the bound": lambda shape: torch.full(shape, -5.0),
    "at zero": torch.zeros,
    "alternating": lambda shape: (-5.0 * (torch.arange(shape[1]) % 2)).view(1, -1, 1, 1).expand(shape).clone(),
    "unbounded": lambda shape: -F.softplus(4 * torch.randn(shape)) * 16 * torch.rand(shape[2], 1),
    "rare cliffs": lambda shape: -0.01 - 3000.0 * (torch.rand(shape) < 0.05),
}


def make_inputs(length, gate, batch=2, heads=3, width=16, values=12):
    shape = (batch, length, heads, width)
    q, k = (F.normalize(torch.randn(shape), dim=-1) for _ in range(2))
    v, beta = torch.randn(*shape[:3], values), torch.rand(shape[:3])
    return [q, k, v, GATES[gate](shape), beta, torch.randn(batch, heads, width, values)]


def results(function, inputs, starts, dtype, scale=1.0):
    inputs = [tensor.to(dtype, copy=True).requires_grad_() for tensor in inputs]
    out, state = function(*inputs[:5], starts, inputs[5])
    generator = torch.Generator().manual_seed(1)
    loss = sum((x * torch.randn(x.shape, generator=generator)).sum() for x in (out, state))
    gradients = torch.autograd.grad(scale * loss, inputs)
    return {"out": out, "final": state} | {f"d_{name}": value for name, value in zip(NAMES, gradients, strict=True)}


def check(inputs, starts, scale=1.0):
    actual = results(chunked.delta_rule, inputs, starts, torch.float32, scale)
    assert_close(actual, results(reference.delta_rule, inputs, starts, torch.float64, scale), 1e-4)


@pytest.mark.parametrize("gate", GATES)
@pytest.mark.parametrize("packed", [False, True])
def test_matches_the_fp64_recurrence(gate, packed):
    check(make_inputs(150, gate), torch.rand(2, 150) < 0.1 * packed)


@pytest.mark.parametrize("gate", GATES)
def test_wide_heads_and_documents_over_long_segments(gate):
    check(make_inputs(1100, gate, batch=1, heads=2, width=64, values=8), torch.rand(1, 1100) < 0.003)


@pytest.mark.parametrize("length", [1, 2, 15, 16, 17, 64, 65, 200])
def test_any_length_over_several_segments(length, monkeypatch):
    monkeypatch.setattr(chunked, "_SEGMENT_ELEMENTS", 1)
    check(make_inputs(length, "at zero"), torch.zeros(2, length, dtype=torch.bool))


@pytest.mark.parametrize("scale", [1e-12, 1e12])
def test_gradients_of_any_size_survive_the_bound(scale):
    check(make_inputs(64, "at the bound"), torch.zeros(2, 64, dtype=torch.bool), scale)


def test_repeated_keys_with_full_writes_stay_exact():
    q, k, v, log_decay, beta, state = make_inputs(64, "at zero")
    k = F.normalize(k[:, :1] + 0.01 * k, dim=-1)
    check([q, k, v, log_decay, torch.ones_like(beta), state], torch.zeros(2, 64, dtype=torch.bool))


@pytest.mark.parametrize(("gate", "bound"), [("random", 0.0), ("at the bound", 0.0), ("unbounded", 1e-6)])
@pytest.mark.parametrize("token", [1, 8, 15, 16, 40])
def test_a_later_token_does_not_change_earlier_outputs(gate, bound, token):
    *inputs, state = make_inputs(48, gate)
    starts = torch.zeros(2, 48, dtype=torch.bool)
    before, _ = chunked.delta_rule(*inputs, starts, state)
    for tensor, other in zip(inputs, make_inputs(48, "at zero"), strict=False):
        tensor[:, token] = other[:, token]
    after, _ = chunked.delta_rule(*inputs, starts, state)
    assert (after - before)[:, :token].abs().max() <= bound
    assert (after - before)[:, token].abs().max() > 1e-3
