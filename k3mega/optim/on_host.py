"""Master weights and optimiser state wait on the host while activations fill the device.

They are back for the update, when the activations have gone, and stay until the next step. So checkpoints and
diagnostics find them where they always are.
"""

import torch
from torch import Tensor

from k3mega.optim.masters import Master
from k3mega.runtime import host_memory


class StateOnHost:
    def __init__(self, masters: list[Master]) -> None:
        self._tensors = [
            state
            for master in masters
            for name, state in master.optimiser.state[master.values].items()
            if name != "step"
        ]
        # The master of an fp32 weight is that weight.
        self._tensors += [master.values for master in masters if master.parameter.dtype != torch.float32]
        self._shapes = [tensor.shape for tensor in self._tensors]
        self._pieces: list[Tensor] | None = None

    def leave(self) -> None:
        if self._pieces is None:  # it is still away after a step that ended early
            self._pieces = host_memory.to_host([tensor.data for tensor in self._tensors])
            for tensor in self._tensors:
                tensor.data = tensor.new_empty(0)

    def come_back(self) -> None:
        if self._pieces is not None:
            for tensor, shape in zip(self._tensors, self._shapes, strict=True):
                tensor.data = tensor.new_empty(shape)
            host_memory.to_device(self._pieces, [tensor.data for tensor in self._tensors])
            self._pieces = None
