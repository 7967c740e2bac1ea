"""Follows every tensor's storage from its first appearance at PyTorch's dispatcher until it is freed."""

import gc
import weakref
from collections import deque

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class LiveBytes(TorchDispatchMode):
    """It cannot see scratch space that lives and dies inside one operation."""

    def __init__(self):
        super().__init__()
        self._known, self._freed, self._held, self.peak = set(), deque(), 0, 0

    @property
    def now(self):
        # Any thread may free a tensor, so only this one keeps the sum.
        while self._freed:
            self._held -= self._freed.popleft()
        return self._held

    def _forget(self, key, size):
        self._known.remove(key)
        self._freed.append(size)

    def follow(self, tensors):
        for tensor in tensors:
            if isinstance(tensor, torch.Tensor) and id(storage := tensor.untyped_storage()) not in self._known:
                self._known.add(id(storage))
                self._held += storage.nbytes()
                weakref.finalize(storage, self._forget, id(storage), storage.nbytes())
                self.peak = max(self.peak, self.now)

    def follow_what_exists(self):
        """But for what `gc.freeze` has set aside."""
        gc.collect()
        self.follow(each for each in gc.get_objects() if type(each) in (torch.Tensor, torch.nn.Parameter))

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        out = function(*args, **(kwargs or {}))
        self.follow(tree_leaves(out))
        return out
