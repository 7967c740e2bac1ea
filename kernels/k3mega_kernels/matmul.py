"""Matrix products."""

import torch.nn.functional as F
from torch import Tensor


def matmul(a: Tensor, b: Tensor) -> Tensor:
    return a @ b


def linear(x: Tensor, weight: Tensor) -> Tensor:
    return F.linear(x, weight)
