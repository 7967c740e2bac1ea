"""Turns Ctrl-C, SIGTERM and SIGUSR1 into a request to save and stop. It does not import torch."""

import signal
from typing import Any

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
_received: set[int] = set()


def note_stop_request(number: int, _frame: Any = None) -> None:
    _received.add(number)


def _receive(number: int, _frame: Any) -> None:
    if number == signal.SIGINT and number in _received:
        raise KeyboardInterrupt  # a second Ctrl-C does not wait for the save
    note_stop_request(number)


def catch(*numbers: int) -> None:
    for number in numbers:
        signal.signal(number, _receive)


def stop_was_requested() -> bool:
    return bool(_received)
