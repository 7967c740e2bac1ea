"""Remembers that the kernels passed their check on this GPU, so that the next start there can skip it.

The record is a file in the machine's cache of Triton. Its name covers everything that a result could depend on, and it
lists the compiled kernels and autotuning results that the check ran with.
"""

import json
import os
import re
from importlib.metadata import distributions
from pathlib import Path

import torch

import k3mega
import k3mega_kernels
from k3mega.job.kernel_checks.cases import Cases
from k3mega.runtime.autotuning import is_autotuning
from k3mega.runtime.kernel_cache import cache, checksum
from k3mega.runtime.process import has_gpu
from k3mega.runtime.versions import package_versions

_FORMAT_VERSION = 1
# The environment's variables that can change which kernel runs, or how it rounds.
_VARIABLES = ("TRITON_", "FLA_", "NVTE_", "CUBLAS", "CUDNN_", "NVIDIA_TF32_", "TORCH_ALLOW_TF32_", "TORCH_BLAS_")
_SOURCES = Path(k3mega.__file__).parent, Path(k3mega_kernels.__file__).parent


def this_gpu() -> tuple[str, str] | None:
    """Returns the GPU's UUID and its driver, or None if either cannot be told.

    The UUID names the single card and not its model, since the check also catches one faulty GPU among many.
    """
    if not has_gpu():
        return None
    uuid = str(torch.cuda.get_device_properties(torch.cuda.current_device()).uuid)
    # The driver's library has its release in its name. In a container it may be newer than the host's kernel module.
    library = re.search(r"libcuda\.so\.\d+\.\d+\S*", Path("/proc/self/maps").read_text(errors="replace"))
    module = Path("/proc/driver/nvidia/version")
    return (uuid, f"{library[0]} {module.read_text() if module.exists() else ''}") if library else None


def _software() -> dict[str, object]:
    """Describes the packages, source code and environment variables on which a kernel's result could depend."""
    of_nvidia = {each.name: each.version for each in distributions() if (each.name or "").startswith("nvidia")}
    sources = (path for folder in _SOURCES for path in sorted(folder.rglob("*.py")))
    return {
        "packages": package_versions() | of_nvidia,
        "cuda": torch.version.cuda,
        "source": checksum(b"\0".join(path.read_bytes() for path in sources)),
        "variables": {name: value for name, value in os.environ.items() if name.startswith(_VARIABLES)},
    }


class PassedCheck:
    """The record of one set of cases on this GPU, whether or not it exists yet."""

    def __init__(self, cases: Cases, of_decoding: bool = False) -> None:
        self._name = None
        if gpu := this_gpu():
            subject = json.dumps([gpu, cases.description(), of_decoding, is_autotuning(), _software()], sort_keys=True)
            self._name = f"k3mega-checks-v{_FORMAT_VERSION}/{checksum(subject.encode())}"

    def holds(self) -> bool:
        """Whether the cases have passed, with the very kernels and autotuning results that would be used now."""
        record = cache.read(self._name) if self._name else None
        if not record:
            return False
        return all(checksum(cache.read(name) or b"") == expected for name, expected in json.loads(record).items())

    def forget(self) -> None:
        if self._name:
            cache.write(self._name, b"")

    def remember(self) -> None:
        if self._name:
            cache.write(self._name, json.dumps({name: checksum(cache.portable[name]) for name in cache.used}).encode())
