"""Real NCCL ranks on one GPU. Each passes for a host of its own, so they talk over loopback sockets, and not NVLink."""

import importlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

REPOSITORY = Path(__file__).parents[2]


def skip_tuning():
    """A test gains nothing from the fastest configuration, and compiling them all takes minutes."""
    from triton.runtime import Autotuner

    prune = Autotuner.prune_configs
    Autotuner.prune_configs = lambda tuner, arguments: prune(tuner, arguments)[:1]
    Autotuner._bench = lambda *_, **__: [0.0]
    Autotuner.check_disk_cache = lambda _tuner, _key, _configs, benchmark: benchmark()


def on_nccl_ranks(ranks, *commands, timeout=400):
    """Every rank runs these `k3mega` commands in turn."""
    meeting, shared = tempfile.mkdtemp(dir="."), {"WORLD_SIZE": ranks, "OMP_NUM_THREADS": 1}
    shared |= {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": 1}
    shared["PYTHONPATH"] = os.pathsep.join([str(REPOSITORY), os.environ.get("PYTHONPATH", "")])
    processes, logs = [], [Path(f"rank_{rank}.log") for rank in range(ranks)]
    for rank, log in enumerate(logs):
        own = shared | {"RANK": rank, "NCCL_HOSTID": f"host{rank}", "SLURMD_NODENAME": f"host{rank}"}
        with log.open("w") as file:
            processes.append(
                subprocess.Popen(
                    [sys.executable, "-m", __name__, meeting, json.dumps(commands)],
                    env=os.environ | {name: str(value) for name, value in own.items()},
                    stdout=file,
                    stderr=file,
                )
            )
    deadline = time.monotonic() + timeout
    while None in (codes := [each.poll() for each in processes]) and not any(codes) and time.monotonic() < deadline:
        time.sleep(0.1)
    for process in processes:
        process.kill()
    assert codes == [0] * ranks, "\n".join(f"{log}:\n{log.read_text()[-3000:]}" for log in logs)


if __name__ == "__main__":
    from torch.distributed import FileStore

    from k3mega.cli.main import main
    from k3mega.runtime.launch import _connect
    from k3mega.runtime.process import has_gpu, set_up_libraries

    set_up_libraries()
    importlib.import_module("k3mega.model.stack").LEAST_OFFLOADED_BYTES = 0  # the tests' tensors are all smaller
    if has_gpu():
        skip_tuning()
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    for number, command in enumerate(json.loads(sys.argv[2])):
        _connect(rank, ranks, 0, store=FileStore(f"{sys.argv[1]}/{number}", ranks))
        if code := main(command):
            sys.exit(code)
