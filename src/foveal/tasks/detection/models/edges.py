"""Moves each side of a box to the edge that the fine cells along it see.

A cell at an object's centre knows which object is meant, but those on its outline know better
where that ends (Qiu et al., BorderDet, 2020).
"""

import torch
from torch import Tensor

_POINTS_ALONG, _REACH = 5, 0.1
"""The reach across a side is a fraction of the box."""
_LARGEST_LOGIT = 30


def snap_to_edges(boxes: Tensor, edges: Tensor, stride: int) -> Tensor:
    """`edges` holds each cell's offset to each of the four sides, and then how sure it is of it."""
    # The axes: image, near or far side, x or y, the points across and along that side, and box.
    # With the boxes last, a CPU vectorises all of it.
    sides, (height, width) = boxes.mT.contiguous().unflatten(1, (2, 2)), edges.shape[2:]
    guesses = sides.detach()[:, :, :, None, None] / stride
    extents = guesses[:, 1:] - guesses[:, :1]
    reach, steps = (
        (_REACH * extents).clamp(min=0.5),
        torch.arange(_POINTS_ALONG, device=boxes.device),
    )
    across = (guesses + reach * (steps[:3, None, None] - 1)).floor()
    along = (guesses[:, :1] + extents * (steps[:, None] + 0.5) / _POINTS_ALONG).floor().flip(2)
    lengths, jumps = boxes.new_tensor([[width, height], [1, width]]).view(2, 2, 1, 1, 1)
    planes = height * width * torch.arange(4, device=boxes.device).view(2, 2, 1, 1, 1)

    def inside(places: Tensor, length: Tensor) -> Tensor:
        return places.clamp(min=0).minimum(length - 1)

    first, second = inside(across, lengths), inside(along, lengths.flip(0))
    cells = (planes + (first * jumps).long()) + (second * jumps.flip(0)).long()
    offsets, logits = (
        each.flatten(1).gather(1, cells.flatten(1)).view_as(cells)
        for each in edges.float().chunk(2, 1)
    )
    shifts = across + 0.5 + offsets - guesses
    weights = (
        (logits - (shifts.detach() / reach).square()).clamp(-_LARGEST_LOGIT, _LARGEST_LOGIT).exp()
    )
    weights = weights * (first == across).float() * (second == along).float()
    # The box's own guess takes part with a weight of 1, so a side outside the image stays.
    total, moved = weights.sum((3, 4)), (weights * shifts).sum((3, 4))
    snapped = (sides + total * sides.detach() + stride * moved) / (1 + total)
    # The sides of a tiny box may have crossed.
    return torch.cat(
        [snapped[:, 0].minimum(snapped[:, 1]), snapped[:, 0].maximum(snapped[:, 1])], 1
    ).mT
