"""Measures how long the host takes to queue a layer, with each thing that the planner charges it for.

Run it as `python -m tools.host_times`, on a GPU. The layers are so narrow that the device always waits for the host.
One rank passes for the first of 64: its collectives are copies on the device, and NCCL's own time to queue is left out.
"""

import time
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from k3mega.config.compose import compose
from k3mega.runtime.process import device, has_gpu, set_up_libraries
from tests.support.one_gpu_ranks import skip_tuning

RANKS, MICRO_BATCHES, LAYERS, TOKENS = 64, 8, 4, 1024
_RUN = (
    f"model=tiny model.layers={LAYERS} model.hidden_size=256 model.kda.heads=2 model.kda.head_dim=128 "
    "model.moe.first_layer=0 model.moe.experts=128 model.moe.top_k=16 model.moe.latent_size=128 "
    f"curriculum.seq_len={TOKENS} curriculum.batch_tokens={TOKENS * MICRO_BATCHES * RANKS} "
    f"parallel.dp={RANKS} parallel.micro_batch_size=1"
)
_ALONE = f"parallel.ep={RANKS} parallel.pair_passes=false parallel.dispatch_chunks=1"
CASES = {
    "no ep": "",
    "one hop": f"{_ALONE} cluster.gpus_per_node={RANKS}",
    "two hops": _ALONE,
    "two hops, two chunks": f"{_ALONE} parallel.dispatch_chunks=2",
    "two hops, paired": f"{_ALONE} parallel.pair_passes=true",
    "no ep, all offloaded": "parallel.offload=[sums,attention,kda,ffn,experts]",
}


def _all_gather(everyones: Tensor, own: Tensor, *_: Any, **__: Any) -> None:
    everyones.view(-1, *own.shape).copy_(own)


def _all_to_all(arriving: Tensor, sent: Tensor, *_: Any, **__: Any) -> None:
    arriving.zero_()


def seconds_for_a_layer(overrides: str, rounds: int = 7) -> float:
    """Forward and backward, in the quickest of some rounds."""
    from k3mega.diagnose.bench_slice import build_slice
    from k3mega.diagnose.trial_build import pretend_rank

    times = []
    with pretend_rank(0, RANKS, device()):
        vars(dist).update(all_gather_into_tensor=_all_gather, all_to_all_single=_all_to_all)
        _, passes = build_slice(compose([*_RUN.split(), *overrides.split()]))
        for _ in range(rounds):
            started = time.perf_counter()
            passes()
            times.append(time.perf_counter() - started)
    return min(times) / MICRO_BATCHES / LAYERS


if __name__ == "__main__":
    set_up_libraries()
    if has_gpu():
        skip_tuning()
    print(torch.cuda.get_device_name() if has_gpu() else "CPU, where these are the times of the arithmetic")
    for name, overrides in CASES.items():
        print(f"{name}: {1e3 * seconds_for_a_layer(overrides, 7 if has_gpu() else 1):.2f} ms a layer", flush=True)
