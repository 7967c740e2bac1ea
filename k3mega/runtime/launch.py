"""Runs a function on every rank: in the launcher's processes, or in ones that we start."""

import importlib
import multiprocessing
import multiprocessing.connection
import os
import pickle
import signal
import socket
import tempfile
import time
import traceback
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from k3mega.config.layout import launched_ranks
from k3mega.runtime.blame import as_seen_here
from k3mega.runtime.children import begin_as_a_child
from k3mega.runtime.gpus import refuse_shared_gpus, take_gpu
from k3mega.runtime.process import barrier, device, end_openmp_threads, has_gpu, one_openmp_team, set_up_libraries
from k3mega.runtime.rendezvous import launchers_store
from k3mega.runtime.signals import STOP_SIGNALS, catch, note_stop_request, restore
from k3mega.runtime.timeouts import group_timeout, hold_back_nccl_monitor, outlast, patience
from k3mega.runtime.upstream_fixes import share_gloo_device
from k3mega.utils.errors import HangError, RankError, ReportedError, UserError, explaining_shortages

_MOST_CPU_RANKS = 64
_CAUSE_SECONDS = 1.0
_stays_a_rank = False


def check_ranks(ranks: int) -> None:
    """Refuses more ranks than this machine can run, unless a launcher has started them."""
    if launched_ranks() is not None:
        return
    if has_gpu() and ranks > torch.cuda.device_count():
        raise UserError(
            f"The layout needs {ranks} ranks, but this machine has {torch.cuda.device_count()} GPUs. "
            "Use a smaller layout, start it with srun or torchrun, or set CUDA_VISIBLE_DEVICES= to run on CPU."
        )
    if not has_gpu() and ranks > _MOST_CPU_RANKS:
        raise UserError(
            f"The layout needs {ranks} ranks, and k3mega starts at most {_MOST_CPU_RANKS} on a machine with no GPU. "
            "Use a smaller layout, or start it with srun or torchrun."
        )


def launch[T](function: Callable[[], T], ranks: int, isolate: bool = False) -> T:
    """Runs `function` on every rank, and returns rank 0's result, or under a launcher this rank's.

    A single rank runs in this process, unless `isolate` keeps this process fit to start other ranks afterwards.
    """
    set_up_libraries()
    if launched_ranks() is not None:
        _join_launcher()
        result = function()
        barrier()
        return result
    check_ranks(ranks)
    _stay_on_loopback()
    if ranks > 1 or isolate:
        with tempfile.TemporaryDirectory(prefix="k3mega-") as folder:
            return _supervise(function, ranks, Path(folder, "rendezvous"))
    return function() if dist.is_initialized() else _run(function, 0, 1, dist.HashStore())


def become_a_rank() -> None:
    """Makes this process a rank for the rest of its life: one of the launcher's, or else the only one."""
    global _stays_a_rank
    _stays_a_rank = True
    set_up_libraries()
    if launched_ranks() is not None:
        _join_launcher()
    elif not dist.is_initialized():
        _stay_on_loopback()
        _connect(0, 1, 0, store=dist.HashStore())


def disconnect() -> None:
    """Destroys the process group, unless a model that was loaded meanwhile still needs it."""
    if dist.is_initialized() and not _stays_a_rank:
        dist.destroy_process_group()


def _stay_on_loopback() -> None:
    """Keeps gloo and NCCL on loopback. These ranks share a machine, so nothing needs to listen beyond it."""
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = loopback


def _connect(rank: int, ranks: int, local_rank: int, **rendezvous: Any) -> None:
    gpu = take_gpu(local_rank) if has_gpu() else None
    hold_back_nccl_monitor()
    # Imported later, this would keep the group as a default argument. Its threads could then abort the process at exit.
    importlib.import_module("torch.distributed.nn.functional")
    # With `device_id=`, each of a large layout's ten thousand groups would be a collective over all ranks.
    dist.init_process_group(
        "nccl" if gpu else "gloo", rank=rank, world_size=ranks, timeout=group_timeout(), **rendezvous
    )
    if gpu:
        refuse_shared_gpus(gpu)
    dist.all_reduce(torch.zeros((), device=device()))  # NCCL connects the ranks in their first collective


def _run[T](function: Callable[[], T], rank: int, ranks: int, store: dist.Store) -> T:
    if not has_gpu():
        share_gloo_device(os.environ["GLOO_SOCKET_IFNAME"])
    with nullcontext() if has_gpu() else one_openmp_team():
        _connect(rank, ranks, rank, store=store)
        result = function()
        barrier()
    disconnect()
    return result


def on_first_rank[T](work: Callable[[], T]) -> T:
    """Runs `work` on the first rank alone. Every process calls it, and gets the result or the error."""
    if launched_ranks() is not None:
        _join_launcher()
    if not dist.is_initialized():
        return work()
    shared: list[Any] = [None]
    if dist.get_rank() == 0:
        try:
            with explaining_shortages():
                shared = [work()]
        except ReportedError as error:
            shared = [error]
    dist.broadcast_object_list(shared)
    if isinstance(shared[0], ReportedError):
        raise as_seen_here(shared[0], 0)
    return shared[0]


