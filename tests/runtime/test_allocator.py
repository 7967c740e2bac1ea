import os
import subprocess
import sys

import pytest

from k3mega.runtime.allocator import expand_segments

CUDA, ANY = "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"
ON = "expandable_segments:True"


@pytest.mark.parametrize(
    ("given", "changed"),
    [
        ({}, {CUDA: ON}),
        ({CUDA: "max_split_size_mb:512"}, {CUDA: f"max_split_size_mb:512,{ON}"}),
        ({ANY: "backend: native,"}, {ANY: f"backend:native,{ON}"}),
        ({CUDA: "", ANY: "expandable_segments:False"}, {CUDA: ON}),
        ({CUDA: "expandable_segments_reserve:0.5"}, {CUDA: f"expandable_segments_reserve:0.5,{ON}"}),
        ({ANY: "max_split_size_mb:512, expandable_segments : False"}, {}),
        ({CUDA: ON}, {}),
        ({CUDA: "backend:cudaMallocAsync"}, {}),
        ({"TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK": "1"}, {}),
        ({"TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK": "0"}, {CUDA: ON}),
    ],
    ids=str,
)
def test_segments_expand_unless_the_user_has_chosen_otherwise(given, changed, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(given))
    expand_segments()
    assert os.environ == given | changed


@pytest.mark.slow
def test_pytorch_reads_the_merged_settings():
    """Its allocator is not asked before the process is prepared, though torch is imported first."""
    code = (
        "import torch; from k3mega.runtime.process import set_up_libraries; set_up_libraries();"
        "print(torch._C._accelerator_getAllocatorSettings())"
    )
    environment = {name: value for name, value in os.environ.items() if name != CUDA} | {ANY: "max_split_size_mb:512"}
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert done.stdout.strip() == f"max_split_size_mb:512,{ON}", done.stderr
