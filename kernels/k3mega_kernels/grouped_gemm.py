"""One matrix product for each expert, in one call."""

import torch.nn.functional as F
from torch import Tensor

_ALIGNMENT_BYTES = 16


def grouped_linear(x: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    """x: [T, I], sorted by expert. weight: [E, O, I]. ends: int32 [E], where each expert's rows end."""
    outputs, inputs = weight.shape[1:]
    multiple = _ALIGNMENT_BYTES // x.element_size()
    extra_outputs, extra_inputs = -outputs % multiple, -inputs % multiple
    if extra_outputs or extra_inputs:
        # The kernel needs aligned rows. Zero channels change no result.
        padded = F.pad(weight, (0, extra_inputs, 0, extra_outputs))
        return F.grouped_mm(F.pad(x, (0, extra_inputs)), padded.mT, offs=ends)[:, :outputs]
    return F.grouped_mm(x, weight.mT, offs=ends)
