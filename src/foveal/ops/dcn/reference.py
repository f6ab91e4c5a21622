"""DCNv3 in plain PyTorch: the definition, also used for MPS, export and second derivatives."""

import torch
from torch import Tensor

from foveal.ops.backends import working_dtype
from foveal.ops.dcn.window import Window


def deform(inputs: list[Tensor], window: Window, scale: float) -> Tensor:
    """Sample with gather, because grid_sample's gradient at pixel centres depends on rounding."""
    value, offset, mask = inputs
    given, working, device = value.dtype, working_dtype(value), value.device
    (_, height, width, channels), (rows, columns) = value.shape, mask.shape[1:3]
    groups, points = window.groups, window.point_count()
    # Everything becomes (batch, group, row, column, point).
    mask = mask.to(working).unflatten(3, (groups, points)).permute(0, 3, 1, 2, 4)
    offset = offset.to(working).unflatten(3, (groups, points, 2)).permute(0, 3, 1, 2, 4, 5)
    pixels = (
        value.to(working).flatten(1, 2).unflatten(2, (groups, channels // groups)).transpose(1, 2)
    )

    grid = torch.tensor(window.points(scale), dtype=working, device=device)
    lefts = torch.arange(columns, device=device)[:, None] * window.stride_x + grid[:, 0]
    tops = torch.arange(rows, device=device)[:, None, None] * window.stride_y + grid[:, 1]
    x, y = lefts + scale * offset[..., 0], tops + scale * offset[..., 1]
    is_near = (x > -1) & (y > -1) & (x < width) & (y < height)
    left, top = x.detach().floor(), y.detach().floor()

    corners = []
    for column, across in ((left, 1 - (x - left)), (left + 1, x - left)):
        for row, down in ((top, 1 - (y - top)), (top + 1, y - top)):
            is_inside = is_near & (column >= 0) & (row >= 0) & (column < width) & (row < height)
            index = row.where(is_inside, 0).long() * width + column.where(is_inside, 0).long()
            index = index.flatten(2)[..., None].expand(-1, -1, -1, pixels.shape[3])
            samples = pixels.gather(2, index).unflatten(2, (rows, columns, points))
            samples = samples.where(is_inside[..., None], 0)
            corners.append(((mask * across * down)[..., None] * samples).sum(4))
    return torch.stack(corners).sum(0).permute(0, 2, 3, 1, 4).flatten(3).to(given)
