"""Measures one model's passes for `host_time`, in whichever checkout of k3mega is on the path.

Its arguments are the model's overrides. For each line of its input, it runs the forward and backward passes once on
that checkout's trace, and prints a `Measurement` as JSON.
"""

import importlib
import importlib.util
import json
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from types import FunctionType, ModuleType
from typing import Any, NamedTuple, TextIO

_MOST_MICRO_BATCHES = 8
_NAMES_IN_AB4D2FC = {"dryrun": "diagnose.trace", "model_description.phases": "config.curriculum"}


class Measurement(NamedTuple):
    """The figures of one layer on one micro-batch."""

    ms: float
    stand_in_ms: float
    gb_outside_products: float
    tokens: int


class StandInClock:
    """Adds up the CPU time that all threads spend in the stand-ins."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._thread = threading.local()

    def watched(self, function: Callable[..., Any], is_stand_in: bool = True) -> Callable[..., Any]:
        """Wraps a function, so that the clock runs inside it. For one that is no stand-in, the clock stops instead."""

        def call(*args: Any, **kwargs: Any) -> Any:
            was_running = self._switch(is_stand_in)
            try:
                return function(*args, **kwargs)
            finally:
                self._switch(was_running)

        return call

    def _switch(self, runs: bool) -> bool:
        started = getattr(self._thread, "started", None)
        if runs and started is None:
            self._thread.started = time.thread_time()
        elif not runs and started is not None:
            self.seconds += time.thread_time() - started
            self._thread.started = None
        return started is not None


def _module(name: str) -> ModuleType:
    """Imports a module of k3mega by today's name, also from a checkout of `ab4d2fc`."""
    if importlib.util.find_spec("k3mega.diagnose"):
        for new, old in _NAMES_IN_AB4D2FC.items():
            name = name.replace(new, old)
    return importlib.import_module(f"k3mega.{name}")


def _watch_the_stand_ins() -> StandInClock:
    clock = StandInClock()
    recorder, launches = _module("dryrun.recorder").Recorder, _module("dryrun.launches").Launches
    recorder.__torch_dispatch__ = clock.watched(recorder.__torch_dispatch__)
    recorder._custom = clock.watched(recorder._custom, is_stand_in=False)  # it runs a library's own launch code
    recorder.collective = clock.watched(recorder.collective)
    launches._launch = clock.watched(launches._launch)
    extension = sys.modules["transformer_engine_torch"]
    for name, value in list(vars(extension).items()):
        if isinstance(value, FunctionType) and value.__module__ == _module("dryrun.te_kernels").__name__:
            setattr(extension, name, clock.watched(value))
    return clock


def _measure_on_request(recorder: Any, task: Any, clock: StandInClock, answers: TextIO) -> None:
    rank = _module("dryrun.rank")
    setup = task.setup
    model = rank.RankModel(setup.model, setup.layout, rank.Groups(setup.layout), task.backend, setup.seq_len)
    rank.Optimiser(setup.optim, model)  # it makes the gradients' buffers
    make_batch = getattr(rank, "full_batch", None) or rank._batch
    micro_batches = min(setup.micro_batches, _MOST_MICRO_BATCHES)
    model.backward(make_batch(model, setup, micro_batches))  # fills the caches of Triton, the libraries and the trace
    passes = setup.model.layers * micro_batches
    for _ in sys.stdin:
        batch = make_batch(model, setup, micro_batches)
        if micro_batches == setup.micro_batches:  # a whole step makes the weights' FP8 copies once
            model.weights_were_loaded()
        recorder.counts.clear()
        clock.seconds = 0
        start = time.process_time()
        model.backward(batch)
        seconds = time.process_time() - start
        moved = recorder.counts["bytes/kda"] + recorder.counts["bytes/others"]
        found = Measurement(1e3 * seconds / passes, 1e3 * clock.seconds / passes, 1e-9 * moved / passes, setup.tokens)
        print(json.dumps(found), file=answers, flush=True)


def main(overrides: list[str]) -> None:
    answers = sys.stdout
    if not (folder := _module("dryrun.te_python").find_folder()):
        sys.exit("The default path needs Transformer Engine's Python. docs/trace.md says how to fetch it.")
    _module("dryrun.process").prepare(folder)
    config = _module("config.compose").compose(overrides)
    phases = _module("model_description.phases").resolve_phases(config)
    task = _module("dryrun.job").first_tasks(config, phases[:1], False)[0][0]
    clock = _watch_the_stand_ins()
    rank = _module("dryrun.rank")
    vars(rank)["_run"] = lambda recorder, _launches, task: _measure_on_request(recorder, task, clock, answers)
    if faults := rank.trace_rank(replace(task, is_thorough=False)).faults:
        sys.exit(f"The trace found faults: {faults}")


if __name__ == "__main__":
    main(sys.argv[1:])
