"""Runs the GPU tests and the benchmarks of kernels and steps on one GPU, within ten minutes, and writes a report.

    python tools/gpu_report.py --pack wheels                       where there is a network, after `make setup`
    python tools/gpu_report.py --wheels wheels --out report.md     on a machine with only PyTorch, Triton and NumPy

Where k3mega is installed, `--wheels` is not needed. A step that fails or runs out of time is reported, and the rest go
on.
"""

import argparse
import importlib.metadata
import os
import signal
import subprocess
import sys
import tempfile
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
K3MEGA = ["-m", "k3mega"]
K3_SHAPES = ["model=k3", "curriculum.seq_len=8192", "curriculum.batch_tokens=8192"]
BENCHMARKS = ("slice", "attn_res", "glu", "attention", "kda", "experts", "conv", "norm", "step")
# A few steps of each phase, on the default text.
_STEPS = {"ctx_8k": 16 << 19, "ctx_64k": 4 << 19, "ctx_1m": 3 << 20}
ONE_GPU = ["recipe=k3_one_gpu", *(f"curriculum.phases.{name}.tokens={tokens}" for name, tokens in _STEPS.items())]
_CHECKS_SHARE = 0.45
_NOT_PACKED = ("torch", "numpy", "mlflow", "pyarrow", "matplotlib", "tiktoken")


def needed_by(names: list[str]) -> set[str]:
    """These installed packages and all that they require."""
    from packaging.requirements import Requirement
    from packaging.utils import canonicalize_name

    found, waiting = set(), list(names)
    while waiting:
        name = canonicalize_name(waiting.pop())
        if name not in found and name not in _NOT_PACKED:
            found.add(name)
            requirements = map(Requirement, importlib.metadata.requires(name) or [])
            waiting += [each.name for each in requirements if not each.marker or each.marker.evaluate({"extra": ""})]
    return found


def pack(folder: Path) -> None:
    names = sorted(needed_by(["k3mega", "pytest", "pytest-timeout", "pytest-xdist"]) - {"k3mega"})
    pip = [sys.executable, "-m", "uv", "tool", "run", "--python", sys.executable, "pip"]
    pins = [f"{name}=={importlib.metadata.version(name)}" for name in names]
    subprocess.run([*pip, "wheel", "--quiet", "--no-deps", "--wheel-dir", folder, *pins], check=True)
    print(f"{len(pins)} wheels, {sum(path.stat().st_size for path in folder.glob('*.whl')) / 2**20:.0f} MiB.")


def run_step(arguments: list[str], deadline: float) -> tuple[bool, str]:
    """Whether it passed, and its section of the report."""
    started, output, outcome = time.monotonic(), "", "not started: out of time"
    if started < deadline:
        command = [sys.executable, *arguments]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        with subprocess.Popen(command, cwd=ROOT, text=True, start_new_session=True, **pipes) as process:
            try:
                output, _ = process.communicate(timeout=deadline - started)
                outcome = f"FAILED with status {process.returncode}" if process.returncode else "ok"
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGKILL)
                output, outcome = process.communicate()[0], "stopped: out of time"
    title = f"{' '.join(arguments[1:])}: {outcome}, {time.monotonic() - started:.0f} s"
    print(title, flush=True)
    return outcome == "ok", f"## {title}\n\n```\n{output[-8000:].strip()}\n```\n"


def report(out: Path, seconds: float, scratch: Path, rehearsal: bool) -> bool:
    deadline = time.monotonic() + seconds
    train = [*K3MEGA, "train", "logging.mlflow=false", "logging.every=1", "eval.retrieval_samples=0"]
    train += ["train.stop_after=2"] if rehearsal else ONE_GPU
    small = ["parallel.phases.ctx_8k.micro_batch_size=4"] * (not rehearsal)
    pytest = ["-m", "pytest", "-q", "-rP", "--tb=short", f"--on={'interpreter' if rehearsal else 'gpu'}"]
    checks = [
        [*K3MEGA, "doctor", *K3_SHAPES * (not rehearsal)],
        [*train, *small, "train.stop_after=1", f"run.dir={scratch / 'first'}"],
        *(
            [*pytest, "-m", "not slow", f"tests/gpu/{path.name}", *["-n4"] * (path.stem == "test_layouts")]
            for path in sorted(ROOT.glob("tests/gpu/test_*.py"))
        ),
    ]
    # The checks mostly wait for compilers, so they share the GPU. The rest need it alone, most important first.
    with ThreadPoolExecutor(len(checks)) as pool:
        steps = list(pool.map(run_step, checks, [deadline - (1 - _CHECKS_SHARE) * seconds] * len(checks)))
    alone = [
        *[[*K3MEGA, "bench", "offload"], ["-m", "tools.host_times"]] * (not rehearsal),
        [*train, f"run.dir={scratch / 'run'}"],
        *([*K3MEGA, "bench", name] for name in BENCHMARKS),
        *[[*K3MEGA, "bench", "serve", "--rounds", "1"]] * (not rehearsal),
        [*pytest, "-m", "slow", "tests/gpu"],
    ]
    steps += [run_step(arguments, deadline) for arguments in alone]
    title = "# A rehearsal on CPU" if rehearsal else "# GPU report"
    out.write_text("\n".join([f"{title}\n", *(section for _, section in steps)]))
    return all(passed for passed, _ in steps)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "--pack", type=Path, metavar="DIR", help="only collect the wheels that an offline machine needs"
    )
    parser.add_argument("--wheels", type=Path, metavar="DIR", help="run with the wheels that --pack collected")
    parser.add_argument("--out", type=Path, default=Path("gpu-report.md"))
    parser.add_argument("--seconds", type=float, default=570, help="the limit for everything (default: 570)")
    parser.add_argument("--rehearse", action="store_true", help="try the script on CPU, with Triton's interpreter")
    arguments = parser.parse_args()
    if arguments.pack:
        pack(arguments.pack)
        return 0
    has_gpu = (
        subprocess.run([sys.executable, "-c", "import torch; exit(not torch.cuda.is_available())"]).returncode == 0
    )
    if not (has_gpu or arguments.rehearse):
        parser.error("there is no GPU here. --rehearse tries the script without one.")
    if arguments.wheels and not any(arguments.wheels.glob("*.whl")):
        parser.error(f"{arguments.wheels} holds no wheels. Fill it with --pack.")
    with tempfile.TemporaryDirectory() as name:
        packages = Path(name, "packages")
        for wheel in arguments.wheels.glob("*.whl") if arguments.wheels else []:
            zipfile.ZipFile(wheel).extractall(packages)
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
        os.environ["TRITON_CACHE_AUTOTUNING"] = "1"  # each step is a process, and would tune again
        os.environ["PYTHONPATH"] = os.pathsep.join(map(str, (ROOT, ROOT / "kernels", ROOT / "recipes", packages)))
        passed = report(arguments.out, arguments.seconds, Path(name), arguments.rehearse)
    print(f"Wrote {arguments.out}.")
    return not passed


if __name__ == "__main__":
    sys.exit(main())
