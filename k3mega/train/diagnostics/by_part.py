"""Times each kind of module during one training step, forward and backward, without making the host wait."""

import time
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from k3mega.model.k3 import Head
from k3mega.model.rank_model import RankModel
from k3mega.model.stack import Layer
from k3mega.runtime.process import has_gpu

PARTS = ("kda", "mla", "moe", "dense", "head")


def _mark() -> Any:
    if not has_gpu():
        return time.perf_counter()
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


def _seconds(start: Any, end: Any) -> float:
    return start.elapsed_time(end) / 1000 if has_gpu() else end - start


class PartClock:
    """A sublayer's time includes its AttnRes mix, its recomputation and the traffic that it waits for."""

    def __init__(self, model: RankModel) -> None:
        self._spans: dict[str, list[list[Any]]] = defaultdict(list)
        self._hooks: list[Any] = []
        architecture = model.architecture
        for layer in model.modules(Layer):
            self._time(layer.attention, "mla" if architecture.is_mla(layer.number) else "kda")
            self._time(layer.ffn, "moe" if architecture.is_moe(layer.number) else "dense")
        for head in model.modules(Head):
            self._time(head, "head")

    def _time(self, module: nn.Module, part: str) -> None:
        spans = self._spans[part]

        def begin(*_: Any) -> None:
            spans.append([_mark()])

        def end(_module: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
            spans[-1].append(_mark())
            # Backward enters at the output's gradient, and has left once the input's is whole.
            backward: list[Any] = []
            result = output[0] if isinstance(output, tuple) else output
            for tensor in (result, next(each for each in inputs if isinstance(each, Tensor))):
                tensor.register_hook(lambda _: backward.append(_mark()))
            spans.append(backward)

        self._hooks += [module.register_forward_pre_hook(begin), module.register_forward_hook(end)]

    def seconds(self) -> dict[str, float]:
        """This rank's, once its device has finished."""
        return {part: sum(_seconds(*span) for span in self._spans[part]) for part in PARTS}

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
