"""Transfers that travel behind compute: their order, and that they change no result."""

import random
from itertools import groupby

import numpy as np
import pytest
import torch
import torch.distributed as dist
from megatron.core.distributed.param_and_grad_buffer import _ParamAndGradBucketGroup
from torch.utils._python_dispatch import TorchDispatchMode

from k3mega.config.schema import OptimConfig
from k3mega.evaluate.logits import gather_gradients, gather_whole
from k3mega.model import rank_model
from k3mega.model.latent_moe import LatentMoE
from k3mega.optim.optimiser import Optimiser
from k3mega.parallel.packing import Packing
from k3mega.train.step import train_step
from tests.support.models import as_batch, on_ranks, random_rows, small_model
from tests.support.oracle import assert_close

ROWS = random_rows(random.Random(0), 272, rows=4, length=32)


class Events(TorchDispatchMode):
    """The real all-to-alls of tokens, the waits for them, and the products of each kind of expert."""

    def __init__(self, moe, monkeypatch):
        super().__init__()
        self.log, start = [], dist.all_to_all_single
        self.shared = {getattr(moe.shared, name).weight.data_ptr(): name for name in ("gate_up", "down")}

        def all_to_all(arriving, *args, async_op, **kwargs):
            is_tokens = arriving.shape[1] >= 16  # and not their weights' gradients
            work, log = start(arriving, *args, async_op=async_op, **kwargs), self.log if is_tokens else []
            log.append("start")
            return type("Work", (), {"wait": lambda _: (work.wait(), log.append("wait"))})()

        monkeypatch.setattr(dist, "all_to_all_single", all_to_all)

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.name() == "aten::_grouped_mm":
            self.log.append("experts")
        elif function.name() == "aten::mm" and args[1].data_ptr() in self.shared:
            self.log.append(self.shared[args[1].data_ptr()])
        return function(*args, **(kwargs or {}))

    def take(self):
        log, self.log = self.log, []
        return [name for name, same in groupby(log) for _ in (list(same) if name in ("start", "wait") else [1])]


@pytest.mark.parametrize(
    ("chunks", "expected"),
    [
        (1, "start gate_up wait experts start down wait"),
        (2, "start gate_up wait start experts wait start experts wait start down wait"),
        (3, "start gate_up wait start experts wait start start experts wait wait start experts wait start down wait"),
    ],
)
def test_every_transfer_has_compute_between_its_start_and_its_wait(chunks, expected, monkeypatch):
    def run(model):
        (moe,) = model.modules(LatentMoE)
        model.prepare_gradients()
        with Events(moe, monkeypatch) as events:
            out = moe(
                torch.randn(24, 32, requires_grad=True), Packing(np.array([24]), 1, model.groups.cp, model.device)
            )
            forward = events.take()
            out.sum().backward()
            return forward, events.take()

    forward, backward = on_ranks(run, small_model("layers=2"), ep=2, dispatch_chunks=chunks)
    assert forward == expected.split()
    assert backward == [{"start": "wait", "wait": "start"}.get(event, event) for event in reversed(forward)]


@pytest.mark.parametrize(
    "parallel", [{"ep": 2}, pytest.param({"pp": 2, "vpp": 2, "ep": 2}, marks=pytest.mark.slow)], ids=str
)
def test_a_paired_pass_computes_while_the_others_tokens_travel(parallel, monkeypatch):
    """With no shared experts and one chunk, nothing but the other pass can."""
    products, covered, start = [0], [], dist.all_to_all_single

    class Products(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            products[0] += function.name() in ("aten::mm", "aten::_grouped_mm")
            return function(*args, **(kwargs or {}))

    def all_to_all(*args, **kwargs):
        work, before = start(*args, **kwargs), products[0]
        return type("Work", (), {"wait": lambda _: (work.wait(), covered.append(products[0] > before))})()

    def run(model):
        model.prepare_gradients()
        with Products():
            model.backward(as_batch(model, ROWS * 2 * model.layout.pp**2))
        return sum(covered) / len(covered)

    monkeypatch.setattr(dist, "all_to_all_single", all_to_all)
    model = small_model("layers=4", "attn_res_block=1", "kda_per_mla=0", "moe.shared_experts=0", "moe.first_layer=0")
    alone, paired = (on_ranks(run, model, pair_passes=x, dispatch_chunks=1, **parallel) for x in (False, True))
    assert alone == 0 and paired > 0.6  # the first and the last passes have no partner


@pytest.mark.parametrize("parallel", [{"ep": 2}, {"tp": 2, "dp": 2, "ep": 4, "recompute": "full"}], ids=str)
def test_chunks_give_the_plain_paths_gradients(parallel):
    def run(model):
        model.prepare_gradients()
        model.backward(as_batch(model, ROWS))
        return gather_gradients(model)

    plain, whole, many = (on_ranks(run, small_model("layers=2"), dispatch_chunks=n, **parallel) for n in (0, 1, 19))
    assert_close(whole, plain, 1e-5)
    assert_close(many, plain, 1e-5)


@pytest.mark.parametrize("optimiser", ["muon", "adamw"])
def test_no_weight_is_read_before_its_update_has_arrived(optimiser, monkeypatch):
    """With a bucket for each weight, one that is used outside its module's forward would be stale."""
    monkeypatch.setattr(rank_model, "bucket_size", lambda _ranks: 1)

    def trained(gather_early):
        def run(model):
            steps = Optimiser(OptimConfig(name=optimiser), model)
            assert all(chunk.ddp_config.overlap_param_gather for chunk in model.chunks)
            for _ in range(3):
                train_step(model, steps, as_batch(model, ROWS), 1e-2)
                if gather_early:
                    list(model.boxes())
            return gather_whole(model.boxes())

        return on_ranks(run, small_model("layers=2", "mtp.enabled=true"), dp=2, micro_batch_size=2)

    late, early = trained(False), trained(True)
    assert not [name for name in early if not torch.equal(late[name], early[name])]


def test_most_updated_weights_are_on_their_way_before_they_are_needed(monkeypatch):
    monkeypatch.setattr(rank_model, "bucket_size", lambda _ranks: 8000)
    finish, early = _ParamAndGradBucketGroup.finish_param_sync, {}

    def noting(buckets, **settings):
        early.setdefault(buckets, buckets.param_gather_dispatched)
        finish(buckets, **settings)

    def run(model):
        steps = Optimiser(OptimConfig(), model)
        train_step(model, steps, as_batch(model, ROWS), 1e-2)
        monkeypatch.setattr(_ParamAndGradBucketGroup, "finish_param_sync", noting)
        train_step(model, steps, as_batch(model, ROWS), 1e-2)
        return list(early.values())

    started = on_ranks(run, small_model(), dp=2)
    assert len(started) > 10 and started.count(False) <= 3  # the first of Muon's, of AdamW's and of the experts'
