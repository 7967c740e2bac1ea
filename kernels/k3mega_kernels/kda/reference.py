"""The delta rule token by token. It defines the result; only checks run it."""

import torch
from torch import Tensor


def delta_rule(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, starts: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns the outputs [B, T, H, V] and the final state.

    q, k, log_decay: [B, T, H, K], with q already scaled. v: [B, T, H, V]. beta: [B, T, H].
    starts: [B, T], true on the first token of a document. state: [B, H, K, V].
    """
    outputs = []
    for t in range(q.shape[1]):
        state = state * ~starts[:, t, None, None, None]
        state = state * log_decay[:, t, :, :, None].exp()
        error = v[:, t] - torch.einsum("bhkv,bhk->bhv", state, k[:, t])
        state = state + torch.einsum("bh,bhk,bhv->bhkv", beta[:, t], k[:, t], error)
        outputs.append(torch.einsum("bhkv,bhk->bhv", state, q[:, t]))
    return torch.stack(outputs, dim=1), state
