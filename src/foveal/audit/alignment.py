"""Compares two thumbnails after laying one over the other, which undoes a slight crop."""

import torch
from torch import Tensor
from torch.nn import functional
from torchvision.transforms.v2.functional import gaussian_blur

# From coarse to fine: the side, the steps, and the correlation that a pair needs to go on.
_LEVELS = ((8, 4, 0.7), (16, 4, 0.75), (32, 4, 0.85))
_MOST_ZOOM, _MOST_SHIFT = 1.4, 0.35
_MOST_TINT = 40
_LUMA = torch.tensor([0.299, 0.587, 0.114])[:, None, None]
_EPSILON = 1e-6


def aligned_similarity(first: Tensor, second: Tensor) -> Tensor:
    """The correlation of each pair's detail, or 0 if it cannot be aligned or differs in colour.

    A scale and a shift along each axis are fitted by Gauss-Newton steps (Lucas and Kanade, 1981).
    Broad shading is left out of the result, since all images of a kind may share it.

    Args:
        first, second: uint8 of shape (pairs, 3, side, side).
    """
    similarity, alive = torch.zeros(len(first)), torch.arange(len(first))
    warp = torch.tensor([1.0, 1.0, 0.0, 0.0]).repeat(len(first), 1)
    first, second = first.float(), second.float()
    for side, steps, least in _LEVELS:
        moving, fixed = (_resized(_grey(images[alive]), side) for images in (first, second))
        for _ in range(steps):
            warp = _refined(warp, moving, fixed)
        is_alike = _correlation(*_warped(moving, warp), fixed) >= least
        alive, warp = alive[is_alike], warp[is_alike]
        if not len(alive):
            return similarity
    moved, overlap = _warped(first[alive], warp)
    # Outside the overlap both get the same pixels, so that its border is no detail of one alone.
    moved = torch.lerp(second[alive], moved, overlap)
    difference = _resized(moved - second[alive], _LEVELS[0][0])
    is_same_colour = (difference - _grey(difference)).abs().amax((1, 2, 3)) <= _MOST_TINT
    details = _correlation(_detail(moved), overlap, _detail(second[alive]))
    similarity[alive] = details * is_same_colour
    return similarity


def _refined(warp: Tensor, moving: Tensor, fixed: Tensor) -> Tensor:
    moved, overlap = _warped(moving, warp)
    moved, fixed = _standardized(moved, overlap), _standardized(fixed, overlap)
    side = fixed.shape[-1]
    down, across = torch.gradient((moved + fixed) / 2, spacing=2 / side, dim=(2, 3))
    places = (2 * torch.arange(side) + 1) / side - 1
    slopes = torch.cat([across * places, down * places[:, None], across, down], 1)
    jacobian, residual = (slopes * overlap).flatten(2), (fixed - moved).flatten(1)[..., None]
    curvature = jacobian @ jacobian.mT + 0.01 * torch.eye(4)
    zoom, shift = torch.linalg.solve(curvature, jacobian @ residual)[..., 0].chunk(2, 1)
    scale, offset = warp.chunk(2, 1)
    return torch.cat(
        [
            (scale * (1 + zoom)).clamp(1 / _MOST_ZOOM, _MOST_ZOOM),
            (offset + scale * shift).clamp(-_MOST_SHIFT, _MOST_SHIFT),
        ],
        1,
    )


def _warped(images: Tensor, warp: Tensor) -> tuple[Tensor, Tensor]:
    """The images, and 1 where the warp stays inside them."""
    theta = torch.cat([warp[:, :2].diag_embed(), warp[:, 2:, None]], 2)
    grid = functional.affine_grid(theta, [*images.shape], align_corners=False)
    moved = functional.grid_sample(images, grid, padding_mode="border", align_corners=False)
    return moved, (grid.abs().amax(3) <= 1)[:, None].float()


def _correlation(moved: Tensor, overlap: Tensor, fixed: Tensor) -> Tensor:
    product = _standardized(moved, overlap) * _standardized(fixed, overlap)
    return (product * overlap).sum((1, 2, 3))


def _standardized(images: Tensor, overlap: Tensor) -> Tensor:
    """With a mean of 0 and a norm of 1 within the overlap."""
    mean = (images * overlap).sum((2, 3), keepdim=True) / overlap.sum((2, 3), keepdim=True)
    centred = images - mean
    return centred / ((centred.square() * overlap).sum((1, 2, 3), keepdim=True) + _EPSILON).sqrt()


def _grey(images: Tensor) -> Tensor:
    return (images * _LUMA).sum(1, keepdim=True)


def _resized(images: Tensor, side: int) -> Tensor:
    resized: Tensor = functional.interpolate(images, side, mode="bilinear", antialias=True)
    return resized


def _detail(images: Tensor) -> Tensor:
    """A band-pass. The finest detail does not survive resizing and compression."""
    fine: Tensor = gaussian_blur(_grey(images), [5, 5], [0.8, 0.8])
    broad: Tensor = gaussian_blur(fine, [9, 9], [2.0, 2.0])
    return fine - broad
