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
PRECISIONS = {
    "fp32": ("model.kda.head_dim=16", 0.02),
    # fla fuses other kernels in bf16, at K3's head size. Rounding would flip routes, so each token takes every expert.
    "bf16": ("model.kda.head_dim=128 model.moe.top_k=8 model.moe.balancing=none", 0.1),
}
OFFLOADED = "offload=[sums,attention,kda,ffn,experts,optimiser]"


@pytest.mark.parametrize(
    ("precision", "layout"),
    [
        ("fp32", "pp=2 vpp=2 dp=2 ep=2 recompute=full"),
        ("fp32", "tp=2 cp=2 ep=4 recompute=selective"),
        ("fp32", f"dp=4 ep=4 micro_batch_size=1 recompute=[kda,keys,glu] {OFFLOADED}"),
        ("bf16", f"pp=2 vpp=2 cuts=[1,2,4] cp=2 ep=2 {OFFLOADED}"),
    ],
)
def test_four_ranks_train_as_one_does(corpus, precision, layout):
    model, tolerance = PRECISIONS[precision]
    save_file({"input_ids": torch.randint(256, (4, 64))}, "ids")
    train = small_run(corpus, *MODEL, *model.split(), "train.stop_after=3", "eval.retrieval_samples=0")

    def commands(name, *parallel):
        settings = [f"precision={precision}", "cluster.gpus_per_node=2", *(f"parallel.{each}" for each in parallel)]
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
