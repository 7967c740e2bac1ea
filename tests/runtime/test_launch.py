import os
import random
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import pytest
import torch.distributed as dist

from k3mega.runtime import rendezvous, timeouts
from k3mega.runtime.launch import launch
from k3mega.utils.errors import RankError, UserError
from tests.support.models import small_run
from tests.support.program import Running, k3mega, metrics, steps_logged, wait_for


def alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().split()[2] != "Z"
    except OSError:
        return False


def fail_on_rank_two(fail):
    def run():
        Path(f"pid{dist.get_rank()}").write_text(str(os.getpid()))
        dist.barrier()
        if dist.get_rank() == 2:
            fail()
        dist.barrier()

    return run


def refuse():
    raise UserError("the cause")


@pytest.mark.parametrize(
    ("fail", "kind", "words"),
    [
        (lambda: 1 / 0, RankError, "(?s)Rank 2 failed.*ZeroDivisionError"),
        (refuse, UserError, "^the cause$"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), RankError, "Rank 2 was killed by SIGKILL"),
    ],
)
def test_one_failure_stops_every_rank_and_is_the_error_shown(fail, kind, words):
    with pytest.raises(kind, match=words):
        launch(fail_on_rank_two(fail), 4)
    assert not any(alive(Path(f"pid{rank}").read_text()) for rank in range(4))


def test_a_killed_rank_is_named_though_a_peers_crash_is_reported_first(monkeypatch):
    def run():
        dist.barrier()
        if dist.get_rank() == 0:
            raise RuntimeError("Connection reset by peer")
        time.sleep(0.3)
        os.kill(os.getpid(), signal.SIGKILL)

    monkeypatch.setattr("k3mega.runtime.launch._CAUSE_SECONDS", 60)
    with pytest.raises(RankError, match="Rank 1 was killed by SIGKILL"):
        launch(run, 2)


def test_only_a_ranks_own_thread_has_openmp_threads():
    script = """
import torch
from concurrent.futures import ThreadPoolExecutor
from k3mega.runtime.process import one_openmp_team

def counts():
    with ThreadPoolExecutor(1) as thread:
        return torch.get_num_threads(), thread.submit(torch.get_num_threads).result()

torch.set_num_threads(3)
with one_openmp_team():
    assert counts() == (3, 1)
assert counts() == (3, 3)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_ranks_do_not_outlive_a_killed_supervisor(corpus):
    running = Running(*small_run(corpus, "parallel.dp=2", "curriculum.tokens=1e7"))
    wait_for(steps_logged)
    pid = running.process.pid
    ranks = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    running.process.kill()
    running.wait()
    assert len(ranks) == 2
    wait_for(lambda: not any(map(alive, ranks)), timeout=10)


def test_train_starts_its_own_ranks_and_prints_the_stages(corpus):
    out = k3mega(*small_run(corpus, "model.layers=6", "parallel.pp=2", "parallel.ep=2", "train.stop_after=1")).out
    assert "4 ranks (pp=2 ep=2 dp=2)" in out
    assert out.count("stage 1 on pipeline rank 1: receives 2 x hidden, layers 2-5, head") == 1


@pytest.mark.slow
def test_under_torchrun_dp_is_inferred(corpus):
    k3mega(*small_run(corpus, "run.dir=alone"))
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=4", "--standalone"]
    command = [*torchrun, "--local-addr=127.0.0.1", "-m", "k3mega", *small_run(corpus, "parallel.pp=2")]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"})
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("4 ranks (pp=2 dp=2)") == 1
    assert [line["data_hash"] for line in metrics()] == [line["data_hash"] for line in metrics("alone")]
    assert metrics()[1]["loss"] == pytest.approx(metrics("alone")[1]["loss"], abs=1e-4)


@pytest.mark.slow
def test_ranks_also_start_as_they_must_on_gpus(corpus, monkeypatch):
    monkeypatch.setattr("k3mega.runtime.launch._start_method", lambda: "spawn")
    k3mega(*small_run(corpus, "parallel.dp=2", "train.stop_after=2"))
    assert len(metrics()) == 2
    monkeypatch.setattr(timeouts, "_patience", 7200)
    assert launch(timeouts.group_timeout, 1, isolate=True).total_seconds() > 7200


@pytest.mark.slow
def test_ranks_that_torchrun_starts_again_resume(corpus):
    arguments = small_run(corpus, "parallel.ep=2", "curriculum.tokens=20480", "checkpoint.every=2")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone", "--max-restarts=2"]
    command = [*torchrun, "--local-addr=127.0.0.1", "-m", "k3mega", *arguments]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as agent:
        try:
            wait_for(lambda: steps_logged() > 5)
            os.kill(int(Path(f"/proc/{agent.pid}/task/{agent.pid}/children").read_text().split()[1]), signal.SIGKILL)
            out = agent.communicate(timeout=200)[0]
        finally:
            agent.terminate()
    assert agent.returncode == 0 and "Resuming from step" in out
    assert [line["step"] for line in metrics()] == list(range(1, 41))


@pytest.mark.parametrize("seed", range(5))
def test_ranks_never_take_up_an_earlier_attempts_name(monkeypatch, seed):
    """On the kind of store that torchrun has. In a HashStore, `add` wakes no one who waits."""
    rng, names = random.Random(seed), []
    address = (listener := socket.create_server(("127.0.0.1", 0))).getsockname()
    store = dist.TCPStore(*address, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    clients = [dist.TCPStore(*address, timeout=timedelta(seconds=20)) for _ in range(3)]
    monkeypatch.setattr(rendezvous, "group_timeout", lambda: timedelta(seconds=20))

    def join(rank, delay):
        time.sleep(delay)
        return rendezvous._agree_on_a_new_name(clients[rank], rank, 3)

    for attempt in range(4):
        with ThreadPoolExecutor(3) as pool:
            (name,) = set(pool.map(join, range(3), [rng.uniform(0, 0.06) for _ in range(3)]))
        names.append(name)
        if attempt % 2:  # one that died while its ranks were joining
            store.set(rendezvous._NEWEST, dead := f"dead{attempt}")
            store.add(f"{dead}/3/1", 1)
    assert len(set(names)) == 4 and not any(name.startswith("dead") for name in names)


@pytest.mark.slow
def test_no_gloo_thread_outlives_the_process_group():
    """One that still wanted the interpreter's lock at exit would abort a job that had succeeded."""
    program = """
import pathlib, torch.distributed as dist
from k3mega.runtime import launch
launch._stay_on_loopback()
launch._connect(0, 1, 0, store=dist.HashStore())
import torch.distributed.checkpoint, torch.distributed.nn
dist.destroy_process_group()
print(*(each.read_text() for each in pathlib.Path("/proc/self/task").glob("*/comm")))
"""
    threads = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert "python" in threads and "gloo" not in threads
