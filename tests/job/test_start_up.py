"""A phase's start-up on real ranks, with one small kernel on the trace's pretend compiler in place of the model's."""

import shutil
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from triton.runtime.cache import triton_key

from k3mega.config.compose import compose
from k3mega.config.schema import KernelsConfig
from k3mega.job.kernel_checks import passed
from k3mega.job.kernel_checks.cases import Cases
from k3mega.job.start_up import kernels
from k3mega.model.kernel_case import Case
from k3mega.model_description.lora_qat import NO_LORA_QAT
from k3mega.model_description.phases import resolve_phases
from k3mega.runtime.backend import Backend
from k3mega.runtime.kernel_sharing import ARCHIVE
from k3mega.runtime.launch import launch
from k3mega.utils.console import logging_to
from k3mega.utils.errors import RankError
from tests.support.models import small_model
from tests.support.tuned_kernel import WARPS, launch_fill, on_node

RUN = Path("run")
MODEL = small_model()


def start(nodes, cp=1, seq_len=256, tunes=True, check=True, wrong=False, driver="580", gpus=None, crashes=False):
    """Starts a rank on each node. Returns, for each, its compilations, its kernel's warps and whether it checked."""
    RUN.mkdir(exist_ok=True)
    triton_key()  # once for all the forks

    def run():
        rank, references = dist.get_rank(), []
        group = dist.new_subgroups(cp)[0]
        layout = SimpleNamespace(ranks=len(nodes), micro_batch_size=1, cp=cp, tp=1)
        model = SimpleNamespace(
            layout=layout, groups=SimpleNamespace(cp=group), architecture=MODEL, backend=Backend(), lora_qat=NO_LORA_QAT
        )
        model.shares_prefixes = False

        def fast(x):
            launch_fill()
            return x * (1 + wrong) / cp

        def reference(x):
            references.append(x)
            return x

        def warm_up(*_):
            if rank == len(nodes) - 1:
                launch_fill(32)  # as the last stage has kernels of its own

        case = Case("fill", fast, reference, [torch.ones(4)], [], shared_by=group if cp > 1 else None)
        with ExitStack() as stack:
            compiled = stack.enter_context(on_node(nodes[rank]))
            stack.enter_context(logging_to(Path("train.log")))
            stack.enter_context(mock.patch.object(Cases, "__iter__", lambda _: iter([case] * 2)))
            stack.enter_context(mock.patch.object(kernels, "warm_up", warm_up))
            stack.enter_context(mock.patch.object(passed, "this_gpu", lambda: ((gpus or nodes)[rank], driver)))
            if crashes:
                kernels.prepare_kernels(model, seq_len, check, RUN, lambda: None)
                return None
            with kernels.keeping_kernels(RUN, tunes):
                kernels.prepare_kernels(model, seq_len, check, RUN, lambda: None)
                own = len(compiled), launch_fill(), bool(references)
        dist.all_gather_object(everyones := [None] * len(nodes), own)
        return SimpleNamespace(**dict(zip(("compiled", "warps", "checked"), zip(*everyones, strict=True), strict=True)))

    return launch(run, len(nodes), isolate=True)


@pytest.mark.parametrize("check", [True, False])
@pytest.mark.slow
def test_the_first_group_tunes_for_all_and_a_requeued_job_compiles_nothing(check):
    cold = start("abcd", cp=2, check=check)
    assert cold.compiled == (len(WARPS), len(WARPS), 0, len(WARPS)), "the last rank's are those of its warm-up"
    assert len(set(cold.warps)) == 1 and cold.checked == (check,) * 4
    requeued = start("efgh", cp=2, check=check)
    assert (requeued.compiled, requeued.warps, requeued.checked) == ((0,) * 4, cold.warps, cold.checked)


def test_a_run_that_crashes_in_its_first_step_has_stored_its_kernels():
    start("a", crashes=True)
    assert start("b").compiled == (0,)


def test_a_context_parallel_group_checks_again_if_one_of_its_gpus_is_new():
    start("abcd", cp=2)
    assert start("abcd", cp=2, gpus="abcx").checked == (False, False, True, True)


