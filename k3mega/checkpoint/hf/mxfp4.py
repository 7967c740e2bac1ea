"""MXFP4, in which the released K3 stores its routed experts."""

import torch
from torch import Tensor

GROUP = 32
_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_SCALE_BIAS = 127


def dequantise(packed: Tensor, scales: Tensor) -> Tensor:
    """packed: uint8 [O, I / 2], two E2M1 codes a byte, low nibble first. scales: uint8 [O, I / 32]."""
    values = torch.tensor([*_MAGNITUDES, *(-magnitude for magnitude in _MAGNITUDES)])
    codes = torch.stack([packed & 15, packed >> 4], dim=-1).view(len(packed), -1, GROUP)
    return (values[codes.long()] * torch.exp2(scales.float() - _SCALE_BIAS)[..., None]).flatten(1)
