import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.oracle import K3_SMALL
from tests.support.program import k3mega, refused
from tests.support.text import bpe

WEIGHTS = "model-00001-of-00001.safetensors"


def test_the_mean_of_a_run_and_two_folders(trained):
    k3mega("export", trained, "a", "--dtype", "fp32")
    k3mega("export", trained, "b", "--dtype", "fp32")
    one = {name: values.clone() for name, values in load_file(f"a/{WEIGHTS}").items()}
    other = {name: torch.randn_like(values) for name, values in one.items()}
    save_file(other, f"b/{WEIGHTS}")
    k3mega("average", trained, "b", "a", "--out", "mean", "--dtype", "fp32")
    torch.testing.assert_close(load_file(f"mean/{WEIGHTS}"), {name: (2 * one[name] + other[name]) / 3 for name in one})
    assert "mean of 3" in Path("mean/README.md").read_text() and Path("mean/tokenizer.json").exists()
    ours, theirs = (json.loads(Path(name, "k3mega-export.json").read_text())["history"] for name in ("mean", "a"))
    assert ours["validation"] == theirs["validation"] and ours["seen"] == theirs["seen"] != []


@pytest.mark.slow
def test_what_cannot_be_averaged(trained):
    assert "has another architecture" in refused("average", trained, K3_SMALL, "--out", "mean")
    k3mega("export", trained, "a")
    assert "is the source" in refused("average", trained, "a", "--out", "a", "--overwrite")
    bpe("a", 270)
    assert "different tokenizers" in refused("average", trained, "a", "--out", "mean")
    assert not Path("mean").exists()
