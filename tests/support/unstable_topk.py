"""A `topk` as CUDA may run it: which of two equal scores wins depends on k. It makes ties common too."""

import torch

_topk = torch.topk


def unstable_topk(scores, k, dim=-1, **others):
    ranked = scores.detach().round(decimals=1)
    lean = torch.linspace(0, 0.01, scores.shape[-1]) * (-1) ** k
    indices = _topk(ranked + lean, k, dim=dim, **others).indices
    return torch.return_types.topk((scores.gather(dim, indices), indices))
