"""Copies a run's `metrics.jsonl` to MLflow. The file is the record, so whatever was missed can be sent later."""

import itertools
import json
import logging
import os
import shlex
import sys
import time
from pathlib import Path
from typing import Any

from k3mega.config.files import read_json, write_atomically
from k3mega.config.schema import Config
from k3mega.config.tree import as_tree, flatten
from k3mega.train import eval_report, mlflow_database
from k3mega.train.metrics_log import read_metrics

_STATE = "mlflow.json"
_STORE_EVERY_S = 600
_LINES_AT_ONCE = 500
# MLflow groups its charts by the part before the slash.
_GROUPS = {
    "loss": ("loss", "mtp_loss", "val_loss"),
    "optimiser": ("lr", "grad_norm", "clipped_heads", "skipped"),
    "experts": ("max_expert_load", "max_expert_load_20", "dead_experts", "dead_experts_20"),
    "speed": ("tokens_per_s", "tflops_per_rank", "mfu"),
    "data": ("tokens", "seq_len", "epoch"),
}
_GROUP_OF = {name: group for group, names in _GROUPS.items() for name in names}


def tracking_uri(folder: Path) -> str:
    return os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{folder.resolve() / mlflow_database.NAME}"


def how_to_open(folder: Path) -> str:
    uri = tracking_uri(folder)
    if uri.startswith("http"):
        return uri
    return shlex.join([str(Path(sys.executable).with_name("mlflow")), "ui", "--backend-store-uri", uri])


def _chart_name(key: str) -> str:
    group = _GROUP_OF.get(key.partition("/")[0])
    return f"{group}/{key.replace('/', '_')}" if group else key


def _log_report(client: Any, run_id: str, report: eval_report.Report, folder: str) -> None:
    client.log_text(run_id, eval_report.as_text(report), f"{folder}/tables.txt")
    for name, figure in eval_report.plots(report):
        client.log_figure(run_id, figure, f"{folder}/{name}.png")


class MlflowSync:
    """`mlflow.json` keeps the run's id and the last step sent, for each tracking URI."""

    def __init__(self, folder: Path, config: Config) -> None:
        self._folder, self._config = folder, config
        self._uri = tracking_uri(folder)
        # A run folder may move, and takes its own database along.
        self._key = "local" if "MLFLOW_TRACKING_URI" not in os.environ else self._uri.rpartition("@")[2]
        self._runs = read_json(folder / _STATE) if (folder / _STATE).exists() else {}
        self._client: Any = None
        self._database: mlflow_database.Database | None = None
        self._offset, self._stored_at = 0, time.monotonic()

    def send(self, status: str = "RUNNING") -> None:
        """Sends every line that MLflow does not have yet."""
        if self._client is None:
            self._client = self._connect()
        from mlflow.entities import Metric

        run = self._runs[self._key]
        lines = read_metrics(self._folder, self._offset)
        while batch := list(itertools.islice(lines, _LINES_AT_ONCE)):
            now = int(time.time() * 1000)
            points = [
                Metric(_chart_name(key), float(value), now, metrics["step"])
                for metrics, _ in batch
                for key, value in metrics.items()
                if metrics["step"] > run["step"] and key != "step" and isinstance(value, int | float)
            ]
            self._client.log_batch(run["id"], metrics=points)
            for step in (metrics["step"] for metrics, _ in batch if metrics["step"] > run["step"]):
                if (path := self._folder / eval_report.FOLDER / f"step_{step:08d}.json").exists():
                    _log_report(self._client, run["id"], read_json(path), f"eval/{path.stem}")
            run["step"], self._offset = max(run["step"], batch[-1][0]["step"]), batch[-1][1]
            if not (self._database and self._database.is_a_copy) or time.monotonic() > self._stored_at + _STORE_EVERY_S:
                self._save()
        if status != "RUNNING":
            self._client.set_terminated(run["id"], status)
            self._save()

    def _save(self) -> None:
        """The record never runs ahead of the stored database, so a crash loses nothing that cannot be sent again."""
        if self._database:
            self._database.store()
        self._stored_at = time.monotonic()
        write_atomically(self._folder / _STATE, json.dumps(self._runs))

    def send_evaluation(self, name: str, report: eval_report.Report) -> None:
        """As an MLflow run of its own, beside the training run."""
        client = self._open()
        run_id = client.create_run(self._experiment(client), run_name=name).info.run_id
        for row in report["sources"]:
            client.log_metric(run_id, f"loss/val_loss_{row['source']}", row["loss"], step=report["step"])
        client.log_metric(run_id, "loss/val_loss", report["loss"], step=report["step"])
        _log_report(client, run_id, report, "eval")
        client.set_terminated(run_id)
        if self._database:
            self._database.store()

    def _open(self) -> Any:
        # k3mega retries by itself, and MLflow's own retries would hold up the end of a run for minutes.
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "20")
        os.environ.setdefault("MLFLOW_LOGGING_LEVEL", "ERROR")
        os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
        from mlflow import MlflowClient

        logging.getLogger("alembic").setLevel(logging.ERROR)
        if self._key != "local":
            return MlflowClient(self._uri)
        self._database = mlflow_database.Database(self._folder)
        client = MlflowClient(f"sqlite:///{self._database.live}")
        self._database.follow_a_move()
        return client

    def _connect(self) -> Any:
        client = self._open()
        from mlflow.entities import Param
        from mlflow.exceptions import MlflowException

        if self._key in self._runs:
            try:
                client.update_run(self._runs[self._key]["id"], "RUNNING")
                return client
            except MlflowException as error:
                if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                    raise
        run = client.create_run(self._experiment(client), run_name=self._folder.resolve().name)
        self._runs[self._key], self._offset = {"id": run.info.run_id, "step": 0}, 0
        settings = flatten(as_tree(self._config))
        client.log_batch(run.info.run_id, params=[Param(key, str(value)) for key, value in settings.items()])
        self._save()
        return client

    def _experiment(self, client: Any) -> str:
        name = self._config.logging.experiment
        if experiment := client.get_experiment_by_name(name):
            return experiment.experiment_id
        artifacts = (self._folder.resolve() / mlflow_database.ARTIFACTS).as_uri() if self._key == "local" else None
        # Without this tag, MLflow's pages open on tracing, which has nothing to show.
        return client.create_experiment(name, artifacts, {"mlflow.experimentKind": "custom_model_development"})
