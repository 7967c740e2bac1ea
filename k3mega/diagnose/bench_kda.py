"""KDA's delta rule, forward and backward, beside transformers' chunked PyTorch fallback."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor
from transformers.models.kimi_linear.modeling_kimi_linear import chunk_kimi_delta_attention

from k3mega.diagnose.timing import machine, peak_bytes, time_in_turn
from k3mega.runtime.launch import launch
from k3mega.runtime.process import device, has_gpu
from k3mega_kernels.kda import chunked

TOKENS, HEADS, WIDTH = 2048, 4, 128
LENGTHS = (2048, 8192, 32768, 65536)


def _inputs(tokens: int) -> list[Tensor]:
    """q, k, v, log decay over K3's whole range, and beta."""
    torch.manual_seed(0)
    q, k, v, gate = torch.randn(4, 1, tokens, HEADS, WIDTH, device=device())
    beta = torch.rand(1, tokens, HEADS, device=device())
    tensors = (F.normalize(q, dim=-1), F.normalize(k, dim=-1), v.clone(), -5 * (2 * gate - 3).sigmoid(), beta)
    return [tensor.requires_grad_() for tensor in tensors]


def _ours(q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor) -> Tensor:
    if has_gpu():
        from fla.ops.kda import chunk_kda

        return chunk_kda(q, k, v, log_decay, beta, safe_gate=True)[0]
    starts = torch.zeros(q.shape[:2], dtype=torch.bool)
    return chunked.delta_rule(q * WIDTH**-0.5, k, v, log_decay, beta, starts, q.new_zeros(1, HEADS, WIDTH, WIDTH))[0]


def _peer(*inputs: Tensor) -> Tensor:
    return inspect.unwrap(chunk_kimi_delta_attention)(*inputs)[0]


def _both_passes(function: Callable[..., Tensor], inputs: list[Tensor]) -> list[Tensor]:
    out = function(*inputs)
    return [out.detach(), *torch.autograd.grad(out, inputs, inputs[2].detach())]


def _race(rounds: int) -> dict[str, Any]:
    ours, peer = (partial(_both_passes, function, _inputs(TOKENS)) for function in (_ours, _peer))
    difference = max(float((a - b).abs().max() / b.abs().max()) for a, b in zip(ours(), peer(), strict=True))
    seconds = time_in_turn({"ours": ours, "peer": peer}, rounds)
    return {
        "machine": machine(),
        "ours_s": seconds["ours"],
        "peer_s": seconds["peer"],
        "speedup": seconds["peer"] / seconds["ours"],
        "largest_relative_difference": difference,
    }


def _at_length(tokens: int) -> dict[str, float]:
    _both_passes(_ours, _inputs(64))  # loads the libraries' code, which would count as memory
    ours = partial(_both_passes, _ours, _inputs(tokens))
    peak = peak_bytes(ours)
    return {"tokens": tokens, "ours_s": time_in_turn({"ours": ours}, 3)["ours"], "ours_peak_gb": peak / 1e9}


def bench(rounds: int) -> dict[str, Any]:
    by_length = [launch(partial(_at_length, tokens), 1, isolate=True) for tokens in LENGTHS]
    peer = f"transformers {transformers.__version__}, chunk_kimi_delta_attention"
    return {"peer": peer} | launch(partial(_race, rounds), 1) | {"by_length": by_length}
