"""`pytest --on=X` picks what the tests run on. Each needs a process of its own, since it changes how libraries
import."""

import gc
import importlib
import os
import sys

import pytest

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ["HF_DATASETS_OFFLINE"] = "1"
os.environ.pop("MLFLOW_TRACKING_URI", None)
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"  # for the programs that tests start: threads that share a core spin
# A fork that collected an earlier test's process group would abort, or wait for threads that it lacks.
os.register_at_fork(after_in_child=gc.freeze)
pytest.register_assert_rewrite("tests.support")

# The folders that only these run.
_FOLDERS = {
    "cpu": (),
    "interpreter": ("gpu", "interpreter"),
    "te": ("te",),
    "gpu": ("gpu",),
    "trace": ("gpu", "trace"),
    "slurm": ("slurm",),
    "s3": ("s3",),
    "llama.cpp": ("llama",),
}


def pytest_addoption(parser):
    parser.addoption(
        "--on",
        choices=_FOLDERS,
        default="cpu",
        help="cpu; Triton's interpreter; Transformer Engine's Python; a real GPU; the trace's pretend GPU; "
        "tools/local-slurm; MinIO; llama.cpp",
    )


def pytest_ignore_collect(collection_path, config):
    parts = collection_path.relative_to(config.rootpath).parts
    if len(parts) < 2 or parts[0] != "tests":
        return None
    if wanted := _FOLDERS[config.getoption("on")]:
        return parts[1] not in wanted or None
    return any(parts[1] in folders for folders in _FOLDERS.values()) or None


def _load_once_what_forks_would_each_load():
    from k3mega.config.compose import compose
    from k3mega.runtime.ceilings import peak_flops

    for name in ("k3mega.job.train.run", "k3mega.tracking.pictures", "mlflow.store.tracking.sqlalchemy_store"):
        importlib.import_module(name)
    compose([])
    peak_flops()


def pytest_collection_finish(session):
    if session.config.getoption("on") == "trace":
        from tests.support.without_values import excuse_wrong_values

        excuse_wrong_values({item.module for item in session.items if item.path.parent.name == "gpu"})
    gc.freeze()  # every collection, here and in each fork, would walk through all of the libraries' objects
    gc.enable()
    if session.config.getoption("on") != "gpu":
        from tests.support.huge_pages import move_into_huge_pages

        move_into_huge_pages()


def pytest_configure(config):
    on = config.getoption("on")
    if on != "gpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    if on == "interpreter":
        os.environ["TRITON_INTERPRET"] = "1"
    if config.getoption("numprocesses", None):
        return  # this process only hands tests to the workers
    gc.disable()  # until the tests are collected, since imports make little garbage
    if on == "trace":
        from tests.support.pretend_gpu import run_on_the_pretend_gpu

        run_on_the_pretend_gpu()
        return
    import torch

    from k3mega.runtime.process import has_gpu, set_up_libraries

    if on == "gpu" and not has_gpu():
        raise pytest.UsageError("--on=gpu needs a GPU")
    # Tests fork their ranks from this process, which is only safe if it has started no OpenMP threads.
    torch.set_num_threads(1)
    if on == "te":
        from tests.support.te_on_cpu import let_transformer_engine_run

        let_transformer_engine_run()
    from tests.support import shim  # noqa: F401  (it notes what the shim is about to replace)

    set_up_libraries()
    if on == "cpu":
        _load_once_what_forks_would_each_load()
    if on == "gpu":
        from tests.support.one_gpu_ranks import skip_autotuning

        skip_autotuning()
    if on == "interpreter":
        from tests.support.interpreter import let_fla_run, patch_the_language_once_a_launch

        patch_the_language_once_a_launch()
        let_fla_run()


@pytest.fixture(autouse=True)
def _seeded_and_in_a_scratch_folder(tmp_path, monkeypatch):
    import torch

    torch.manual_seed(0)
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """Prepared real text, in documents from 2 to a few hundred bytes."""
    from tests.support.text import prepare_documents, short_documents

    return prepare_documents(short_documents(1500), tmp_path_factory.mktemp("corpus"))


@pytest.fixture(scope="session")
def trained(corpus, tmp_path_factory):
    """A small run with an MTP layer, saved from a mixed layout. Tests must not change it."""
    from tests.support.models import small_run
    from tests.support.program import k3mega

    folder = tmp_path_factory.mktemp("trained") / "run"
    layout = ["parallel.tp=2", "parallel.pp=2", "parallel.cuts=[1]", "parallel.ep=2"]  # the cut is inside a block
    model = ["model.layers=4", "model.mtp.enabled=true", "model.moe.experts=4", "model.moe.top_k=2"]
    steps = ["train.stop_after=3", "optim.lr=3e-2", "curriculum.batch_tokens=128", "eval.retrieval_samples=0"]
    k3mega(*small_run(corpus, f"run.dir={folder}", *steps, *layout, *model))
    return folder


@pytest.fixture
def _private_module_cache(monkeypatch, tmp_path):
    """transformers copies remote code there before it runs it."""

    def forget():
        for name in [name for name in sys.modules if name.startswith("transformers_modules")]:
            del sys.modules[name]

    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    forget()
    yield
    forget()
