"""Times sparse attention: a whole training step beside the dense one, and its kernels beside their peers."""

from collections.abc import Callable, Sequence
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from k3mega.batch.example import Example
from k3mega.batch.row import pack
from k3mega.bench.comparison import Comparison, compare
from k3mega.bench.timing import machine, time_interleaved
from k3mega.config.compose import compose
from k3mega.config.model import MlaConfig
from k3mega.config.schema import Config
from k3mega.model.init import initialise
from k3mega.model.rank_model import RankModel
from k3mega.model_description.phases import resolve_phases
from k3mega.optim.optimiser import Optimiser
from k3mega.parallel.groups import Groups
from k3mega.runtime.backend import choose_backend
from k3mega.runtime.launch import launch
from k3mega.runtime.process import device, has_gpu
from k3mega.train.step import train_step
from k3mega.utils.errors import UserError
from k3mega_kernels.attention.spans import Spans
from k3mega_kernels.sparse_attention import eager, reference
from k3mega_kernels.sparse_attention.attention import attention
from k3mega_kernels.sparse_attention.indexer_loss import sparse_losses
from k3mega_kernels.sparse_attention.selection import choose

_STEP = (
    "model.mla.sparse.top_k=256 model.mla.sparse.heads=4 model.mla.sparse.head_dim=16 "
    "curriculum.seq_len=32768 curriculum.batch_tokens=32768"
)
_CPU_SHRINK = 8
_ON_PYTORCH = "the default path, on PyTorch's operations"


def _stepper(config: Config) -> Callable[[], object]:
    """Returns a function that takes one whole step, on random tokens. Each sequence is one document."""
    phase = resolve_phases(config)[0]
    model = RankModel(config.model, phase.layout, Groups(phase.layout), choose_backend(config))
    initialise(model.tensors(), config.seed, config.model.init_std)
    model.weights_were_loaded()
    optimiser = Optimiser(config.optim, model)
    shape = phase.stretches[-1].batch_tokens // phase.seq_len, phase.seq_len
    rows = [pack([Example(row)]) for row in np.random.default_rng(0).integers(config.model.vocab_size, size=shape)]
    return lambda: train_step(model, optimiser, model.batch_of(rows), config.optim.lr)


def _steps(overrides: Sequence[str], rounds: int) -> dict[str, Any]:
    settings = [*_STEP.split(), *overrides]
    sparse, dense = compose(settings), compose([*settings, "model.mla.sparse.top_k=null"])
    phase = resolve_phases(sparse)[0]
    if not sparse.model.mla.sparse.top_k or phase.layout.ranks > 1 or sparse.indexer_warm_up:
        raise UserError("`bench sparse` times a sparse step on one rank. Remove the overrides that make it another.")
    # A step takes seconds on CPU, and the first is no slower than the others.
    seconds = launch(
        lambda: time_interleaved({"sparse": _stepper(sparse), "dense": _stepper(dense)}, rounds, int(has_gpu())), 1
    )
    return {
        "work": f"a training step on documents of {phase.seq_len:,} tokens, with top_k={sparse.model.mla.sparse.top_k}",
        "machine": machine(),
        "ours_s": seconds["sparse"],
        "peer": "the same model with dense attention",
        "peer_s": seconds["dense"],
        "speedup": seconds["dense"] / seconds["sparse"],
    }


class _Kernels:
    """Sets up each kernel's benchmark, in the method of that name, for the last queries of one long document.

    A GPU times the Triton kernels at K3.1's shapes. A CPU times the default path at smaller ones.
    """

    def __init__(self) -> None:
        torch.manual_seed(0)
        self.mla = MlaConfig()
        self.shrink = 1 if has_gpu() else _CPU_SHRINK
        self.queries = 1024 // self.shrink
        self.keys = 131072 // self.shrink
        self.top_k = 2048 // self.shrink
        self.dtype = torch.bfloat16 if has_gpu() else torch.float32

    def random(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=self.dtype, device=device())

    def _sides(
        self, on: Callable[..., Tensor], name: str, plain: Callable[..., Tensor]
    ) -> tuple[Callable[..., Tensor], dict[str, Callable[..., Tensor]]]:
        """Returns our function and its peer. `on` takes the kernels first, and `plain` is the peer on CPU."""
        if not has_gpu():
            return partial(on, eager), {name: plain}
        from k3mega_kernels.sparse_attention import fused

        return partial(on, fused), {_ON_PYTORCH: partial(on, eager)}

    def sparse_attention(self) -> Comparison:
        mla = self.mla
        heads = mla.heads // self.shrink
        width = mla.kv_rank + mla.shared_key_dim
        scale = mla.query_dim**-0.5
        chosen = torch.rand(self.queries, self.keys).topk(self.top_k).indices.sort().values.to(device())

        def on(kernels: ModuleType, q: Tensor, latents: Tensor) -> Tensor:
            return attention(kernels, q, latents, chosen.int(), mla.kv_rank, scale).out

        def gathered(q: Tensor, latents: Tensor) -> Tensor:
            keys = F.embedding(chosen, latents)
            return F.scaled_dot_product_attention(q, keys, keys[..., : mla.kv_rank], scale=scale)

        return Comparison(
            f"attention of {self.queries} queries with {heads} heads to {self.top_k} of {self.keys} latents",
            *self._sides(on, "PyTorch scaled_dot_product_attention on gathered keys", gathered),
            [self.random(self.queries, heads, width), self.random(self.keys, width)],
            flops=6 * self.queries * heads * self.top_k * (width + mla.kv_rank),
        )

    def indexer(self) -> Comparison:
        heads, width = self.mla.sparse.heads, self.mla.sparse.head_dim
        spans = Spans((self.queries,), (self.keys,), device())
        target = torch.full((self.queries, self.top_k), 1 / self.top_k, device=device())

        def on(kernels: ModuleType, q: Tensor, weights: Tensor, keys: Tensor) -> Tensor:
            chosen = choose(kernels, q, weights, keys, spans, self.top_k)
            return sparse_losses(kernels, q, weights, keys, chosen, target)

        def whole(*index: Tensor) -> Tensor:
            is_later = torch.ones(self.queries, self.keys, dtype=torch.bool).triu_(self.keys - self.queries + 1)
            best = reference.index_scores(*index).masked_fill(is_later, -torch.inf).topk(self.top_k).values
            return F.kl_div(best.log_softmax(1), target, reduction="none").sum(1)

        weights = self.random(self.queries, heads) * (heads * width) ** -0.5
        return Comparison(
            f"the indexer's scan, top-{self.top_k} and loss, for {self.queries} queries over {self.keys} keys",
            *self._sides(on, "PyTorch autograd on the whole matrix of scores", whole),
            [self.random(self.queries, heads, width), weights, self.random(self.keys, width)],
            flops=2 * self.queries * heads * width * (self.keys + 3 * self.top_k),
        )


def bench(name: str, rounds: int, overrides: Sequence[str] = ()) -> dict[str, Any]:
    if name == "sparse":
        return _steps(overrides, rounds)
    return launch(lambda: compare(getattr(_Kernels(), name)(), rounds), 1)
