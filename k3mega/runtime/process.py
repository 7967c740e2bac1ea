"""This rank's device, and setting up the libraries that compute on it."""

import ctypes
import functools
import logging
import multiprocessing
import os
import platform
import sys
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext

import torch
import torch.distributed as dist

from k3mega.runtime import cpu_shim, upstream_fixes
from k3mega.runtime.allocator import expand_segments
from k3mega.runtime.autotuning import set_up_triton
from k3mega.runtime.collector import importing_libraries
from k3mega.runtime.fp32 import compile_fp32_kernels_without_tf32, turn_off_tf32_in_pytorch
from k3mega.runtime.hooks import check_hooks
from k3mega.runtime.versions import triton_too_old, untested_versions
from k3mega.runtime.work_queues import choose_work_queues
from k3mega.utils.console import is_first_rank

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_MMAP_MAX = -4
_OMP_PAUSE_SOFT = 1


def has_gpu() -> bool:
    return torch.cuda.device_count() > 0 and torch.cuda.is_available()


def device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if has_gpu() else torch.device("cpu")


def barrier() -> None:
    """Waits for all ranks. It names this rank's GPU, which PyTorch would otherwise guess, with a warning."""
    dist.barrier(device_ids=[torch.cuda.current_device()] if has_gpu() else None)


def warn_once_per_job(message: str) -> None:
    """Prints a warning from the first rank of a launcher, or else from the process that starts the ranks."""
    if is_first_rank() and multiprocessing.parent_process() is None:
        print(f"Warning: {message}", file=sys.stderr)  # stdout may be JSON


@functools.cache
@importing_libraries()
def set_up_libraries() -> None:
    """Sets up PyTorch, Triton and megatron-core for this process, and imports the last.

    Call it before anything else imports megatron-core, or starts CUDA.
    """
    expand_segments()
    choose_work_queues()
    # Every rank's linears would say it. Training says it once, with `work_queues.overlap_at_risk`.
    warnings.filterwarnings("ignore", message=".* CUDA_DEVICE_MAX_CONNECTIONS ")
    os.environ.setdefault("TORCH_NCCL_HIGH_PRIORITY", "1")  # a collective gets the first multiprocessors that come free
    turn_off_tf32_in_pytorch()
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
    # As it is imported, fla advises every process to upgrade Triton. `triton_too_old` says so where that matters.
    logging.getLogger("fla.utils.env").addFilter(lambda record: not record.getMessage().startswith("Detected NVIDIA"))
    for untested in untested_versions():
        warn_once_per_job(untested)
    with nullcontext() if has_gpu() else cpu_shim.leaving_functions_uncompiled():
        upstream_fixes.import_megatron()
    if has_gpu():
        check_hooks("triton")
        if too_old := triton_too_old(torch.cuda.get_device_capability()):
            warn_once_per_job(too_old)
        compile_fp32_kernels_without_tf32()
        set_up_triton()
    else:
        cpu_shim.install()


def keep_freed_memory(of_any_size: bool = False) -> None:
    """Makes glibc keep freed memory for reuse.

    By default it hands each freed tensor back to the operating system, and the next one pays page faults. Training
    still hands back blocks over 32 MiB: keeping those doubles the peak on long sequences.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, -1 if of_any_size else 2**31 - 1)
        if of_any_size:
            libc.mallopt(_M_MMAP_MAX, 0)


@contextmanager
def one_openmp_team() -> Iterator[None]:
    """Keeps PyTorch's parallel loops to the calling thread. Threads that start later compute serially.

    gloo's workers would each keep a team of OpenMP threads. Once there are more of those than cores, OpenMP sleeps
    between loops instead of spinning, and small operations take several times as long.
    """
    threads = torch.get_num_threads()
    # This call sets the count of the thread that makes it, and the default of those that have not computed yet.
    with ThreadPoolExecutor(1) as other_thread:
        other_thread.submit(torch.set_num_threads, 1).result()
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def end_openmp_threads() -> None:
    """Ends OpenMP's threads before a fork, since the child would wait for them for ever.

    They start again when they are next needed.
    """
    if torch.backends.openmp.is_available():
        ctypes.CDLL(torch._C.__file__).omp_pause_resource_all(_OMP_PAUSE_SOFT)
