"""DCNv3 on the CPU. A group's channels are one vector, and a task is one group of one sample.

Each task copies its map into the middle of a border of zeros, and points outside the map are
moved onto that border. So no sample needs a branch, and all of them stay in the cache.
"""

from functools import cache
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from foveal.ops.backends import working_dtype
from foveal.ops.dcn.window import Window
from foveal.ops.simd import add_to, get, load, put, store, total, zeros
from foveal.ops.threads import run_tasks

BORDER = 2


def forward(inputs: list[Tensor], window: Window, scale: float) -> Tensor:
    kernels, tasks, arguments = _prepare(inputs, window, scale)
    value, _, mask = arguments[-3:]
    output: Tensor = value.new_empty(*mask.shape[:3], value.shape[3])
    run_tasks(kernels[0], tasks, *arguments, output)
    return output


def backward(inputs: list[Tensor], doutput: Tensor, window: Window, scale: float) -> list[Tensor]:
    kernels, tasks, arguments = _prepare(inputs, window, scale)
    gradients = [torch.empty_like(tensor) for tensor in arguments[-3:]]
    run_tasks(
        kernels[1], tasks, *arguments, doutput.to(gradients[0].dtype).contiguous(), *gradients
    )
    return gradients


def _prepare(inputs: list[Tensor], window: Window, scale: float) -> tuple[Any, int, list[Any]]:
    value, offset, mask = (tensor.to(working_dtype(inputs[0])).contiguous() for tensor in inputs)
    sizes = (*value.shape[1:3], *mask.shape[1:3], window.groups, window.stride_y, window.stride_x)
    grid = np.array(window.points(scale), f"f{value.element_size()}").ravel()
    arguments = [sizes, grid.dtype.type(scale), grid, value, offset, mask]
    return _kernels(value.shape[3] // window.groups), len(value) * window.groups, arguments


@numba.njit(inline="always")
def _aligned_zeros(size: int, dtype: Any) -> Any:
    """Allocate zeros at a 64-byte boundary, as a vector across two cache lines costs two reads."""
    spare = np.zeros(size + 16, dtype)
    return spare[-np.intp(spare.ctypes.data) % 64 // spare.itemsize :]


@numba.njit(inline="always")
def _split(coordinate: Any, size: Any) -> tuple[Any, Any]:
    """Split a coordinate into its pixel on the bordered map and the fraction towards the next.

    A non-finite coordinate lands on the border too, and its NaN propagates through the fraction.
    """
    whole, outside = np.floor(coordinate), type(coordinate)(-BORDER)
    return np.intp(min(whole, size) if coordinate > -1 else outside) + BORDER, coordinate - whole


@cache
def _kernels(lanes: int) -> tuple[Any, Any]:
    """Compile the kernels for `lanes` channels per group. Numba caches them on disk."""

    def forward(
        start: int, stop: int, sizes: Any, scale: Any, grid: Any,
        value: Any, offset: Any, mask: Any, output: Any,
    ) -> None:  # fmt: skip
        height, width, rows, columns, groups, stride_y, stride_x = sizes
        real, points, below = value.dtype.type, len(grid) // 2, (width + 2 * BORDER) * lanes
        bordered = _aligned_zeros((height + 2 * BORDER) * below, value.dtype)
        for task in range(start, stop):
            sample, group = divmod(task, groups)
            for row in range(height):
                for column in range(width):
                    item = ((sample * height + row) * width + column) * groups + group
                    inner = (row + BORDER) * below + (column + BORDER) * lanes
                    store(bordered, inner, load(value, item * lanes, lanes))
            for row in range(rows):
                for column in range(columns):
                    item = ((sample * rows + row) * columns + column) * groups + group
                    result = zeros(value, lanes)
                    for point in range(points):
                        at = item * points + point
                        x = real(column * stride_x) + get(grid, 2 * point)
                        y = real(row * stride_y) + get(grid, 2 * point + 1)
                        left, across = _split(x + scale * get(offset, 2 * at), real(width))
                        top, down = _split(y + scale * get(offset, 2 * at + 1), real(height))
                        corner = top * below + left * lanes
                        a, b = load(bordered, corner, lanes), load(bordered, corner + lanes, lanes)
                        corner += below
                        c, d = load(bordered, corner, lanes), load(bordered, corner + lanes, lanes)
                        upper, lower = a + (b - a) * across, c + (d - c) * across
                        result += (upper + (lower - upper) * down) * get(mask, at)
                    store(output, item * lanes, result)

    def backward(
        start: int, stop: int, sizes: Any, scale: Any, grid: Any,
        value: Any, offset: Any, mask: Any, doutput: Any, dvalue: Any, doffset: Any, dmask: Any,
    ) -> None:  # fmt: skip
        height, width, rows, columns, groups, stride_y, stride_x = sizes
        real, points, below = value.dtype.type, len(grid) // 2, (width + 2 * BORDER) * lanes
        bordered = _aligned_zeros((height + 2 * BORDER) * below, value.dtype)
        dbordered = _aligned_zeros((height + 2 * BORDER) * below, value.dtype)
        for task in range(start, stop):
            sample, group = divmod(task, groups)
            for row in range(height):
                for column in range(width):
                    item = ((sample * height + row) * width + column) * groups + group
                    inner = (row + BORDER) * below + (column + BORDER) * lanes
                    store(bordered, inner, load(value, item * lanes, lanes))
                    store(dbordered, inner, zeros(value, lanes))
            for row in range(rows):
                for column in range(columns):
                    item = ((sample * rows + row) * columns + column) * groups + group
                    dresult = load(doutput, item * lanes, lanes)
                    for point in range(points):
                        at = item * points + point
                        x = real(column * stride_x) + get(grid, 2 * point)
                        y = real(row * stride_y) + get(grid, 2 * point + 1)
                        left, across = _split(x + scale * get(offset, 2 * at), real(width))
                        top, down = _split(y + scale * get(offset, 2 * at + 1), real(height))
                        corner, dsample = top * below + left * lanes, dresult * get(mask, at)
                        dlower = dsample * down
                        dupper = dsample - dlower
                        a, b = load(bordered, corner, lanes), load(bordered, corner + lanes, lanes)
                        add_to(dbordered, corner, dupper - dupper * across)
                        add_to(dbordered, corner + lanes, dupper * across)
                        corner += below
                        c, d = load(bordered, corner, lanes), load(bordered, corner + lanes, lanes)
                        add_to(dbordered, corner, dlower - dlower * across)
                        add_to(dbordered, corner + lanes, dlower * across)
                        upper, lower = a + (b - a) * across, c + (d - c) * across
                        put(dmask, at, total(dresult * (upper + (lower - upper) * down)))
                        put(doffset, 2 * at, scale * total(dupper * (b - a) + dlower * (d - c)))
                        put(doffset, 2 * at + 1, scale * total(dsample * (lower - upper)))
            for row in range(height):
                for column in range(width):
                    item = ((sample * height + row) * width + column) * groups + group
                    inner = (row + BORDER) * below + (column + BORDER) * lanes
                    store(dvalue, item * lanes, load(dbordered, inner, lanes))

    # Numba names compiled code after the function, and would mix up the cached variants.
    for kernel in (forward, backward):
        kernel.__qualname__ += f"_{lanes}"
    compiled = numba.njit(nogil=True, cache=True, error_model="numpy")
    return compiled(forward), compiled(backward)
