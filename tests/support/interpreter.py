"""Triton's interpreter runs kernels on CPU tensors. Its bf16 arithmetic is wrong, so results are checked in fp32."""

import ast
import sys
from contextlib import contextmanager
from unittest import mock

import numpy as np
import torch
import triton
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime import interpreter


def look_like_cuda_to(*packages):
    """These refuse CPU tensors."""

    def is_cuda(_tensor):
        return sys._getframe(1).f_globals["__name__"].startswith(packages)

    torch.Tensor.is_cuda = property(is_cuda)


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

    def flat_all_gather(out, own, **others):
        # NCCL takes a stacked output, and gloo only a concatenated one.
        return all_gather(out.view(-1), own.contiguous().view(-1), **others)

    torch.distributed.all_gather_into_tensor = flat_all_gather
    triton.runtime.Autotuner.run = untuned
    interpreter.ASTTransformer.visit_For = visit_for
    look_like_cuda_to("fla.ops.attnres")
    import fla.ops.kda  # noqa: F401

    for name, module in list(sys.modules.items()):
        if name.startswith("fla.") and "_check_cp_device" in vars(module):
            module._check_cp_device = lambda _device: None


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
