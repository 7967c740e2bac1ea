"""A case for each kernel that only decoding runs."""

from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from k3mega.config.model import ModelConfig
from k3mega.job.kernel_checks.case import Case, Inputs
from k3mega.model.builder import Leaves
from k3mega.runtime.process import device
from k3mega_kernels.kda.reference import delta_rule
from k3mega_kernels.paged import reference

_PAGE, _PAGES = 48, 16


def decoding_cases(model: ModelConfig, leaves: Leaves, random: Inputs, tp: int) -> Iterator[Case]:
    if not all(map(model.is_mla, model.all_layers)):
        yield from _kda(model.kda.heads // tp, model.kda.head_dim, leaves, random)
    if any(map(model.is_mla, model.all_layers)):
        for length in (1, 2, 19):
            yield _attention(model, model.mla.heads // tp, length, leaves, random)


def _kda(heads: int, width: int, leaves: Leaves, random: Inputs) -> Iterator[Case]:
    def inputs(length: int, dtype: torch.dtype) -> list[Tensor]:
        q, k, v, decay = random(4, 3, length, heads, width, dtype=torch.float32)
        by_head = (F.normalize(q, dim=-1), F.normalize(k, dim=-1), v)
        return [*(x.to(dtype) for x in by_head), -F.softplus(decay - 2), decay[..., 0].sigmoid()]

    pool = random(7, 2, heads, width, width, dtype=torch.float32)  # as in a store, a layer's states lie apart

    def stepped(kernel: Callable[..., Tensor]) -> Callable[..., Tensor]:
        def run(*tensors: Tensor) -> Tensor:
            blocks = torch.tensor([[5, 0], [2, 6], [1, 3]], device=device())[:, : tensors[0].shape[1]].contiguous()
            out = kernel(*tensors, (own := pool.clone())[:, 1], blocks)
            return torch.cat([out.flatten(), (own - pool).flatten()])[None]

        return torch.no_grad()(run)

    for length in (1, 2):
        fast, slow = stepped(leaves.cached_kda.steps), stepped(reference.delta_steps)
        yield Case("KDA's decoding steps", fast, slow, inputs(length, torch.float32), [])

    def chunked(kernel: Callable[..., tuple[Tensor, Tensor]]) -> Callable[..., Tensor]:
        def run(*tensors: Tensor) -> Tensor:
            return torch.cat([x.flatten().float() for x in kernel(*tensors, pool[:3, 0].contiguous())])[None]

        return torch.no_grad()(run)

    def plain(q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        return delta_rule(q, k, v, decay, beta, torch.zeros_like(beta[..., 0], dtype=torch.bool), state)

    yield Case("KDA from a state", chunked(leaves.cached_kda.chunks), chunked(plain), inputs(70, random.dtype), [])


def _attention(model: ModelConfig, heads: int, length: int, leaves: Leaves, random: Inputs) -> Case:
    """A sequence that has just begun, one that ends with a page, and one whose keys are split. The rest is NaN."""
    width = model.mla.kv_rank + model.mla.shared_key_dim
    starts = torch.tensor([0, _PAGE - length, 600], device=device())
    first_rows = (torch.arange(3 * _PAGES, device=device()) * 7 % (3 * _PAGES) * _PAGE).view(3, _PAGES)
    pages = reference.Pages(first_rows, starts, starts + length, _PAGE)
    latents = torch.full((3 * _PAGES * _PAGE, width), torch.nan, dtype=random.dtype, device=device())
    for own, end in zip(first_rows, pages.ends.tolist(), strict=True):
        positions = torch.arange(end, device=device())
        latents[own[positions // _PAGE] + positions % _PAGE] = random(end, width)

    def bound(kernel: Callable[..., Tensor]) -> Callable[..., Tensor]:
        return torch.no_grad()(lambda q: kernel(q, latents, pages, model.mla.kv_rank, 2 * width**-0.5))

    return Case(
        "paged attention",
        bound(leaves.paged_attention),
        bound(reference.attention),
        [random(3, length, heads, width)],
        [],
    )
