"""The mixer as separate operations: for GPUs, inference, second derivatives and unfused runs.

Stored runs resume on this form, so the order of its operations must stay.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from foveal.ops.mixer import Direction, Projection, unpack
from foveal.ops.scan.operator import selective_scan


def mix(inputs: list[Tensor], x_projs: Sequence[Projection] = ()) -> Tensor:
    both, ahead, back = unpack(inputs)
    signal, gate = both.chunk(2, dim=2)
    first, second = x_projs or (None, None)
    summed = _scan(signal, ahead, first, False) + _scan(signal, back, second, True)
    # Both directions have the same gate, so it is applied once.
    return summed * functional.silu(gate)


def _scan(signal: Tensor, own: Direction, x_proj: Projection | None, reverse: bool) -> Tensor:
    u = functional.silu(_causal_convolution(signal, own.conv_weight, own.conv_bias, reverse))
    projected = functional.linear(u, own.x_weight) if x_proj is None else x_proj(u)
    coarse, B, C = projected.split(own.splits, dim=2)
    delta = functional.linear(coarse, own.dt_weight)
    A = -own.A_log.to(torch.promote_types(own.A_log.dtype, torch.float32)).exp()
    return selective_scan(
        u.mT, delta.mT, A, B.mT, C.mT, own.D, None, own.dt_bias, True, reverse=reverse
    ).mT


def _causal_convolution(signal: Tensor, weight: Tensor, bias: Tensor, reverse: bool) -> Tensor:
    """Convolves (batch, length, channels). Flipping the kernel saves two sequence reversals."""
    channels, _, taps = map(int, weight.shape)
    padded = functional.pad(signal, (0, 0, 0, taps - 1) if reverse else (0, 0, taps - 1, 0))
    weight = weight.flip(2) if reverse else weight
    # As a channels-last image one pixel high, which needs no copy.
    image = padded[:, None].permute(0, 3, 1, 2)
    return functional.conv2d(image, weight[:, :, None], bias, groups=channels)[:, :, 0].mT
