"""The process that traces. It is a new one, because libraries look for a GPU as they are imported."""

import importlib
import io
import logging
import multiprocessing
import os
import signal
import sys
import warnings
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from functools import partial
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, cast

import torch._dynamo

from k3mega.dryrun.collectives import pretend_nccl
from k3mega.dryrun.launches import pretend_driver
from k3mega.dryrun.pretend_gpu import pretend_gpu, require_gpu
from k3mega.dryrun.recorder import META
from k3mega.dryrun.te_python import import_transformer_engine
from k3mega.runtime import process
from k3mega.runtime.children import begin_as_a_child
from k3mega.runtime.collector import importing_libraries
from k3mega.runtime.cpu_shim import leaving_functions_uncompiled
from k3mega.utils.errors import RankError

_MOST_WORKERS = 16
_DIED = "A process of the trace died. The machine may be out of memory."


def _uncounted_workspace(make: Callable[..., Any], _device_index: int | None, *kind: Any) -> Any:
    """Makes cuBLAS's workspace out of the recorder's sight, since the plan counts it as headroom and not as tensors."""
    with torch._C._DisableTorchDispatch():
        return make(META, *kind)


@importing_libraries()
@leaving_functions_uncompiled()
def install_stand_ins(te_folder: Path | None) -> None:
    """Makes this process, and the libraries that it then imports, take the meta device for an H100."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    os.environ.pop("TRITON_INTERPRET", None)
    torch.set_num_threads(1)
    process.keep_freed_memory()
    pretend_gpu()
    pretend_nccl()
    pretend_driver()
    vars(process)["device"] = lambda: META
    vars(importlib.import_module("k3mega_kernels.attention.with_cudnn"))["is_installed"] = lambda: True
    vars(importlib.import_module("k3mega_kernels.fp8_gemm.with_deep_gemm"))["is_installed"] = lambda: True
    vars(importlib.import_module("k3mega.runtime.cuda_toolkit"))["is_installed"] = lambda: True
    if te_folder:
        import_transformer_engine(te_folder)
        te = importlib.import_module("transformer_engine.pytorch")
        # It takes a weight on the meta device for one that is still to be made.
        for module in (te.RMSNorm, te.module.base.TransformerEngineBaseModule):
            module.reset_parameters = lambda *_, **__: None
        # It asks for cuBLAS's workspace by a device's index. The meta device has none, which would mean the CPU.
        gemm = importlib.import_module("transformer_engine.pytorch.cpp_extensions.gemm")
        vars(gemm)["get_cublas_workspace"] = partial(_uncounted_workspace, gemm.get_cublas_workspace)
    process.set_up_libraries()
    for name in ("k3mega.model.mixers.kda.core_fla", "k3mega.dryrun.rank"):
        importlib.import_module(name)
    for name, module in list(sys.modules.items()):
        if name.startswith("fla.") and "_check_cp_device" in vars(module):
            vars(module)["_check_cp_device"] = require_gpu


def prepare(te_folder: Path | None) -> None:
    begin_as_a_child()
    warnings.simplefilter("ignore")
    logging.getLogger("fla").setLevel(logging.ERROR)
    sys.stdout = io.StringIO()  # libraries print, and the result may be JSON
    install_stand_ins(te_folder)


def in_tracing_process[R](te_folder: Path | None, function: Callable[..., R], *args: Any) -> R:
    """Calls a function in a new process that has the stand-ins installed, and returns its result."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as one:
        try:
            one.submit(prepare, te_folder).result()
            return one.submit(function, *args).result()
        except BrokenExecutor:
            raise RankError(_DIED) from None


def _answer(function: Callable[[], Any], sender: Connection) -> None:
    begin_as_a_child()
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    sender.send(function())


def each_in_a_fork[T, R](function: Callable[[T], R], items: list[T]) -> list[R]:
    """Calls a function on each item in a fork of its own, so that none finds another's kernels autotuned or caches
    filled.

    A `Pool` would hang if a worker were killed.
    """
    context = multiprocessing.get_context("fork")
    workers = min(_MOST_WORKERS, len(os.sched_getaffinity(0)))
    results: dict[int, R] = {}
    running: dict[Any, int] = {}
    while len(results) < len(items):
        if len(running) < workers and (index := len(results) + len(running)) < len(items):
            receiver, sender = context.Pipe(duplex=False)
            context.Process(target=_answer, args=(partial(function, items[index]), sender), daemon=True).start()
            sender.close()
            running[receiver] = index
            continue
        for receiver in cast(list[Connection], wait(list(running))):
            try:
                results[running.pop(receiver)] = receiver.recv()
            except EOFError:
                raise RankError(_DIED) from None
    return [results[index] for index in range(len(items))]
