"""Each of these fails once megatron-core no longer needs the patch, which is then to be removed."""

import subprocess
import sys
from unittest import mock

import pytest
import torch
from megatron.core import jit

from k3mega.base.errors import RankError
from k3mega.config.schema import OptimConfig
from k3mega.model import rank_model
from k3mega.optim.optimiser import Optimiser
from k3mega.runtime.cpu_shim import patches
from k3mega.train.step import train_step
from tests.support.models import as_batch, on_ranks, small_model

ROWS = [[torch.arange(16).numpy()]] * 2
NEEDED_TO_RUN = [patch for patch in patches.PATCHES if patch is not patches.nothing_is_compiled]


def one_step(model):
    return train_step(model, Optimiser(OptimConfig(), model), as_batch(model, ROWS), 1e-3).loss


@pytest.fixture
def shim_without():
    def install(*left_out):
        mock.patch.stopall()
        for patch in patches.PATCHES:
            if patch not in left_out:
                patch()

    yield install
    install()


@pytest.mark.parametrize("patch", [None, *NEEDED_TO_RUN])
def test_megatron_fails_on_cpu_without_the_patch(patch, shim_without):
    shim_without(patch)
    model = small_model("layers=2", "mtp.enabled=true")
    if patch is None:
        assert on_ranks(one_step, model, pp=2, ep=2, dispatch_chunks=0) > 0
    else:
        with pytest.raises(RankError):
            on_ranks(one_step, model, pp=2, ep=2, dispatch_chunks=0)


def test_megatron_compiles_its_small_functions():
    assert jit.jit_fuser is torch.compile


def test_megatron_reduces_within_a_group_of_one(monkeypatch):
    def collectives(model):
        with torch.profiler.profile() as profile:
            one_step(model)
        return sum("reduce_scatter" in event.key for event in profile.key_averages())

    assert on_ranks(collectives, small_model("layers=1")) == 0
    monkeypatch.setattr(rank_model, "skip_lone_collectives", lambda _: None)
    assert on_ranks(collectives, small_model("layers=1")) > 0


@pytest.mark.slow
def test_megatron_misses_muon_without_the_alias():
    code = "from megatron.core.optimizer import emerging_optimizers as e; print(e.HAVE_EMERGING_OPTIMIZERS)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout.strip() == "False"
