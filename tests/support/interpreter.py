"""Triton's interpreter runs kernels on CPU tensors. Its bf16 arithmetic is wrong, unless `with_bf16` mends it."""

import ast
import sys
from contextlib import ExitStack, contextmanager
from unittest import mock

import numpy as np
import torch
import triton
import triton.language as tl
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime import interpreter


def look_like_cuda_to(*packages):
    """These refuse CPU tensors."""

    def is_cuda(_tensor):
        return sys._getframe(1).f_globals["__name__"].startswith(packages)

    torch.Tensor.is_cuda = property(is_cuda)


def patch_the_language_once_a_launch():
    """The interpreter would patch all of `triton.language` again at each call of one Triton function from another."""
    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, {}

    def patch_once(function):
        if function.__module__ not in patched:
            patched[function.__module__] = patch(function)
        return patched[function.__module__]

    def launch_afresh(*args, **kwargs):
        patched.clear()
        return launch(*args, **kwargs)

    interpreter._patch_lang = patch_once
    interpreter.GridExecutor.__call__ = launch_afresh


def let_fla_run():
    run = triton.runtime.Autotuner.run

    def untuned(self, *args, **kwargs):
        self.configs = self.configs[:1]
        return run(self, *args, **kwargs)

    def visit_for(self, node):
        # Compiled, a loop's counter is a tensor, and fla calls its methods.
        self.generic_visit(node)
        if isinstance(node.iter, ast.Call) and getattr(node.iter.func, "id", None) == "range":
            node.body.insert(0, self.visit(ast.parse(f"{node.target.id} = {node.target.id}").body[0]))
        return node

    all_gather = torch.distributed.all_gather_into_tensor

    def flat_all_gather(out, own, *args, **others):
        # NCCL takes a stacked output, and gloo only a concatenated one.
        return all_gather(out.view(-1), own.contiguous().view(-1), *args, **others)

    torch.distributed.all_gather_into_tensor = flat_all_gather
    triton.runtime.Autotuner.run = untuned
    interpreter.ASTTransformer.visit_For = visit_for
    look_like_cuda_to("fla.ops.attnres")
    import fla.ops.kda  # noqa: F401

    for name, module in list(sys.modules.items()):
        if name.startswith("fla.") and "_check_cp_device" in vars(module):
            module._check_cp_device = lambda _device: None


def _widened(x):
    if x.dtype.scalar != tl.bfloat16:
        return x
    return interpreter.TensorHandle((x.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _to_bf16(values):
    bits = torch.tensor(np.array(values, dtype=np.float32)).bfloat16().view(torch.uint16)
    return interpreter.TensorHandle(bits.numpy(), tl.bfloat16)


def with_bf16():
    """The interpreter holds bf16 as its bits, and would add those. fla then also takes its fused bf16 kernels."""
    builder = interpreter.InterpreterBuilder
    cast, binary, dot = builder.cast_impl, builder.binary_op, builder.create_dot

    def convert(self, x, to, _rounding=None):
        return _to_bf16(_widened(x).data) if to.scalar == tl.bfloat16 else cast(self, _widened(x), to)

    def combine(self, a, b, operation):
        if a.dtype.scalar != tl.bfloat16:
            return binary(self, a, b, operation)
        out = operation(_widened(a).data, _widened(b).data)
        return interpreter.TensorHandle(out, tl.int1) if out.dtype == bool else _to_bf16(out)

    methods = {
        "cast_impl": convert,
        "create_fp_to_fp": convert,
        "binary_op": combine,
        "create_dot": lambda self, a, b, *rest: dot(self, _widened(a), _widened(b), *rest),
        "get_bf16": lambda _, value: _to_bf16([value]),
    }
    stack = ExitStack()
    stack.enter_context(mock.patch.multiple(builder, create=True, **methods))
    for name, module in list(sys.modules.items()):
        if name.startswith("fla.ops.kda") and "IS_TF32_SUPPORTED" in vars(module):
            stack.enter_context(mock.patch.object(module, "IS_TF32_SUPPORTED", True))
    return stack


def convert_fp8_with_pytorch(monkeypatch):
    """The interpreter rounds ties up, loses a carry into the exponent, and mishandles subnormal values."""
    convert = interpreter._convert_float
    dtypes = {tl.float8e4nv: torch.float8_e4m3fn, tl.float16: torch.float16, tl.float32: torch.float32}

    def converted(values, source, target, rounding):
        if tl.float8e4nv not in (source, target):
            return convert(values, source, target, rounding)
        result = torch.tensor(np.ascontiguousarray(values).view(np.uint8)).view(dtypes[source]).to(dtypes[target])
        return result.view(torch.uint8).numpy().view(f"uint{target.primitive_bitwidth}")

    monkeypatch.setattr(interpreter, "_convert_float", converted)


class BytesMoved(TorchDispatchMode):
    """Traffic to and from memory. A kernel pays once for each address that it reads, and once for each that it
    writes."""

    def __init__(self):
        super().__init__()
        self.total, self._touched = 0, None

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        out = function(*args, **(kwargs or {}))
        free = function.is_view or "empty" in function.name() or self._touched is not None
        reads = [] if function.name().endswith("_like") else args
        self.total += 0 if free else sum(x.nbytes for x in tree_leaves([reads, out]) if isinstance(x, torch.Tensor))
        return out

    @contextmanager
    def counting(self):
        builder, launch = interpreter.interpreter_builder, interpreter.GridExecutor.__call__

        def noting(direction, original, mask_at):
            def access(pointers, *rest):
                size = max(1, pointers.get_element_ty().primitive_bitwidth // 8)
                self._touched.setdefault((direction, size), []).append(pointers.data[rest[mask_at].data.astype(bool)])
                return original(pointers, *rest)

            return access

        def counted_launch(executor, *args, **kwargs):
            self._touched = {}
            launch(executor, *args, **kwargs)
            self.total += sum(size * len(np.unique(np.concatenate(at))) for (_, size), at in self._touched.items())
            self._touched = None

        with (
            mock.patch.object(builder, "create_masked_load", noting("read", builder.create_masked_load, 0)),
            mock.patch.object(builder, "create_masked_store", noting("write", builder.create_masked_store, 1)),
            mock.patch.object(interpreter.GridExecutor, "__call__", counted_launch),
            self,
        ):
            yield self
