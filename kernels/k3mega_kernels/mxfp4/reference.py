"""Each 32 columns of a row share a power of two, and each value is that times a four-bit E2M1 code."""

import torch
from torch import Tensor

GROUP = 32
_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_SCALE_BIAS = 127
_SIGN = 8
_VALUES_IN_CACHE = 1 << 18


def quantise(weight: Tensor) -> tuple[Tensor, Tensor]:
    """[O, I] -> what `dequantise` takes. Moonshot's rule for scales is not published; ours never clips."""
    pieces = map(_quantise_rows, weight.split(max(1, _VALUES_IN_CACHE // weight.shape[1])))
    packed, scales = map(torch.cat, zip(*pieces, strict=True))
    return packed, scales


def _quantise_rows(weight: Tensor) -> tuple[Tensor, Tensor]:
    groups = weight.float().unflatten(1, (-1, GROUP))
    sizes = groups.abs()
    # The least exponent with largest <= 6 * 2^exponent, where 6 is 0.75 * 2^3.
    fraction, exponent = sizes.amax(-1).clamp(min=2.0**-124).frexp()
    exponent += (fraction > 0.75).int() - 3
    sizes *= torch.exp2(-exponent.float())[..., None]
    # The magnitudes step by 0.5 up to 2, by 1 up to 4, and then by 2. A midpoint goes to the even code.
    steps = (2 * sizes).round_().clamp_(max=4) + sizes.round().clamp_(2, 4) + (sizes / 2).round_().clamp_(min=2) - 4
    codes = steps.to(torch.uint8).add_(groups.signbit(), alpha=_SIGN).flatten(1)
    return codes[:, 0::2] | codes[:, 1::2] << 4, (exponent + _SCALE_BIAS).to(torch.uint8)


def dequantise(packed: Tensor, scales: Tensor) -> Tensor:
    """packed: uint8 [O, I / 2], two E2M1 codes a byte, low nibble first. scales: uint8 [O, I / 32]."""
    values = torch.tensor([*_MAGNITUDES, *(-magnitude for magnitude in _MAGNITUDES)])
    codes = torch.stack([packed & 15, packed >> 4], dim=-1).view(len(packed), -1, GROUP)
    return (values[codes.long()] * torch.exp2(scales.float() - _SCALE_BIAS)[..., None]).flatten(1)
