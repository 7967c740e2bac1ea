"""The saved-tensor policy: decides what happens to each tensor that a sublayer saves for backward.

It works through autograd's saved-tensor hooks. Packing turns a tensor into a getter, which is a function that returns
the tensor again in backward. Modules only say of which `kind` their tensors are, and which can be recomputed.

The policy acts on storages. So all views of one tensor are treated alike, by the kind under which the first was saved.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, partial
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from k3mega.config.schema import SavedKind
from k3mega.model.saved import recompute
from k3mega.model.saved.offload import OffloadGroup, Slot
from k3mega.runtime.process import has_gpu
from k3mega_kernels.fp8_rows import reference as plain_fp8_rows

Getter = Callable[[], Tensor]
_current: ContextVar["_SublayerHooks | None"] = ContextVar("sublayer_hooks", default=None)


@dataclass(frozen=True)
class Policy:
    """Which kinds of saved tensors are offloaded, and which are quantised."""

    offloaded: tuple[str, ...]
    quantised: tuple[str, ...]
    fp8_rows: ModuleType
    """The kernels that quantise and dequantise."""
    least_offloaded_bytes: int


def _whole_storage(x: Tensor) -> Tensor:
    """Returns a flat view of all of the storage of `x`."""
    return x.detach().as_strided([x.untyped_storage().nbytes() // x.itemsize], [1], 0)


def _view_of_remade(
    get: Getter, dtype: torch.dtype, shape: torch.Size, strides: tuple[int, ...], offset: int
) -> Tensor:
    """Makes a saved view again, on the storage of the remade or dequantised tensor that `get` returns."""
    x = get()
    if x.dtype != dtype:
        x = _whole_storage(x).view(dtype)
    if (x.shape, x.stride(), x.storage_offset()) == (shape, strides, offset):
        return x
    return x.as_strided(shape, strides, offset)


def _view_of_slot(slot: Slot, dtype: torch.dtype, shape: torch.Size, strides: tuple[int, ...], offset: int) -> Tensor:
    """Makes a saved view again from an offloaded storage, which may have come back as a part of a larger one."""
    flat = slot.tensor if slot.tensor.dtype == dtype else slot.tensor.view(dtype)
    return flat.as_strided(shape, strides, flat.storage_offset() + offset)


class _SublayerHooks:
    """Autograd's pack and unpack hooks for one forward pass of one sublayer."""

    def __init__(self, policy: Policy, lasting: Iterable[Tensor]) -> None:
        self.policy = policy
        self.offload_group = OffloadGroup()
        self.kind: SavedKind = "sums"
        self.getters: WeakKeyDictionary[Any, Getter | None] = WeakKeyDictionary()
        """The getter of each saved storage, or None for one that stays on the device."""
        self.getters.update((x.untyped_storage(), None) for x in lasting)
        self.te_getters: list[list[Getter]] = []
        """For each of Transformer Engine's tensors, a list with its getter, which `forget` may replace."""

    def pack(self, x: Tensor) -> Getter:
        if type(x) is not Tensor:
            if isinstance(x, nn.Parameter) or isinstance(x._base, nn.Parameter):
                return Slot(x)
            # It is one of Transformer Engine's, which has no storage of its own.
            replaceable: list[Getter] = [Slot(x)]
            self.te_getters.append(replaceable)
            return lambda: replaceable[0]()
        if x._base is not None and isinstance(x._base, nn.Parameter):
            return Slot(x)
        if x.is_cpu and has_gpu():  # such as the empty one that `checkpoint` saves in PyTorch 2.11
            return Slot(x.detach())
        if (storage := x.untyped_storage()) not in self.getters:
            self.getters[storage] = self.offload(x)
        if (getter := self.getters[storage]) is None:
            return Slot(x.detach())
        view: Callable[..., Tensor] = _view_of_slot if isinstance(getter, Slot) else _view_of_remade
        return partial(view, getter, x.dtype, x.shape, x.stride(), x.storage_offset())

    def unpack(self, get: Getter) -> Tensor:
        self.offload_group.wait_until_back()
        return get()

    def offload(self, x: Tensor) -> Slot | None:
        """Adds the storage of `x` to the offload group, and returns its slot. Returns None if it is to stay."""
        if self.kind not in self.policy.offloaded:
            return None
        if not (x.is_floating_point() or x.dtype == torch.uint8):
            return None  # indices are often cached, so offloading them would free nothing
        # Transformer Engine cuts all its experts' rows and scales from one buffer, which any piece would keep alive.
        least_bytes = 1 if self.kind == "experts" else self.policy.least_offloaded_bytes
        if x.untyped_storage().nbytes() < least_bytes:
            return None
        self.offload_group.slots.append(slot := Slot(_whole_storage(x)))
        return slot


