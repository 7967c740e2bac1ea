"""Makes the meta device pass for an H100. It cannot be undone, so it is for a process that does nothing but trace."""

import contextlib
import functools
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.utils._device import _device_constructors
from torch.utils._python_dispatch import _get_current_dispatch_mode

H100 = SimpleNamespace(
    name="NVIDIA H100", major=9, minor=0, multi_processor_count=132, shared_memory_per_block=227 * 1024
)
_META = torch.device("meta")


def _replace(owner: Any, **replacements: Any) -> None:
    for name, replacement in replacements.items():
        setattr(owner, name, replacement)


def _nothing(*_: Any, **__: Any) -> None:
    return None


def _wait(*_: Any) -> None:
    if recorder := _get_current_dispatch_mode():
        recorder.wait()  # type: ignore[attr-defined]


class _Stream:
    """Stands for a stream and for its events."""

    __init__ = wait_stream = wait_event = wait = record = _nothing
    synchronize = _wait

    def record_event(self, *_: Any) -> "_Stream":
        return self


class _FusedRmsNorm(torch.autograd.Function):
    """CUDA's is one kernel each way. The meta device would run the plain formula, and keep its fp32 temporaries."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor) -> Tensor:
        ctx.save_for_backward(x, gain, x.new_empty(x.shape[:-1], dtype=torch.float32))
        return x * gain

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, Tensor]:
        x, gain, _ = ctx.saved_tensors
        return d_out * x, torch.empty_like(gain)


def _rms_norm(x: Tensor, shape: Any, gain: Tensor | None = None, eps: float | None = None) -> Tensor:
    is_fused = gain is not None and x.dtype == gain.dtype
    return _FusedRmsNorm.apply(x, gain) if is_fused else torch.rms_norm(x, shape, gain, eps)


def describe_an_h100(to: tuple[str, ...]) -> None:
    """Only the packages named are told that CUDA is there: PyTorch itself would try to start it."""
    _replace(
        torch.cuda,
        is_available=lambda: sys._getframe(1).f_globals["__name__"].startswith(to),
        is_current_stream_capturing=lambda: False,
        get_device_properties=lambda *_: H100,
        get_device_capability=lambda *_: (H100.major, H100.minor),
        get_device_name=lambda *_: H100.name,
    )


def redirect_factories(to: torch.device) -> None:
    _device_constructors()  # `with device` knows them by identity, from its first use on

    def redirected(factory: Callable[..., Tensor]) -> Callable[..., Tensor]:
        @functools.wraps(factory)
        def make(*args: Any, **kwargs: Any) -> Tensor:
            if str(kwargs.get("device")).startswith("cuda"):
                kwargs["device"] = to
            return factory(*args, **kwargs)

        return make

    names = ("empty", "zeros", "ones", "full", "arange", "tensor")
    _replace(torch, **{name: redirected(getattr(torch, name)) for name in names})


def pretend_gpu() -> None:
    describe_an_h100(to=("k3mega.", "megatron.", "fla.", "transformer_engine."))
    make_tensor, type_name, generator = torch.tensor, Tensor.type, torch.Generator

    def tensor(data: Any, device: Any = None, **others: Any) -> Tensor:
        """A GPU gets the values by a copy, which the host waits for."""
        if not str(device).startswith(("cuda", "meta")):
            return make_tensor(data, device=device, **others)
        return make_tensor(data, device="cpu", **others).to(_META)

    def cuda_type_name(x: Tensor, *args: Any, **kwargs: Any) -> Any:
        found = type_name(x, *args, **kwargs)
        return found.replace("torch.meta.", "torch.cuda.") if isinstance(found, str) else found

    class Generator(generator):  # type: ignore[misc, valid-type]
        def __new__(cls, _device: Any = None, **_: Any) -> Any:
            return generator()

    redirect_factories(_META)
    _replace(torch, tensor=tensor, Generator=Generator)
    _replace(
        torch.cuda,
        device_count=lambda: 1,
        current_device=lambda: _META,
        Stream=_Stream,
        Event=_Stream,
        current_stream=_Stream,
        stream=contextlib.nullcontext,
        device=contextlib.nullcontext,
        synchronize=_wait,
    )
    _replace(torch.nn.functional, rms_norm=_rms_norm)
    _replace(torch.cuda.nvtx, range_push=_nothing, range_pop=_nothing)
    _replace(
        Tensor,
        is_cuda=property(lambda x: x.is_meta),
        cuda=lambda x, *_, **__: x.to(_META),
        type=cuda_type_name,
        record_stream=_nothing,
    )
    torch._dynamo.config.disable = True
