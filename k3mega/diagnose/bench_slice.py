"""Forward and backward through a few layers at K3's width, with real routing. There is no optimiser step."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from k3mega.batch.row import pack_documents
from k3mega.config.compose import compose
from k3mega.config.curriculum import resolve_phases
from k3mega.config.flops import training_flops
from k3mega.config.schema import Config
from k3mega.diagnose.contest import against_ceilings
from k3mega.diagnose.timing import machine, peak_bytes, time_in_turn
from k3mega.model.init import draw
from k3mega.model.rank_model import RankModel
from k3mega.model.shards import shards_of
from k3mega.parallel.groups import Groups
from k3mega.runtime.backend import choose_backend
from k3mega.runtime.launch import launch
from k3mega.runtime.process import has_gpu

# As many experts and as large a vocabulary as leave room on one H100.
_ON_GPU = ["model=k3", "model.layers=4", "model.moe.experts=32", "model.vocab_size=16384", "model.mtp.enabled=false"]
_ONE_SEQUENCE = ["curriculum.seq_len=8192", "curriculum.batch_tokens=8192"]


def slice_config(*overrides: str) -> Config:
    return compose([*[*_ON_GPU, *_ONE_SEQUENCE] * has_gpu(), *overrides])


def build_slice(config: Config) -> tuple[RankModel, Callable[[], object]]:
    """With a function that runs this rank's share of one batch of random tokens."""
    architecture, length, layout = config.model, config.curriculum.seq_len, resolve_phases(config)[0].layout
    model = RankModel(architecture, layout, Groups(layout), choose_backend(config))
    for tensor in model.tensors():
        for shard in shards_of(tensor):
            values = shard.box(tensor).data
            if shard.weight.init == "normal" and has_gpu():
                values.normal_(0, architecture.init_std)  # on the device, since the host would take minutes
            else:
                values.copy_(draw(shard.weight, config.seed, architecture.init_std))
    model.prepare_gradients()
    shape = config.curriculum.batch_tokens // length, length
    rows = np.random.default_rng(0).integers(architecture.vocab_size, size=shape)
    return model, partial(model.backward, model.batch_of([pack_documents([row]) for row in rows]))


def _measure(rounds: int) -> dict[str, Any]:
    model, passes = build_slice(config := slice_config())
    architecture, backend = model.architecture, model.backend
    tokens, length = config.curriculum.batch_tokens, config.curriculum.seq_len
    peak = peak_bytes(passes)
    seconds = time_in_turn({"ours": passes}, rounds)["ours"]
    flops = training_flops(architecture, tokens, tokens * (length + 1) // 2)
    return {
        "work": f"{architecture.layers} layers of width {architecture.hidden_size}, {tokens} tokens, {backend}",
        "machine": machine(),
        "ours_s": seconds,
        "tokens_per_s": tokens / seconds,
        "activations_peak_gb": peak / 1e9,
    } | against_ceilings(seconds, backend.dtype, flops)


def bench(_name: str, rounds: int) -> dict[str, Any]:
    return launch(partial(_measure, rounds), 1)
