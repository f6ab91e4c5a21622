"""A heat map by occlusion (Zeiler and Fergus, 2014), which needs nothing but a model's outputs.

Gradients would be quicker, but those of a ViT say little about what happens when a part is hidden.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

# Each scale's windows along a side, and their share of it. A robust model only misses large ones.
_SCALES = ((6, 0.45), (7, 0.25))
_CELLS, _REACH = 14, 0.3


def heat_map(effect: Callable[[Tensor], Tensor], image: Tensor, batch_size: int) -> Tensor:
    """For each pixel, from 0 to 1, the mean effect of the windows that hide it.

    Args:
        effect: How much worse each of some partly hidden images supports the answer.
        image: Normalised, of shape (1, 3, height, width), so that 0 is the mean colour.
    """
    height, width = image.shape[2:]
    heat = torch.zeros(height, width)
    for count, share in _SCALES:
        down, across = (_windows(side, count, share) for side in (height, width))
        masks = (down[:, None, :, None] & across[None, :, None, :]).flatten(0, 1)
        parts = (image * ~part[:, None].to(image.device) for part in masks.split(batch_size))
        effects = torch.cat([effect(part).cpu() for part in parts]).view(count, count)
        hidden = down.sum(0)[:, None] * across.sum(0)
        heat += down.float().T @ effects @ across.float() / hidden.clamp(min=1)
    coarse = functional.adaptive_avg_pool2d(heat[None, None], _CELLS)
    heat = functional.interpolate(coarse, (height, width), mode="bilinear")[0, 0]
    heat = (heat - heat.min().clamp(min=0)).clamp(min=0)
    return heat / heat.max().clamp(min=1e-12)


def _windows(side: int, count: int, share: float) -> Tensor:
    """A row of flags for each. The outer ones reach over the edge, so that it is hidden too."""
    centres = torch.linspace(_REACH * share, 1 - _REACH * share, count)
    return ((torch.arange(side) + 0.5) / side - centres[:, None]).abs() <= share / 2
