"""Vision Mamba's mixer between its two large projections: convolutions, scans and the gate."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from torch import Tensor

Projection: TypeAlias = Callable[[Tensor], Tensor]

LANES = 32
"""The fused form needs a multiple of this many channels."""


class Direction(NamedTuple):
    """The parameters of one direction, or their gradients."""

    conv_weight: Tensor
    conv_bias: Tensor
    x_weight: Tensor
    dt_weight: Tensor
    dt_bias: Tensor
    A_log: Tensor
    D: Tensor

    @property
    def splits(self) -> list[int]:
        """The widths of the coarse step, B and C, which `x_weight` gives side by side."""
        return [self.dt_weight.shape[1], self.A_log.shape[1], self.A_log.shape[1]]


def unpack(inputs: Sequence[Tensor]) -> tuple[Tensor, Direction, Direction]:
    """Custom operators take a flat list: the signal beside the gate, then each direction."""
    middle = 1 + len(Direction._fields)
    return inputs[0], Direction(*inputs[1:middle]), Direction(*inputs[middle:])
