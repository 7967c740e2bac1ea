import torch

from tests.support.oracle import assert_close


def assert_same_function(fast, reference, *inputs, tolerance=1e-5):
    """Values and gradients of `fast` in fp32, against `reference` in fp64."""

    def results(function, dtype):
        leaves = [tensor.to(dtype, copy=True).requires_grad_() for tensor in inputs]
        out = function(*leaves)
        direction = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(dtype)
        return dict(enumerate([out, *torch.autograd.grad(out, leaves, direction)]))

    assert_close(results(fast, torch.float32), results(reference, torch.float64), tolerance)