@contextmanager
def sublayer(policy: Policy | None, lasting: Iterable[Tensor]) -> Iterator[None]:
    """Applies `policy` to all that a sublayer saves, except the `lasting` tensors, which others hold until backward."""
    if policy is None or not torch.is_grad_enabled():
        yield
        return
    hooks = _SublayerHooks(policy, lasting)
    token = _current.set(hooks)
    try:
        with torch.autograd.graph.saved_tensors_hooks(hooks.pack, hooks.unpack):
            yield
    finally:
        _current.reset(token)
        # Autograd keeps the hooks until backward, and they must not keep the tensors.
        hooks.getters.clear()
        hooks.te_getters.clear()
    hooks.offload_group.start_offload()


def allowing_remakes() -> AbstractContextManager[None]:
    """Returns a context in which `remade` works, even in a sublayer whose layout has no policy."""
    return nullcontext() if _current.get() else sublayer(Policy((), (), plain_fp8_rows, 0), lasting=())


@contextmanager
def kind(name: SavedKind) -> Iterator[None]:
    """Gives this kind to the tensors that are saved inside the block."""
    if (hooks := _current.get()) is None:
        yield
        return
    outer = hooks.kind
    hooks.kind = name
    yield
    hooks.kind = outer


def quantisable(x: Tensor) -> Tensor:
    """Returns `x` [T, D]. If the policy quantises the current kind, whatever saves `x` later gets it back from FP8."""
    hooks = _current.get()
    if not hooks or hooks.kind not in hooks.policy.quantised or recompute.will_replay():
        return x
    x = x.contiguous()
    kernels = hooks.policy.fp8_rows
    packed = kernels.quantise(x.detach())
    get_packed = hooks.offload(packed) or Slot(packed)
    # The getter must refer to neither tensor, or it would keep them on the device.
    shape = packed.shape
    width = x.shape[1]
    dtype = x.dtype
    hooks.getters[x.untyped_storage()] = cache(lambda: kernels.dequantise(get_packed().view(shape), width, dtype))
    return x


def remake_in_backward(results: Sequence[Tensor], function: Callable[..., Sequence[Tensor]], *inputs: Tensor) -> None:
    """Saves `inputs` in place of `results`, which backward gets from one call of `function(*inputs)`.

    This applies to whatever saves one of the `results` from here on. Those operations are not themselves repeated.
    """
    if (hooks := _current.get()) is None:
        return
    input_getters = [hooks.pack(x) for x in inputs]

    @cache
    def results_again() -> Sequence[Tensor]:
        with torch.no_grad(), recompute.replaying():
            return function(*(get() for get in input_getters))

    for index, result in enumerate(results):
        hooks.getters[result.untyped_storage()] = partial(lambda index: results_again()[index], index)


def remade(function: Callable[..., tuple[Tensor, ...]], *inputs: Tensor) -> tuple[Tensor, ...]:
    """Returns `function(*inputs)`, whose results are not saved: see `remake_in_backward`."""
    results = function(*inputs)
    remake_in_backward(results, function, *inputs)
    return results


def forget(how_to_remake: Callable[[Tensor], Getter | None]) -> None:
    """Lets the caller drop tensors of Transformer Engine's that were saved since the last call.

    `how_to_remake` gets each of them, and returns a getter to save in its place, or None to keep it.
    """
    while (hooks := _current.get()) and hooks.te_getters:
        replaceable = hooks.te_getters.pop()
        replaceable[0] = how_to_remake(replaceable[0]()) or replaceable[0]
