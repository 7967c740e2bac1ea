"""This rank's device, and setting up the libraries that compute on it."""

import ctypes
import functools
import multiprocessing
import os
import platform
import sys
import warnings

import torch

from k3mega.base.console import is_first_rank
from k3mega.runtime import cpu_shim, upstream_fixes
from k3mega.runtime.allocator import expand_segments
from k3mega.runtime.hooks import check_hooks
from k3mega.runtime.tuning import compile_configurations_together
from k3mega.runtime.versions import untested_versions

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
_OMP_PAUSE_SOFT = 1


def has_gpu() -> bool:
    return torch.cuda.device_count() > 0 and torch.cuda.is_available()


def device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if has_gpu() else torch.device("cpu")


@functools.cache
def set_up_libraries() -> None:
    """Call it before anything imports megatron-core, or starts CUDA."""
    expand_segments()
    # In a single work queue, a transfer that waits would hold up the compute. Priority lets collectives start first.
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")
    os.environ.setdefault("TORCH_NCCL_HIGH_PRIORITY", "1")
    warnings.filterwarnings("ignore", message=".* CUDA_DEVICE_MAX_CONNECTIONS ")
    if not has_gpu():
        # Decayed states reach the denormal range, where some processors are a hundred times slower.
        torch.set_flush_denormal(True)
        keep_freed_memory()
    warnings.filterwarnings("ignore", module=r"megatron\.|torch\.distributed\.", category=FutureWarning)
    # Muon's buckets and AdamW's are chained as if one kind were used after the other. Each kind still overlaps.
    warnings.filterwarnings("ignore", message="The next bucket's parameter all-gather")
    # numpy 1.26 says it where denormal numbers are flushed to zero.
    warnings.filterwarnings("ignore", message="The value of the smallest subnormal")
    # PyTorch says these of megatron-core's way of calling it, on every load of a checkpoint.
    warnings.filterwarnings("ignore", message="The argument order of load|torch.distributed is disabled, unavailable")
    if is_first_rank() and multiprocessing.parent_process() is None:
        for untested in untested_versions():
            print(f"Warning: {untested}", file=sys.stderr)  # stdout may be JSON
    upstream_fixes.import_megatron()
    if has_gpu():
        check_hooks("triton")
        check_hooks("fla-core")
        compile_configurations_together()
    else:
        cpu_shim.install()


def keep_freed_memory(of_any_size: bool = False) -> None:
    """By default glibc hands each freed tensor back to the kernel, and the next one pays page faults.

    Training still hands back blocks over 32 MiB: keeping those doubles the peak on long sequences.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, -1 if of_any_size else 2**31 - 1)
        if of_any_size:
            libc.mallopt(_M_MMAP_MAX, 0)


def end_openmp_threads() -> None:
    """A forked process would wait for ever for its parent's. They start again when they are next needed."""
    if torch.backends.openmp.is_available():
        ctypes.CDLL(torch._C.__file__).omp_pause_resource_all(_OMP_PAUSE_SOFT)
