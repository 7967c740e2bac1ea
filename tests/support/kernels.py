import torch

from k3mega.runtime.process import device
from tests.support.oracle import assert_close


def assert_same_function(fast, reference, *inputs, tolerance=1e-5):
    """Values and gradients of `fast` in fp32, against `reference` in fp64."""

    def results(function, dtype):
        leaves = [tensor.to(device(), dtype, copy=True).requires_grad_() for tensor in inputs]
        out = function(*leaves)
        direction = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(out)
        return dict(enumerate([out, *torch.autograd.grad(out, leaves, direction)]))

    assert_close(results(fast, torch.float32), results(reference, torch.float64), tolerance)


def through_sites(empty_bank, sites_between_blocks, eps=1e-2):
    """A stack in miniature, as a function of queries [sites, D], gains [sites, D], a running sum and some blocks."""

    def run(queries, gains, running_sum, *blocks):
        bank = empty_bank().plus(*blocks)
        for site, (query, gain) in enumerate(zip(queries, gains, strict=True)):
            out = bank.mix_and_norm(running_sum, query, gain, eps)
            if site % sites_between_blocks == 0:
                bank, running_sum = bank.plus(running_sum), out
            else:
                running_sum = running_sum + out
        # As a pipeline boundary does, this also reads a block from outside the bank.
        return torch.cat([bank.blocks[-1], running_sum])

    return run
