"""That both sides of a benchmark do the same work. Speed is not tested."""

import json

import pytest

from k3mega.diagnose import bench_kda, bench_kernels, bench_step
from tests.support.models import SMALL
from tests.support.program import k3mega


def result(name):
    found = json.loads(k3mega("bench", name, "--json", "--rounds", "1").out)
    assert found["speedup"] == pytest.approx(found["peer_s"] / found["ours_s"])
    return found


def test_the_step_benchmark_trains_the_same_model_on_both_sides(monkeypatch):
    smaller = [setting for setting in SMALL if not any(word in setting for word in ("attn_res", "latent", "q_rank"))]
    monkeypatch.setattr(bench_step, "SETTINGS", [*bench_step.SETTINGS, *smaller, "curriculum.batch_tokens=512"])
    assert result("step")["largest_loss_difference"] < 1e-4


def test_the_kda_benchmark_computes_the_same_on_both_sides(monkeypatch):
    monkeypatch.setattr(bench_kda, "TOKENS", 128)
    monkeypatch.setattr(bench_kda, "LENGTHS", (256,))
    assert result("kda")["largest_relative_difference"] < 1e-4


@pytest.mark.parametrize("name", ["attn_res", "glu", "attention", "experts", "conv", "norm"])
@pytest.mark.slow
def test_each_kernel_computes_what_its_peer_does(name, monkeypatch):
    monkeypatch.setattr(bench_kernels, "CPU_SHRINK", 64)
    found = result(name)
    assert found["largest_relative_difference"] < 1e-4
    assert found.get("share_of_matrix_ceiling") or found["share_of_copy_ceiling"] > 0
