"""One function for each assumption that megatron-core makes about CUDA."""

import functools
import sys
from collections.abc import Callable
from types import SimpleNamespace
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


def streams_do_nothing() -> None:
    """DDP asks for the current stream before it sums gradients."""
    _replace(torch.cuda, current_stream=_nothing)


def gathers_may_be_uneven() -> None:
    """Muon's ranks each bring their own matrices. NCCL gathers those with one broadcast each, and gloo refuses."""
    original = torch.distributed.all_gather

    def all_gather(outputs: list[torch.Tensor], own: torch.Tensor, group: Any = None, async_op: bool = False) -> Any:
        if all(each.shape == own.shape for each in outputs):
            return original(outputs, own, group, async_op)
        outputs[torch.distributed.get_rank(group)].copy_(own)
        works: list[Any] = [
            torch.distributed.broadcast(each, group=group, async_op=async_op, group_src=rank)
            for rank, each in enumerate(outputs)
            if each.numel()
        ]
        return SimpleNamespace(wait=lambda: [work.wait() for work in works]) if async_op else None

    _replace(torch.distributed, all_gather=all_gather)


def nothing_is_compiled() -> None:
    """Small functions go through `torch.compile`, which on CPU needs a C++ compiler and costs a minute."""
    torch._dynamo.config.disable = True


PATCHES = [
    current_device_is_cpu,
    factories_ignore_cuda,
    tensors_stay_put,
    type_names_say_cuda,
    streams_do_nothing,
    gathers_may_be_uneven,
    nothing_is_compiled,
]
