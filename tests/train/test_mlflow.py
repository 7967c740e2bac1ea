import os
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
from mlflow import MlflowClient

from k3mega.runtime.versions import commit
from k3mega.train.callbacks import tracking
from tests.support.models import small_run
from tests.support.program import Running, k3mega, metrics, steps_logged, wait_for


def only_run(uri):
    client = MlflowClient(uri)
    (run,) = client.search_runs([client.get_experiment_by_name("k3mega").experiment_id])
    points = client.get_metric_history(run.info.run_id, "loss/loss")
    return run, sorted((point.step, point.value) for point in points)


def logged(run="run"):
    return [(line["step"], line["loss"]) for line in metrics(run)]


def test_a_resumed_and_moved_run_is_one_mlflow_run(corpus):
    k3mega(*small_run(corpus, "logging.mlflow=true", "train.stop_after=3"))
    shutil.move("run", "moved")
    k3mega(*small_run(corpus, "logging.mlflow=true", "run.dir=moved"))
    run, losses = only_run(f"sqlite:///{Path('moved/mlflow.db').resolve()}")
    assert losses == logged("moved") and len(losses) == 8
    assert run.info.status == "FINISHED" and run.data.params["model.moe.top_k"] == "3"
    sections = {name.partition("/")[0] for name in run.data.metrics}
    assert sections == {"loss", "speed", "time", "memory", "optimiser", "experts", "attention", "depth", "data"}
    assert run.data.tags["version.megatron-core"] == "0.21.0" and run.data.tags.get("version.commit") == commit()
    (artifacts,) = Path("moved/mlflow-artifacts").glob("*/artifacts")
    assert "dir: moved" in (artifacts / "config/from_step_00000003.yaml").read_text()
    for name in ("attn_res_weights", "expert_load", "by_layer"):
        first, last = (path.read_bytes() for path in sorted(artifacts.glob(f"history/*/{name}.png")))
        assert first != last == (artifacts / f"{name}.png").read_bytes()


def test_the_tracking_uri_is_obeyed(corpus, monkeypatch):
    uri = f"sqlite:///{Path('elsewhere.db').resolve()}"
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    out = k3mega(*small_run(corpus, "logging.mlflow=true")).out
    assert uri in out and f"/runs/{only_run(uri)[0].info.run_id}/model-metrics" in out
    assert only_run(uri)[1] == logged() and not Path("run/mlflow.db").exists()


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def mlflow_server(port):
    command = [sys.executable, "-m", "mlflow", "server", "--host=127.0.0.1", f"--port={port}", "--workers=1"]
    environment = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with subprocess.Popen(
        [*command, "--backend-store-uri=sqlite:///server.db"], env=environment, process_group=0
    ) as server:
        try:
            wait_for(lambda: is_listening(port))
            yield
        finally:
            os.killpg(server.pid, signal.SIGKILL)


@pytest.mark.slow
def test_an_outage_does_not_stop_training_and_the_metrics_catch_up(corpus, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{port}")
    monkeypatch.setattr(tracking, "INTERVAL_S", 0.2)
    arguments = small_run(corpus, "logging.mlflow=true", "curriculum.tokens=1e7")
    with mlflow_server(port):
        running = Running(*arguments)
        wait_for(lambda: steps_logged() > 3 and Path("run/mlflow.json").exists())
    outage_began = steps_logged()
    wait_for(lambda: steps_logged() > outage_began + 10)
    running.process.terminate()
    outcome = running.wait()
    assert outcome.code == 0 and outcome.out.count("MLflow is not taking metrics") == 1
    with mlflow_server(port):
        k3mega(*arguments, f"train.stop_after={steps_logged() + 2}")
    assert sorted(set(only_run(f"sqlite:///{Path('server.db').resolve()}")[1])) == logged()
