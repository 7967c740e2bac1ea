"""Turns Ctrl-C, SIGTERM and SIGUSR1 into a save and a clean stop."""

import signal
from typing import Any

import torch
import torch.distributed as dist

from k3mega.runtime.launch import STOP_SIGNALS
from k3mega.train.trainer import Callback, Metrics, Trainer


class StopSignals(Callback):
    def __init__(self, trainer: Trainer) -> None:
        super().__init__(trainer)
        self._received = False
        self._previous = {number: signal.signal(number, self._receive) for number in STOP_SIGNALS}

    def _receive(self, number: int, _frame: Any) -> None:
        if self._received and number == signal.SIGINT:
            raise KeyboardInterrupt  # a second Ctrl-C does not wait for the save
        self._received = True

    def after_step(self, metrics: Metrics) -> None:
        # Signals reach ranks at different moments, and all must stop after the same step.
        anyone = torch.full((), int(self._received), device=self.trainer.model.device)
        dist.all_reduce(anyone)
        self.trainer.stop_requested |= bool(anyone)

    def close(self) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)