@pytest.mark.slow
def test_a_check_is_remembered_only_for_the_same_shape_gpu_driver_software_and_kernels(monkeypatch, tmp_path):
    assert start("a").checked == (True,)
    assert start("a").checked == (False,)
    for change in ({"seq_len": 512}, {"gpus": "x"}, {"driver": "590"}, {"tunes": False}):
        assert start("a", **change).checked == (True,), change
    Path("edited").mkdir()
    Path("edited/kernel.py").write_text("x = 1")
    for change in (
        mock.patch.dict("os.environ", TRITON_F32_DEFAULT="ieee"),
        mock.patch.object(passed, "package_versions", lambda: {"torch": "9"}),
        mock.patch.object(passed, "_SOURCES", (*passed._SOURCES, Path("edited"))),
    ):
        with change:
            assert start("a").checked == (True,), change
    assert start("a").checked == (False,)
    shutil.rmtree(RUN)
    start("b")  # the run now has another node's autotuning results
    assert start("a").checked == (True,)


def test_the_check_of_decoding_is_remembered_apart_from_that_of_training(monkeypatch):
    checked = []
    backend = SimpleNamespace(experimental=True, gpu_kernels=True, dtype=torch.float32)
    model = SimpleNamespace(architecture=MODEL, backend=backend, layout=SimpleNamespace(tp=1), lora_qat=NO_LORA_QAT)
    monkeypatch.setattr("k3mega.job.kernel_checks.cases.choose_ops", lambda *_: None)
    monkeypatch.setattr(passed, "_software", dict)

    def start_to_decode(gpu, wrong=False):
        case = Case("fill", lambda x: x * (1 + wrong), lambda x: x, [torch.ones(4)], [])
        monkeypatch.setattr(Cases, "decoding", lambda _: (checked.append(gpu) or each for each in [case]))
        monkeypatch.setattr(passed, "this_gpu", lambda: (gpu, "580"))
        kernels.check_decoding_kernels(model, KernelsConfig(), lambda: None)

    def run():
        with on_node("a"):
            with pytest.raises(RankError, match="computes wrong results"):
                start_to_decode("a", wrong=True)
            for gpu in "aaba":
                start_to_decode(gpu)
            assert checked == ["a", "a", "b"]
            assert not passed.PassedCheck(Cases(MODEL, backend, tokens=0)).holds()

    launch(run, 1, isolate=True)


def test_a_failed_check_is_not_remembered_and_ends_an_earlier_pass():
    start("ab", cp=2)
    with pytest.raises(RankError, match="computes wrong results"):
        start("ab", cp=2, gpus="ax", wrong=True)
    assert start("ab", cp=2, gpus="ax").checked == (True, True)
    with pytest.raises(RankError, match="computes wrong results"):
        start("ab", cp=2, gpus="ay", wrong=True)
    assert start("ab", cp=2).checked == (True, True)


@pytest.mark.parametrize("damage", [lambda data: data[:100], lambda data: data[:200] + b"damage" + data[206:]])
def test_a_damaged_archive_is_replaced(damage):
    start("a")
    (RUN / ARCHIVE).write_bytes(damage((RUN / ARCHIVE).read_bytes()))
    assert start("b").compiled == (2 * len(WARPS),)
    assert Path("train.log").read_text().count(f"Warning: {RUN / ARCHIVE} cannot be read") == 1
    assert start("c").compiled == (0,)


def test_an_archive_that_cannot_be_written_does_not_stop_the_run():
    (RUN / ARCHIVE).mkdir(parents=True)
    assert start("a").checked == (True,)
    assert f"Warning: {RUN / ARCHIVE} cannot be written" in Path("train.log").read_text()


def test_the_first_rank_shows_its_progress(monkeypatch):
    monkeypatch.setattr(kernels, "_SECONDS_BETWEEN_LINES", 0)
    start("ab")
    log = Path("train.log").read_text()
    assert log.count("The latest is fill.") == len(WARPS) and f"This start compiled {len(WARPS)}." in log


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("recipe=tiny", False),
        ("recipe=tiny kernels.tune=true", True),
        ("recipe=k3_one_gpu", True),
        ("recipe=k3", True),
        ("recipe=k3 kernels.tune=false", False),
    ],
)
def test_only_tiny_micro_batches_go_untuned(overrides, expected):
    config = compose(overrides.split())
    for phase in resolve_phases(config):
        tokens = phase.layout.micro_batch_size * phase.seq_len
        assert kernels.tunes(config.kernels, config.model, phase.layout, tokens) == expected
