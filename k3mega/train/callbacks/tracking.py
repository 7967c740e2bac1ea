"""Keeps MLflow up to date from a thread, so that a slow or absent server never holds up training."""

import threading

from k3mega.base.console import say
from k3mega.base.errors import first_line
from k3mega.tracking.mlflow_sync import MlflowSync
from k3mega.train.loop import BuiltIn

INTERVAL_S = 10.0


class Tracking(BuiltIn):
    first_rank_only = True

    def __init__(self, sync: MlflowSync) -> None:
        self._sync = sync

    def start(self) -> None:
        self._closing = threading.Event()
        self._failing = False
        self._thread = threading.Thread(target=self._follow, name="k3mega-mlflow", daemon=True)
        self._thread.start()

    def _follow(self) -> None:
        self._send("RUNNING")
        while not self._closing.wait(INTERVAL_S):
            self._send("RUNNING")

    def _send(self, status: str) -> None:
        try:
            self._sync.send(status)
        except Exception as error:  # MLflow raises its own errors, SQLAlchemy's and those of each HTTP library
            if not self._failing:
                reason = first_line(error)
                say(f"Warning: MLflow is not taking metrics ({reason}). They stay in metrics.jsonl and will follow.")
            self._failing = True
        else:
            if self._failing:
                say("MLflow has caught up.")
            self._failing = False

    def close(self) -> None:
        self._closing.set()
        self._thread.join()
        trainer = self.run
        finished = trainer.progress.tokens >= trainer.phases[-1].end or trainer.stop_requested
        self._send("FINISHED" if finished else "SCHEDULED" if trainer.is_last_step else "FAILED")
