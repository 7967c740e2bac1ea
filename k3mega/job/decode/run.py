"""Loads a SOURCE into an engine, on each of its ranks."""

import os
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial

import torch

from k3mega.checkpoint.weights import load_weights
from k3mega.inference.engine import Engine
from k3mega.job.decode.job import DecodingJob
from k3mega.job.start_up.kernels import check_decoding_kernels, tunes
from k3mega.model.rank_model import RankModel
from k3mega.model_description.counts import total_parameters
from k3mega.model_description.lora_qat import LoraAndQat
from k3mega.parallel.groups import Groups
from k3mega.runtime.autotuning import set_autotuning
from k3mega.runtime.backend import Backend, choose_backend
from k3mega.runtime.launch import launch
from k3mega.runtime.process import has_gpu
from k3mega.serve.codec import Codec
from k3mega.utils.console import say
from k3mega.utils.errors import UserError

_MXFP4_BYTES = 4.25 / 8


def _check_room(job: DecodingJob, backend: Backend) -> None:
    """Refuses a model whose weights cannot fit even in the best layout, before a terabyte is downloaded."""
    size = total_parameters(job.config.model) * (
        _MXFP4_BYTES if job.config.lora.pack_experts else backend.dtype.itemsize
    )
    each = torch.cuda.mem_get_info()[1] if has_gpu() else os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if size > (room := each * job.layout.ranks):
        raise UserError(
            f"The model takes {size / 1e9:,.0f} GB, and there are {room / 1e9:,.0f} here. "
            "Spread it over more GPUs, with parallel.ep, tp or pp."
        )


def load_engine(job: DecodingJob, codec: Codec, keeps_routes: bool = False) -> Engine:
    """Builds the model, loads its weights and allocates the cache. Every rank calls it."""
    config = job.config
    backend = choose_backend(job.config)
    _check_room(job, backend)
    # A model that is narrow enough for larger passes gains too little from tuning to wait for it.
    tokens = config.engine.tokens_in_a_pass(config.model.hidden_size, on_gpu=False)
    set_autotuning(tunes(config.kernels, config.model, job.layout, tokens))
    model = RankModel(config.model, job.layout, Groups(job.layout), backend, lora_qat=LoraAndQat.of(config))
    check_decoding_kernels(model, config.kernels, made_progress=lambda: None)
    load_weights(model, job.stored)
    vocab_size = min(codec.vocab_size, config.model.vocab_size)
    engine = Engine(model, config.engine, vocab_size, keeps_routes, grammars=codec.grammar_compiler())
    if has_gpu() and engine.why_no_graphs:
        say(f"Decoding without CUDA graphs: {engine.why_no_graphs}.")
    return engine


def _on_a_rank(job: DecodingJob, work: Callable[[Engine, Codec], None]) -> None:
    with redirect_stdout(sys.stderr):  # only what is generated goes to a pipe
        engine = load_engine(job, codec := job.codec())
    engine.lead(partial(work, engine, codec))
    if drafts := engine.counts["drafts"]:
        with redirect_stdout(sys.stderr):
            say(f"{engine.counts['accepted_drafts'] / drafts:.0%} of {drafts:,} drafts were accepted.")


def with_an_engine(job: DecodingJob, work: Callable[[Engine, Codec], None]) -> None:
    """Starts the job's ranks, and runs `work` on the first of them with the loaded engine."""
    launch(partial(_on_a_rank, job, work), job.layout.ranks)
