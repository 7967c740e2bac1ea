"""Every kind of parallelism under NCCL, against one rank."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from k3mega.runtime.process import has_gpu
from tests.support.models import small_run
from tests.support.one_gpu_ranks import on_nccl_ranks
from tests.support.program import metrics

pytestmark = pytest.mark.skipif(not has_gpu(), reason="it needs a GPU")
MODEL = (
    "model.layers=4",
    "model.mtp.enabled=true",
    "model.kda.heads=2",
    "model.mla.heads=2",
    "model.moe.latent_size=32",
)
# fla fuses other kernels in bf16, at K3's head size.
PRECISIONS = {"fp32": ("model.kda.head_dim=16", 0.02), "bf16": ("model.kda.head_dim=128", 0.1)}


@pytest.mark.parametrize(
    ("precision", "layout"),
    [
        ("fp32", "pp=2 vpp=2 dp=2 ep=2 recompute=full"),
        ("fp32", "tp=2 cp=2 ep=4 recompute=selective"),
        ("bf16", "pp=2 cp=2 ep=2"),
    ],
)
def test_four_ranks_train_as_one_does(corpus, precision, layout):
    head, tolerance = PRECISIONS[precision]
    save_file({"input_ids": torch.randint(256, (4, 64))}, "ids")
    train = small_run(corpus, *MODEL, head, "train.stop_after=3", "eval.retrieval_samples=0")

    def commands(name, *parallel):
        settings = [f"precision={precision}", *(f"parallel.{each}" for each in parallel)]
        gradients = ["logits", "four", *settings, "--ids=ids", f"--out={name}.out", "--grads"]
        return [*train, *settings, f"run.dir={name}"], gradients

    on_nccl_ranks(4, *commands("four", *layout.split()))
    on_nccl_ranks(1, *commands("one"))
    for name in ("loss", "mtp_loss", "grad_norm"):
        four, one = ([line[name] for line in metrics(run)] for run in ("four", "one"))
        print(name, four, one)
        assert four == pytest.approx(one, rel=tolerance / 10)
    four, one = load_file("four.out"), load_file("one.out")
    errors = {
        name: ((four[name] - values).norm() / values.norm()).item() for name, values in one.items() if values.any()
    }
    print(sorted(errors.items(), key=lambda item: -item[1])[:5], sorted(errors.values())[len(errors) // 2])
    assert max(errors.values()) < tolerance
