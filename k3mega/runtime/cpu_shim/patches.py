"""One function for each assumption that megatron-core makes about CUDA."""

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch


def _replace(owner: Any, **replacements: Any) -> None:
    mock.patch.multiple(owner, **replacements).start()


def _nothing(*_: Any, **__: Any) -> None:
    return None


def current_device_is_cpu() -> None:
    """It is passed as `device=` everywhere."""
    _replace(torch.cuda, current_device=lambda: torch.device("cpu"))


def factories_ignore_cuda() -> None:
    """Schedules and optimisers make small tensors with a literal `device="cuda"`."""

    def on_cpu(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
        @functools.wraps(factory)
        def make(*args: Any, **kwargs: Any) -> torch.Tensor:
            if kwargs.get("device") == "cuda":
                kwargs["device"] = "cpu"
            return factory(*args, **kwargs)

        return make

    _replace(torch, zeros=on_cpu(torch.zeros), tensor=on_cpu(torch.tensor))


def tensors_stay_put() -> None:
    """The MTP layer's copy of the embedding is moved with `.cuda()`."""
    _replace(torch.Tensor, cuda=lambda tensor: tensor)


def type_names_say_cuda() -> None:
    """The optimisers compare `Tensor.type()` with strings such as "torch.cuda.FloatTensor"."""
    original = torch.Tensor.type

    def type_name(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        result = original(tensor, *args, **kwargs)
        if isinstance(result, str) and sys._getframe(1).f_globals["__name__"].startswith("megatron."):
            return result.replace("torch.", "torch.cuda.")
        return result

    _replace(torch.Tensor, type=type_name)


class _Stream:
    """Stands for a stream and for its events. CPU work is already in order."""

    wait_stream = synchronize = _nothing

    def record_event(self) -> "_Stream":
        return self


def streams_do_nothing() -> None:
    """The expert dispatcher copies its counts to the host on a side stream."""
    _replace(torch.cuda, Stream=_Stream, current_stream=_Stream, stream=contextlib.nullcontext)


def split_sizes_become_lists() -> None:
    """The dispatcher converts its split sizes only if they are CUDA tensors."""
    original = torch.distributed.all_to_all_single

    def all_to_all_single(*args: Any, **kwargs: Any) -> Any:
        for key in ("output_split_sizes", "input_split_sizes"):
            if isinstance(kwargs.get(key), torch.Tensor):
                kwargs[key] = kwargs[key].tolist()
        return original(*args, **kwargs)

    _replace(torch.distributed, all_to_all_single=all_to_all_single)


def nothing_is_compiled() -> None:
    """Small functions go through `torch.compile`, which on CPU needs a C++ compiler and costs a minute."""
    torch._dynamo.config.disable = True


PATCHES = [
    current_device_is_cpu,
    factories_ignore_cuda,
    tensors_stay_put,
    type_names_say_cuda,
    streams_do_nothing,
    split_sizes_become_lists,
    nothing_is_compiled,
]
