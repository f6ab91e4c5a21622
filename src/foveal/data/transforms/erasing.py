"""Random erasing (Zhong et al., 2020). The loader draws the boxes and the device fills them."""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from foveal.data.config import EraseFill, ImageSize, as_shape
from foveal.rng import Keys, uniforms

_AREAS = (0.02, 1 / 3)
_NARROWEST = 0.3
_ATTEMPTS = 10


def draw_erasures(keys: Keys, size: ImageSize, chance: float, count: int) -> NDArray[np.int64]:
    """Draws `count` boxes (top, left, bottom, right) per image; empty if it is not erased."""
    shape = as_shape(size)
    draws = uniforms(keys, "erase boxes", 4 * count * _ATTEMPTS).reshape(-1, count, _ATTEMPTS, 4)
    area = math.prod(shape) * (_AREAS[0] + (_AREAS[1] - _AREAS[0]) * draws[..., 0]) / count
    aspect = np.exp(math.log(_NARROWEST) * (1 - 2 * draws[..., 1]))
    sides = np.sqrt(np.stack([area * aspect, area / aspect], -1)).round()
    corners = np.floor(draws[..., 2:] * (shape - sides + 1))
    fits = (sides < shape).all(-1) & (uniforms(keys, "erase", 1)[:, :, None] < chance)
    boxes = np.concatenate([corners, corners + sides], -1) * fits[..., None]
    first_fit = fits.argmax(-1)[:, :, None, None]
    return np.take_along_axis(boxes, first_fit, 2)[:, :, 0].astype(np.int64)


def inside(boxes: Tensor, height: int, width: int) -> Tensor:
    """Turns boxes of shape (n, 4) into a mask of shape (n, 1, height, width)."""
    top, left, bottom, right = boxes[:, :, None, None, None].unbind(1)
    rows = torch.arange(height, device=boxes.device)[:, None]
    columns = torch.arange(width, device=boxes.device)
    return ((top <= rows) & (rows < bottom)) & ((left <= columns) & (columns < right))


def erase(images: Tensor, boxes: Tensor, fill: EraseFill) -> Tensor:
    """Fills the boxes of normalised images, in place."""
    if images.device.type == "cpu":
        # On the CPU, reading the boxes needs no sync, and noise for whole images is costly.
        for image, own in zip(images[:, None], boxes.tolist(), strict=True):
            for top, left, bottom, right in (box for box in own if any(box)):
                patch = image[:, :, top:bottom, left:right]
                patch.copy_(_filling(patch, fill))
        return images
    for box in boxes.unbind(1):
        torch.where(inside(box, *images.shape[2:]), _filling(images, fill), images, out=images)
    return images


def _filling(images: Tensor, fill: EraseFill) -> Tensor:
    shape = images.shape if fill == "noise" else (*images.shape[:2], 1, 1)
    return (torch.zeros if fill == "mean" else torch.randn)(shape, device=images.device)
