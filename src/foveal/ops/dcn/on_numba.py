"""DCNv3 on the CPU. A group's channels are one vector, and a task is one group of one sample."""

import math
from functools import cache
from typing import Any

import numba
import torch
from torch import Tensor

from foveal.ops.backends import working_dtype
from foveal.ops.dcn.window import Window
from foveal.ops.lanes import add_to, load, store, total, zeros
from foveal.ops.threads import run_tasks


def forward(inputs: list[Tensor], window: Window, scale: float) -> Tensor:
    kernels, tasks, arguments = _prepare(inputs, window, scale)
    value, _, mask = arguments[-3:]
    output = value.new_empty(*mask.shape[:3], value.shape[3])
    run_tasks(kernels[0], tasks, *arguments, output)
    return output  # type: ignore[no-any-return]


def backward(inputs: list[Tensor], doutput: Tensor, window: Window, scale: float) -> list[Tensor]:
    kernels, tasks, arguments = _prepare(inputs, window, scale)
    value, offset, mask = arguments[-3:]
    gradients = [torch.zeros_like(value), torch.empty_like(offset), torch.empty_like(mask)]
    run_tasks(kernels[1], tasks, *arguments, doutput.to(value.dtype).contiguous(), *gradients)
    return gradients


def _prepare(inputs: list[Tensor], window: Window, scale: float) -> tuple[Any, int, list[Any]]:
    value, offset, mask = (tensor.to(working_dtype(inputs[0])).contiguous() for tensor in inputs)
    sizes = (*value.shape[1:3], *mask.shape[1:3], window.groups, window.stride_y, window.stride_x)
    grid = torch.tensor(window.points(scale), dtype=value.dtype)
    arguments = [sizes, scale, grid, value, offset, mask]
    return _kernels(value.shape[3] // window.groups), len(value) * window.groups, arguments


@numba.njit(inline="always")
def _own_groups(start: int, stop: int, sample: int, groups: int) -> Any:
    """This thread's groups of a sample. Taking them together reads each cache line once."""
    return range(max(start - sample * groups, 0), min(stop - sample * groups, groups))


@cache
def _kernels(lanes: int) -> tuple[Any, Any]:
    """Compiled, and cached on disk, for each number of channels in a group."""

    def forward(
        start: int, stop: int, sizes: Any, scale: float, grid: Any,
        value: Any, offset: Any, mask: Any, output: Any,
    ) -> None:  # fmt: skip
        height, width, rows, columns, groups, stride_y, stride_x = sizes
        real, points = value.dtype.type, len(grid) // 2
        area, beside, below = rows * columns, groups * lanes, width * groups * lanes
        for pixel in range(start // groups * area, -(-stop // groups) * area):
            sample, row, column = pixel // area, pixel % area // columns, pixel % columns
            for group in _own_groups(start, stop, sample, groups):
                item = pixel * groups + group
                result = zeros(value, lanes)
                for point in range(points):
                    at = item * points + point
                    x = real(column * stride_x) + grid[2 * point] + real(scale) * offset[2 * at]
                    y = (
                        real(row * stride_y)
                        + grid[2 * point + 1]
                        + real(scale) * offset[2 * at + 1]
                    )
                    if not (-1 < x < real(width) and -1 < y < real(height)):
                        result += (x - x) * (y - y) * mask[at]  # Zero, unless one is not finite.
                        continue
                    left, top = math.floor(x), math.floor(y)
                    across, down = x - real(left), y - real(top)
                    corner = (((sample * height + top) * width + left) * groups + group) * lanes
                    a = b = c = d = zeros(value, lanes)
                    if top >= 0 and left >= 0:
                        a = load(value, corner, lanes)
                    if top >= 0 and left + 1 < width:
                        b = load(value, corner + beside, lanes)
                    if top + 1 < height and left >= 0:
                        c = load(value, corner + below, lanes)
                    if top + 1 < height and left + 1 < width:
                        d = load(value, corner + below + beside, lanes)
                    upper, lower = a + (b - a) * across, c + (d - c) * across
                    result += (upper + (lower - upper) * down) * mask[at]
                store(output, item * lanes, result)

    def backward(
        start: int, stop: int, sizes: Any, scale: float, grid: Any,
        value: Any, offset: Any, mask: Any, doutput: Any, dvalue: Any, doffset: Any, dmask: Any,
    ) -> None:  # fmt: skip
        height, width, rows, columns, groups, stride_y, stride_x = sizes
        real, points = value.dtype.type, len(grid) // 2
        area, beside, below = rows * columns, groups * lanes, width * groups * lanes
        for pixel in range(start // groups * area, -(-stop // groups) * area):
            sample, row, column = pixel // area, pixel % area // columns, pixel % columns
            for group in _own_groups(start, stop, sample, groups):
                item = pixel * groups + group
                dresult = load(doutput, item * lanes, lanes)
                for point in range(points):
                    at = item * points + point
                    x = real(column * stride_x) + grid[2 * point] + real(scale) * offset[2 * at]
                    y = (
                        real(row * stride_y)
                        + grid[2 * point + 1]
                        + real(scale) * offset[2 * at + 1]
                    )
                    if not (-1 < x < real(width) and -1 < y < real(height)):
                        dmask[at] = doffset[2 * at] = doffset[2 * at + 1] = (x - x) * (y - y)
                        continue
                    left, top = math.floor(x), math.floor(y)
                    across, down = x - real(left), y - real(top)
                    corner = (((sample * height + top) * width + left) * groups + group) * lanes
                    dlower = dresult * (mask[at] * down)
                    dupper = dresult * mask[at] - dlower
                    a = b = c = d = zeros(value, lanes)
                    if top >= 0 and left >= 0:
                        a = load(value, corner, lanes)
                        add_to(dvalue, corner, dupper - dupper * across)
                    if top >= 0 and left + 1 < width:
                        b = load(value, corner + beside, lanes)
                        add_to(dvalue, corner + beside, dupper * across)
                    if top + 1 < height and left >= 0:
                        c = load(value, corner + below, lanes)
                        add_to(dvalue, corner + below, dlower - dlower * across)
                    if top + 1 < height and left + 1 < width:
                        d = load(value, corner + below + beside, lanes)
                        add_to(dvalue, corner + below + beside, dlower * across)
                    upper, lower = a + (b - a) * across, c + (d - c) * across
                    dmask[at] = total(dresult * (upper + (lower - upper) * down))
                    doffset[2 * at] = real(scale) * total(dupper * (b - a) + dlower * (d - c))
                    doffset[2 * at + 1] = real(scale) * mask[at] * total(dresult * (lower - upper))

    # Numba names compiled code after the function, and would mix up the cached forms.
    for kernel in (forward, backward):
        kernel.__qualname__ += f"_{lanes}"
    compiled = numba.njit(nogil=True, cache=True, error_model="numpy")
    return compiled(forward), compiled(backward)
