"""Records the PyTorch calls of a function on CPU and replays them, as a CUDA graph does on a GPU.

A replay skips the function's Python, its views and its allocations: it only repeats each call that computes, on the
same tensors. It also skips the calls whose results nothing reads, and those that read only constants such as weights.

The function must make the same calls whatever its tensors hold. Mark a part that looks at their values with
`@reads_values`, and it is called afresh in each replay.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from functools import partial, wraps
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

# The calls that can write straight into a tensor. The result of any other is copied there.
_WITH_OUT: dict[Any, Callable[..., Any]] = {
    getattr(owner, function.__name__, function): function
    for owner in (torch, Tensor)
    for function in (
        *(torch.add, torch.sub, torch.mul, torch.div, torch.exp, torch.sigmoid, torch.sum, torch.topk),
        *(torch.mm, torch.bmm, torch.matmul, torch.cat, torch.stack, torch.gather, torch.index_select),
        *(torch.linalg.vector_norm, F.softplus),
    )
}
_COPIES = {Tensor.contiguous, Tensor.flatten, Tensor.reshape, Tensor.float, Tensor.to}  # where they give no view
_IN_PLACE = re.compile(r"[a-z].*_|__setitem__|__i(?!nvert).*")
_TAKES_A_NUMBER = {"add", "sub", "mul", "div", "add_", "sub_", "mul_", "div_"}
_READS_VALUES = {"item", "tolist", "numpy", "nonzero", "__array__", "__bool__", "__int__", "__float__", "__index__"}
_BYTES_OF_A_CALL = 1 << 10  # of its Python objects and its tensors' headers
_recorder: ContextVar["_Recorder | None"] = ContextVar("recorder", default=None)


class _Call(NamedTuple):
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    out: Any
    """The new tensor or tensors that it returned, or None if it wrote to an argument."""
    arguments: list[tuple[int, Tensor]]
    """The tensors among its arguments, each as a pair of its `_memory` key and itself."""
    results: list[tuple[int, Tensor]]
    """The tensors that it made or wrote to, each as a pair of its `_memory` key and itself."""


def _tensors(*values: Any) -> Iterator[Tensor]:
    """Yields the tensors among the values, and within their lists and tuples."""
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(*value)


def _memory(x: Tensor) -> int:
    """Returns a key that all views of one tensor share."""
    return x.untyped_storage().data_ptr()


def _located(*values: Any) -> list[tuple[int, Tensor]]:
    return [(_memory(x), x) for x in _tensors(*values)]


class _Recorder(TorchFunctionMode):
    """Runs each call, and lists those that compute. The list keeps their tensors alive, so no two share an address."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[_Call] = []

    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = function.__name__
        if name == "__get__":  # an attribute, such as `shape` or `T`
            return function(*args)
        if name in _READS_VALUES:
            raise RuntimeError(f"A recording cannot hold `{name}`. Mark the function that calls it with @reads_values.")
        token = _recorder.set(None)  # so that a function with `@reads_values` runs as usual
        try:
            result = function(*args, **kwargs)
        finally:
            _recorder.reset(token)
        if _IN_PLACE.fullmatch(name) or kwargs.get("inplace") or "out" in kwargs:
            written = _located(kwargs["out"] if "out" in kwargs else args[0])
            self.calls.append(_Call(function, args, kwargs, None, _located(*args, *kwargs.values()), written))
        elif results := _located(result):
            arguments = _located(*args, *kwargs.values())
            if results[0][0] not in dict(arguments):  # or else it is a view
                self.calls.append(_Call(function, args, kwargs, result, arguments, results))
        return result


def reads_values[**P](function: Callable[P, Tensor]) -> Callable[P, Tensor]:
    """Marks a function whose calls depend on its tensors' values. A recording holds it as one call.

    It must change no argument, and return a new tensor whose shape depends only on shapes. Any tensor that changes
    between replays must reach it as an argument, or within a list or a tuple.
    """

    @wraps(function)
    def marked(*args: P.args, **kwargs: P.kwargs) -> Tensor:
        if _recorder.get() is None:
            return function(*args, **kwargs)
        return torch.overrides.handle_torch_function(function, (), *args, **kwargs)

    return marked


def _without_constants(calls: list[_Call], constants: Iterable[Tensor]) -> list[_Call]:
    """Leaves out the calls that would give the same result in every replay."""
    overwritten = {memory for call in calls if call.out is None for memory, _ in call.results}
    constant = set(map(_memory, constants)) - overwritten
    kept = []
    for call in calls:
        read, written = dict(call.arguments).keys(), dict(call.results).keys()
        if read and read <= constant and written.isdisjoint(overwritten):
            constant.update(written)
        else:
            kept.append(call)
    return kept


