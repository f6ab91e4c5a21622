"""Moves each side of a box to the edge that the fine cells along it see.

A cell at an object's centre knows which object is meant, but those on its outline know better
where that ends (Qiu et al., BorderDet, 2020).
"""

import torch
from torch import Tensor

_POINTS_ALONG, _REACH = 5, 0.1
"""The reach across a side is a fraction of the box."""


def snap_to_edges(boxes: Tensor, edges: Tensor, stride: int) -> Tensor:
    """`edges` holds each cell's offset to each of the four sides, and then how sure it is of it."""
    boxes, (height, width) = boxes.unflatten(2, (2, 2)), edges.shape[2:]
    guesses = boxes.detach()
    extents = guesses[:, :, 1:] - guesses[:, :, :1]
    reach = (_REACH * extents).clamp(min=stride / 2)[..., None, None]
    # The axes: image, box, near or far side, x or y, and the points across and along the side.
    steps = torch.arange(_POINTS_ALONG, device=boxes.device)
    across = guesses[..., None, None] + reach * (steps[:3, None] - 1)
    along = (guesses[:, :, :1, :, None] + extents[..., None] * (steps + 0.5) / _POINTS_ALONG).flip(
        3
    )
    across, along = (across / stride).floor(), (along[..., None, :] / stride).floor()
    lengths = boxes.new_tensor([width, height])[:, None, None]
    is_inside = (across >= 0) & (across < lengths) & (along >= 0) & (along < lengths.flip(0))
    jumps = boxes.new_tensor([1, width])[:, None, None]
    planes = height * width * torch.arange(4, device=boxes.device).view(2, 2, 1, 1)
    cells = planes + ((across * jumps + along * jumps.flip(0)) * is_inside).long()
    offsets, logits = (
        each.flatten(1).gather(1, cells.flatten(1)).view_as(cells)
        for each in edges.float().chunk(2, 1)
    )
    places = (across + 0.5 + offsets) * stride
    logits = logits - ((places.detach() - guesses[..., None, None]) / reach).square()
    # The box's own guess takes part with a logit of 0, so a side outside the image stays.
    weights = logits.clamp(max=20).exp() * is_inside
    snapped = (boxes + (weights * places).sum((4, 5))) / (1 + weights.sum((4, 5)))
    # The sides of a tiny box may have crossed.
    return torch.cat([snapped.amin(2), snapped.amax(2)], 2)
