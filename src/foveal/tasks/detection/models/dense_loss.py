"""The light head's loss. It is a sum for each image.

Each object belongs to the level that suits its size, where the cells near its centre learn its box
with Gaussian weights (Liu et al., TTFNet, 2020). Their confidence learns that weight times the IoU
of their box, by the quality focal loss (Li et al., 2020).
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional
from torchvision.ops import generalized_box_iou_loss

STRIDES = (8, 16, 32)

_CELLS_ACROSS = 5
"""Of an object, on its level."""
_SPREAD, _LEAST_SPREAD, _MOST_SPREAD, _REACH = 0.2, 0.5, 1.25, 3
"""The Gaussian's, as a fraction of the object's sides, and then in cells."""
_FAINTEST, _BOX_WEIGHT, _ROUGH_WEIGHT = 0.05, 2.0, 0.5


def dense_loss(
    logits: Tensor, boxes: Tensor, rough: Tensor, targets: Tensor, shape: Sequence[int]
) -> Tensor:
    """`targets` are rows of x0, y0, x1, y1 and the class, which is -1 in padding."""
    cells, nearness = _assign(targets, shape, logits.shape[1])
    truth = targets[:, :, None, :4].expand(*cells.shape, 4)
    found, first = (
        each.gather(1, cells.flatten(1)[..., None].expand(-1, -1, 4)).view_as(truth)
        for each in (boxes, rough)
    )
    errors = [generalized_box_iou_loss(each, truth) for each in (found, first)]
    # Large objects have more cells, and should count for more, but not by as much.
    weights = nearness * (4 / nearness.sum(2, keepdim=True).clamp(min=1)).sqrt()
    box_loss = (weights * (errors[0] + _ROUGH_WEIGHT * errors[1])).sum((1, 2))

    places = cells * logits.shape[2] + targets[..., 4:].long().clamp(min=0)
    logits, quality = logits.flatten(1), nearness * _iou(found.detach(), truth)
    wanted = torch.zeros_like(logits).scatter_reduce(
        1, places.flatten(1), quality.flatten(1), "amax"
    )
    entropy = functional.binary_cross_entropy_with_logits(logits, wanted, reduction="none")
    losses: Tensor = (entropy * (logits.sigmoid() - wanted).square()).sum(
        1
    ) + _BOX_WEIGHT * box_loss
    return losses


def _assign(targets: Tensor, shape: Sequence[int], count: int) -> tuple[Tensor, Tensor]:
    """The cells around each object's centre, and their weights: 0 where another is nearer."""
    centres, sides = (
        (targets[..., :2] + targets[..., 2:4]) / 2,
        targets[..., 2:4] - targets[..., :2],
    )
    ideal = sides.prod(2, keepdim=True).sqrt() / _CELLS_ACROSS
    strides = ideal.log2().round().exp2().clamp(STRIDES[0], STRIDES[-1])
    height, width = shape
    firsts = sum((strides > stride) * (height * width // stride**2) for stride in STRIDES)
    steps = torch.arange(-_REACH, _REACH + 1, device=targets.device)

    def along(axis: int, length: int) -> tuple[Tensor, Tensor]:
        centre, side = centres[..., axis, None] / strides, sides[..., axis, None] / strides
        places, spread = centre.floor() + steps, (_SPREAD * side).clamp(_LEAST_SPREAD, _MOST_SPREAD)
        is_inside = (places >= 0) & (places < length / strides)
        return places * is_inside, is_inside * (
            -(((places + 0.5 - centre) / spread) ** 2) / 2
        ).exp()

    (columns, across), (rows, down) = along(0, width), along(1, height)
    cells = firsts + ((rows * width / strides)[..., None] + columns[..., None, :]).flatten(2).long()
    nearness = (down[..., None] * across[..., None, :]).flatten(2) * (targets[..., 4:] >= 0)
    nearness = nearness / nearness.amax(2, keepdim=True).clamp(min=1e-9)
    nearest = nearness.new_zeros(len(targets), count)
    nearest = nearest.scatter_reduce(1, cells.flatten(1), nearness.flatten(1), "amax")
    is_own = nearness == nearest.gather(1, cells.flatten(1)).view_as(nearness)
    return cells, nearness * (is_own & (nearness > _FAINTEST))


def _iou(first: Tensor, second: Tensor) -> Tensor:
    """Of pairs. torchvision compares only all with all."""
    low, high = first[..., :2].maximum(second[..., :2]), first[..., 2:].minimum(second[..., 2:])
    shared = (high - low).clamp(min=0).prod(-1)
    areas = ((each[..., 2:] - each[..., :2]).prod(-1) for each in (first, second))
    return shared / (sum(areas) - shared)