def _join_launcher() -> None:
    """Joins the launcher's process group, which lasts as long as the process so that each phase can regroup it."""
    if dist.is_initialized():
        return
    if missing := [name for name in ("MASTER_ADDR", "MASTER_PORT") if name not in os.environ]:
        raise UserError(f"The ranks cannot find each other. Export {' and '.join(missing)} before srun.")
    rank, local = ("RANK", "LOCAL_RANK") if "RANK" in os.environ else ("SLURM_PROCID", "SLURM_LOCALID")
    number = int(os.environ[rank])
    ranks = launched_ranks() or 1
    _connect(number, ranks, int(os.environ.get(local, 0)), store=launchers_store(number, ranks))


def _rank_main(
    work: Callable[[], Any] | bytes, rank: int, ranks: int, rendezvous: Path, seconds: float, report: Any
) -> None:
    """Runs one rank in a process that `_supervise` started, and sends its result or error through `report`."""
    begin_as_a_child()
    outlast(seconds)  # a spawned process starts afresh
    # A terminal's Ctrl-C should arrive once, through the supervisor.
    os.setpgrp()
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)
    set_up_libraries()
    torch.set_num_threads(max(1, torch.get_num_threads() // ranks))
    try:
        function = pickle.loads(work) if isinstance(work, bytes) else work
        with explaining_shortages():
            result = _run(function, rank, ranks, dist.FileStore(str(rendezvous), ranks))
    except (ReportedError, KeyboardInterrupt) as error:
        report.send(error)
    except Exception:  # whatever it is, the supervisor shows it
        report.send(RankError(f"Rank {rank} failed:\n{traceback.format_exc()}"))
    else:
        # Plain pickle, since multiprocessing would send tensors as handles that die with this process.
        report.send(pickle.dumps(result if rank == 0 else None))
        return
    # Exiting now would fail the other ranks' collectives, and their errors would race with this one.
    while True:
        time.sleep(60)


def _start_method() -> str:
    """Returns how to start ranks. Forking spares the imports, but rules out CUDA and the parent's groups."""
    return "spawn" if has_gpu() or dist.is_initialized() else "fork"


def _pickled(function: Callable[[], Any]) -> bytes:
    try:
        return pickle.dumps(function)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise UserError(
            f"The ranks are new processes, and an object that you gave cannot be sent to them: {error}. "
            "Define its class at the top of a module, or name it with a _target_. Load a model in it on first use."
        ) from None


def _supervise[T](function: Callable[[], T], ranks: int, rendezvous: Path) -> T:
    """Starts a process for each rank, and passes signals on. Returns rank 0's result, or raises the first failure."""
    context: Any = multiprocessing.get_context(_start_method())
    # A spawned process would otherwise import megatron-core, to unpickle it, before it is prepared.
    work = _pickled(function) if context.get_start_method() == "spawn" else function
    end_openmp_threads()
    processes = []
    waiting = {}
    results = {}
    for rank in range(ranks):
        receiver, sender = context.Pipe(duplex=False)
        processes.append(context.Process(target=_rank_main, args=(work, rank, ranks, rendezvous, patience(), sender)))
        processes[rank].start()
        sender.close()
        waiting[receiver] = rank

    def forward(number: int, _frame: Any) -> None:
        note_stop_request(number)
        for rank in waiting.values():
            os.kill(processes[rank].pid, number)

    handlers = catch(*STOP_SIGNALS, handler=forward)
    failures: list[BaseException] = []
    try:
        # A killed rank's sockets may close before its pipe, so a peer's crash waits a moment for that cause.
        while waiting and (not failures or type(failures[0]) is RankError):
            ready: list[Any] = multiprocessing.connection.wait(list(waiting), _CAUSE_SECONDS if failures else None)
            if not ready:
                break
            for receiver in ready:
                rank = waiting.pop(receiver)
                try:
                    message = receiver.recv()
                except EOFError:
                    # A rank that died is the cause of any error that arrives with it.
                    processes[rank].join()
                    kind = HangError if processes[rank].exitcode == HangError.exit_code else RankError
                    raise kind(_exit_message(rank, processes[rank].exitcode)) from None
                if isinstance(message, BaseException):
                    failures.append(message)
                else:
                    results[rank] = pickle.loads(message)
        if failures:
            raise failures[0]
        for process in processes:
            process.join()
        return results[0]
    finally:
        restore(handlers)
        for process in processes:
            process.kill()
        for process in processes:
            process.join()


def _exit_message(rank: int, code: int) -> str:
    if code >= 0:
        return f"Rank {rank} exited with status {code}."
    hint = " The machine may be out of memory." if code == -signal.SIGKILL else ""
    return f"Rank {rank} was killed by {signal.Signals(-code).name}.{hint}"
