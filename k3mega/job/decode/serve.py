"""Serves a SOURCE until a signal comes, and loads other weights into it on request."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

from k3mega.checkpoint.stored_model import StoredModel, find_model
from k3mega.checkpoint.weights import load_weights
from k3mega.config.model import ModelConfig
from k3mega.config.tree import differences
from k3mega.inference.engine import Engine
from k3mega.job.decode.job import DecodingJob
from k3mega.job.decode.run import load_engine
from k3mega.model.rank_model import RankModel
from k3mega.model.shards import shards_of
from k3mega.runtime.launch import launch, on_first_rank
from k3mega.runtime.signals import STOP_SIGNALS, catch, stop_was_requested
from k3mega.serve.app import Service
from k3mega.serve.server import listen, serve
from k3mega.utils.console import say
from k3mega.utils.errors import RankError, UserError
from k3mega_kernels.mxfp4 import SCALE

_MXFP4_NAN_SCALE = 255


def _is_finite(model: RankModel) -> bool:
    """Returns whether every rank's weights are finite. Every rank calls it."""
    is_finite = torch.ones((), dtype=torch.int32, device=model.device)
    for tensor in model.tensors():
        if tensor.is_floating_point() and tensor.numel():
            # A NaN spreads to both extremes, and this makes no copy of a large tensor.
            is_finite &= torch.stack(tensor.detach().aminmax()).isfinite().all()
        elif tensor.dtype == torch.uint8 and shards_of(tensor)[0].weight.name.endswith(SCALE):
            is_finite &= (tensor != _MXFP4_NAN_SCALE).all()
    dist.all_reduce(is_finite, dist.ReduceOp.MIN)
    return bool(is_finite)


def _load(new: StoredModel, old: StoredModel, model: RankModel) -> None:
    """Loads `new`. If that fails once some weights have been overwritten, it loads `old` again."""
    version = model.version
    try:
        load_weights(model, new, before_reading=model.weights_were_loaded)
        if not _is_finite(model):
            raise UserError(f"Some weights of {new.folder} are not finite. Use an earlier checkpoint.")
    except UserError as error:
        if model.version == version:
            raise
        try:
            load_weights(model, old)
        except UserError:
            raise RankError(f"{error}\nThe earlier weights are gone from {old.folder}, so the server stops.") from None
        raise


class _Reloader:
    """Replaces the served weights with those in a folder, once that is known to hold the same model."""

    def __init__(self, engine: Engine, stored: StoredModel) -> None:
        self._engine = engine
        self._stored = stored

    def __call__(self, path: str) -> None:
        try:
            if "\0" in path or not Path(path).is_dir():
                raise UserError(f"{path[:200]} is no folder on the server's machine.")
            new = find_model(path, own=self._stored.architecture)
            own = self._engine.model.architecture
        except OSError as error:
            raise UserError(f"{path[:200]} cannot be read: {error.strerror}.") from None
        # Settings that only training reads, such as the rule of balancing, are lost in an export.
        before, after = (_as_it_computes(each.architecture) for each in (self._stored, new))
        changes = [key for key in differences(before, after, "model.") if _matters(key)]
        if own.mtp.enabled and not new.architecture.mtp.enabled:
            changes.append("model.mtp.enabled")
        if new.lora_qat.qat != self._stored.lora_qat.qat:
            changes.append("qat")
        if changes:
            raise UserError(f"{path} differs from the model that is served, in {', '.join(changes)}.")
        self._engine.on_every_rank(partial(_load, new, self._stored))
        self._stored = new
        say(f"Loaded {new.folder}.")


def _as_it_computes(model: ModelConfig) -> ModelConfig:
    """Returns the architecture with its MLA layers listed, so that two spellings of one model compare equal."""
    return model.model_copy(update={"kda_per_mla": 0, "mla_layers": tuple(model.layers_with("mla"))})


def _matters(key: str) -> bool:
    """Returns whether decoding reads a setting."""
    training = ("mtp.", "init_std", "moe.balancing", "moe.quantile_bins", "moe.sign_step", "moe.aux_loss_weight")
    return not key.removeprefix("model.").startswith((*training, "scale"))  # the sizes themselves are compared


def _serve(job: DecodingJob, service: Service, host: str, port: int, may_reload: bool) -> None:
    sockets = []
    on_first_rank(lambda: sockets.append(listen(host, port)))  # before the weights, which may take minutes
    codec = job.codec()
    # A server that reloads is one for RL, whose trainer replays the routes.
    engine = load_engine(job, codec, keeps_routes=may_reload and bool(job.config.model.moe_layers))
    say(
        f"Loaded {job.stored.folder} on {job.layout}, {engine.model.backend}. The context is {engine.context:,} tokens."
    )
    service = replace(service, reload=_Reloader(engine, job.stored) if may_reload else None)
    catch(*STOP_SIGNALS)
    engine.lead(lambda: serve(sockets[0], service, engine, codec, stop_was_requested))


def run_server(job: DecodingJob, service: Service, host: str, port: int, may_reload: bool) -> None:
    launch(partial(_serve, job, service, host, port, may_reload), job.layout.ranks)