def _without_unread(calls: list[_Call], outputs: list[Tensor]) -> list[_Call]:
    """Leaves out the calls that change neither the outputs nor a tensor from before the recording."""
    unread = {memory for call in calls if call.out is not None for memory, _ in call.results}
    unread.difference_update(map(_memory, outputs))
    kept = []
    for call in reversed(calls):
        if not unread.issuperset(dict(call.results)):
            unread.difference_update(dict(call.arguments))
            kept.append(call)
    return kept[::-1]


def _bytes_of_constants(recorded: list[_Call], kept: list[_Call]) -> int:
    """Returns the size of the results that were computed only once, and that the `kept` calls still read."""
    made = {memory: x for call in recorded if call.out is not None for memory, x in call.results}
    read = {memory for call in kept for memory, _ in call.arguments}
    read.difference_update(memory for call in kept for memory, _ in call.results)
    return sum(made[memory].untyped_storage().nbytes() for memory in read & made.keys())


def _reuse_memory(calls: list[_Call], outputs: list[Tensor]) -> int:
    """Moves each call's result to memory that an earlier result no longer needs, which is likely still in the cache.

    Returns the bytes that the results then take.
    """
    views: dict[int, list[Tensor]] = defaultdict(list)
    last_use: dict[int, int] = {}
    for step, tensors in enumerate([*(call.arguments + call.results for call in calls), _located(outputs)]):
        for memory, x in tensors:
            views[memory].append(x)
            last_use[memory] = step
    free: dict[int, list[Any]] = defaultdict(list)  # storages, by their sizes
    freed_after: dict[int, list[Any]] = defaultdict(list)
    total = 0
    for step, call in enumerate(calls):
        for memory, result in [] if call.out is None else call.results:
            storage = result.untyped_storage()
            if spare := free[storage.nbytes()]:
                storage = spare.pop()
                for x in views[memory]:
                    x.set_(storage, x.storage_offset(), x.shape, x.stride())
            else:
                total += storage.nbytes()
            freed_after[last_use[memory]].append(storage)
        for storage in freed_after.pop(step, []):
            free[storage.nbytes()].append(storage)
    return total


def _repeated(call: _Call) -> Callable[[], Any]:
    """Returns a function that makes the call again, and leaves its result where the first one is."""
    function, args, kwargs, out, *_ = call
    if function.__name__ in _TAKES_A_NUMBER and args[0].dtype == torch.float32 and isinstance(args[1], int | float):
        args = (args[0], torch.tensor(args[1], dtype=torch.float32), *args[2:])  # PyTorch would, in every call
    if out is None:
        return partial(function, *args, **kwargs)
    if function in _WITH_OUT:
        return partial(_WITH_OUT[function], *args, **kwargs, out=out)
    if function in _COPIES:
        return partial(out.view(args[0].shape).copy_, args[0])
    compute = partial(function, *args, **kwargs)
    if isinstance(out, Tensor):
        return lambda: out.copy_(compute())
    return lambda: [old.copy_(new) for old, new in zip(out, compute(), strict=True)]


class Recording:
    """The calls that a function has made, for `replay` to make again. Both need inference mode."""

    def __init__(self, function: Callable[[], list[Tensor]], constants: Iterable[Tensor] = ()) -> None:
        """Runs `function` and records it. Of what it computes, only the tensors that it returns keep their values.

        The `constants` must not change while the recording is in use.
        """
        recorder = _Recorder()
        token = _recorder.set(recorder)
        try:
            with recorder:
                self.outputs = function()
        finally:
            _recorder.reset(token)
        values = [x.clone() for x in self.outputs]
        varying = _without_constants(recorder.calls, constants)
        calls = _without_unread(varying, self.outputs)
        fixed = _bytes_of_constants(recorder.calls, calls) + _BYTES_OF_A_CALL * len(calls)
        self.nbytes = fixed + _reuse_memory(calls, self.outputs)
        """About how much memory the recording holds."""
        for output, value in zip(self.outputs, values, strict=True):
            output.copy_(value)
        self._calls = list(map(_repeated, calls))

    def replay(self) -> None:
        """Computes `outputs` again, in place, from what the function's inputs now hold."""
        for call in self._calls:
            call()
