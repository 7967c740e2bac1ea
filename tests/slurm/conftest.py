import os
import sys

import pytest

from tests.support.program import wait_for
from tests.support.slurm import shell


@pytest.fixture(autouse=True)
def _private_and_left_empty(monkeypatch, tmp_path):
    assert "local-slurm" in os.environ.get("SLURM_CONF", ""), (
        "these tests cancel jobs, so they run only on their own SLURM"
    )
    for name, value in {"K3_VENV": sys.prefix, "K3_SCRATCH": tmp_path / "scratch", "OMP_NUM_THREADS": 1}.items():
        monkeypatch.setenv(name, str(value))
    yield
    shell("scancel", "--me")
    wait_for(lambda: not shell("squeue", "--noheader"))
