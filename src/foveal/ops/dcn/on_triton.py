"""DCNv3 on GPUs. A program takes a block of (pixel, group) items with all of their channels."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from foveal.ops.dcn.window import Window

ITEMS = 32

# Triton would compile again whenever one of these became 1 or a multiple of 16.
_VARYING = ["items", "height", "width", "rows", "columns"]


def forward(inputs: list[Tensor], window: Window, scale: float) -> Tensor:
    value, offset, mask = (tensor.contiguous() for tensor in inputs)
    output = value.new_empty(*mask.shape[:3], value.shape[3])
    programs, sizes, fixed = _describe(value, mask, window)
    forward_kernel[programs](value, offset, mask, output, scale, *sizes, **fixed)
    return output


def backward(inputs: list[Tensor], doutput: Tensor, window: Window, scale: float) -> list[Tensor]:
    """Run the backward kernel. In deterministic mode its atomic sums are integers, so exact."""
    value, offset, mask = (tensor.contiguous() for tensor in inputs)
    exact = torch.are_deterministic_algorithms_enabled()
    unit = _fixed_point_unit(doutput, mask) if exact else value.new_ones((), dtype=torch.float32)
    dvalue = torch.zeros_like(value, dtype=torch.int64 if exact else torch.float32)
    doffset, dmask = torch.empty_like(offset), torch.empty_like(mask)
    programs, sizes, fixed = _describe(value, mask, window)
    backward_kernel[programs](
        value,
        offset,
        mask,
        doutput.contiguous(),
        unit,
        dvalue,
        doffset,
        dmask,
        scale,
        *sizes,
        **fixed,
    )
    return [dvalue * unit if exact else dvalue, doffset, dmask]


def _fixed_point_unit(doutput: Tensor, mask: Tensor) -> Tensor:
    """Choose the fixed-point unit: as precise as float32, yet no sum can overflow 63 bits."""
    most_terms = mask[0].numel()
    largest_term = doutput.abs().max().float() * mask.abs().max().float()
    return (largest_term * (most_terms * 2.0**-61)).clamp(min=torch.finfo(torch.float32).tiny)


def constants(window: Window, group_channels: int) -> dict[str, Any]:
    lanes = triton.next_power_of_2(group_channels)
    return {"WINDOW": window, "ITEMS": ITEMS, "LANES": lanes}


def _describe(value: Tensor, mask: Tensor, window: Window) -> tuple[Any, Any, dict[str, Any]]:
    items, group_channels = mask.numel() // window.point_count(), value.shape[3] // window.groups
    sizes = (items, *value.shape[1:3], *mask.shape[1:3], group_channels)
    return (triton.cdiv(items, ITEMS),), sizes, constants(window, group_channels)


@triton.jit
def _locate(
    offset: tl.tensor,
    item: tl.tensor,
    is_real: tl.tensor,
    point: tl.tensor,
    scale: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    WINDOW: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """A point's index and its position, as `Window.points` defines it."""
    points: tl.constexpr = WINDOW.height * WINDOW.width - WINDOW.remove_center
    centre_y: tl.constexpr = WINDOW.dilation_y * (WINDOW.height - 1) // 2
    centre_x: tl.constexpr = WINDOW.dilation_x * (WINDOW.width - 1) // 2
    at, pixel = item * points + point, item // WINDOW.groups
    cell = point + tl.where(point >= points // 2, WINDOW.remove_center, 0)
    left = pixel % columns * WINDOW.stride_x + centre_x - WINDOW.padding_x
    top = pixel // columns % rows * WINDOW.stride_y + centre_y - WINDOW.padding_y
    x = left.to(tl.float32) + scale * (cell // WINDOW.height * WINDOW.dilation_x - centre_x)
    y = top.to(tl.float32) + scale * (cell % WINDOW.height * WINDOW.dilation_y - centre_y)
    x += scale * tl.load(offset + 2 * at, is_real, 0.0).to(tl.float32)
    y += scale * tl.load(offset + 2 * at + 1, is_real, 0.0).to(tl.float32)
    return at, x, y


@triton.jit
def _corner(
    x: tl.tensor,
    y: tl.tensor,
    right: tl.tensor,
    lower: tl.tensor,
    item: tl.tensor,
    is_real: tl.tensor,
    area: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    channels: tl.tensor,
    GROUPS: tl.constexpr,
    LANES: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """One neighbour's addresses, which of them may be touched, and its two bilinear factors."""
    is_near = is_real & (x > -1) & (y > -1) & (x < width) & (y < height)
    column = tl.where(is_near, tl.floor(x), 0.0).to(tl.int64) + right
    row = tl.where(is_near, tl.floor(y), 0.0).to(tl.int64) + lower
    is_inside = is_near & (column >= 0) & (row >= 0) & (column < width) & (row < height)
    pixel = (item // GROUPS // area * height + row) * width + column
    lane = tl.arange(0, LANES)[None, :]
    addresses = ((pixel * GROUPS + item % GROUPS) * channels)[:, None] + lane
    across = tl.where(right == 1, x - tl.floor(x), 1 - (x - tl.floor(x)))
    down = tl.where(lower == 1, y - tl.floor(y), 1 - (y - tl.floor(y)))
    return addresses, is_inside[:, None] & (lane < channels), across, down


@triton.jit(do_not_specialize=_VARYING)
def forward_kernel(
    value: tl.tensor,
    offset: tl.tensor,
    mask: tl.tensor,
    output: tl.tensor,
    scale: tl.tensor,
    items: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    channels: tl.tensor,
    WINDOW: tl.constexpr,
    ITEMS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    item = tl.program_id(0).to(tl.int64) * ITEMS + tl.arange(0, ITEMS)
    is_real, lane = item < items, tl.arange(0, LANES)[None, :]
    result = tl.zeros((ITEMS, LANES), tl.float32)
    for point in range(WINDOW.height * WINDOW.width - WINDOW.remove_center):
        at, x, y = _locate(offset, item, is_real, point, scale, rows, columns, WINDOW)
        weight = tl.load(mask + at, is_real, 0.0).to(tl.float32)
        for corner in tl.static_range(4):
            addresses, is_inside, across, down = _corner(
                x, y, corner % 2, corner // 2, item, is_real, rows * columns,
                height, width, channels, WINDOW.groups, LANES,
            )  # fmt: skip
            samples = tl.load(value + addresses, is_inside, 0.0).to(tl.float32)
            result += (weight * across * down)[:, None] * samples
    tl.store(output + item[:, None] * channels + lane, result, is_real[:, None] & (lane < channels))


@triton.jit(do_not_specialize=_VARYING)
def backward_kernel(
    value: tl.tensor,
    offset: tl.tensor,
    mask: tl.tensor,
    doutput: tl.tensor,
    unit: tl.tensor,
    dvalue: tl.tensor,
    doffset: tl.tensor,
    dmask: tl.tensor,
    scale: tl.tensor,
    items: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    channels: tl.tensor,
    WINDOW: tl.constexpr,
    ITEMS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    item = tl.program_id(0).to(tl.int64) * ITEMS + tl.arange(0, ITEMS)
    is_real, lane = item < items, tl.arange(0, LANES)[None, :]
    is_own = is_real[:, None] & (lane < channels)
    dresult = tl.load(doutput + item[:, None] * channels + lane, is_own, 0.0).to(tl.float32)
    in_units = dresult / tl.load(unit)
    for point in range(WINDOW.height * WINDOW.width - WINDOW.remove_center):
        at, x, y = _locate(offset, item, is_real, point, scale, rows, columns, WINDOW)
        weight = tl.load(mask + at, is_real, 0.0).to(tl.float32)
        dweight = tl.zeros((ITEMS,), tl.float32)
        dx, dy = tl.zeros((ITEMS,), tl.float32), tl.zeros((ITEMS,), tl.float32)
        for corner in tl.static_range(4):
            addresses, is_inside, across, down = _corner(
                x, y, corner % 2, corner // 2, item, is_real, rows * columns,
                height, width, channels, WINDOW.groups, LANES,
            )  # fmt: skip
            share = (weight * across * down)[:, None] * in_units
            tl.atomic_add(
                dvalue + addresses, share.to(dvalue.dtype.element_ty), is_inside, "relaxed"
            )
            match = tl.sum(tl.load(value + addresses, is_inside, 0.0).to(tl.float32) * dresult, 1)
            dweight += across * down * match
            dx += (2 * (corner % 2) - 1) * down * match
            dy += (2 * (corner // 2) - 1) * across * match
        tl.store(dmask + at, dweight, is_real)
        tl.store(doffset + 2 * at, scale * weight * dx, is_real)
        tl.store(doffset + 2 * at + 1, scale * weight * dy, is_real)
