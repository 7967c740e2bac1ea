import os

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ["CUDA_VISIBLE_DEVICES"] = ""
os.environ.pop("MLFLOW_TRACKING_URI", None)

import pytest
import torch

from k3mega.runtime.process import prepare_process

# Tests fork their ranks from this process, which is only safe if it has started no OpenMP threads.
torch.set_num_threads(1)
prepare_process()
pytest.register_assert_rewrite("tests.support")


@pytest.fixture(autouse=True)
def _seeded_and_in_a_scratch_folder(tmp_path, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """Prepared real text, in documents from 2 to a few hundred bytes."""
    from tests.support.text import prepare_documents, short_documents

    return prepare_documents(short_documents(1500), tmp_path_factory.mktemp("corpus"))
