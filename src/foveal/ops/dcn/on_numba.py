"""DCNv3 on the CPU. A group's channels are one vector, and a task is one group of one sample.

Each task copies its map into the middle of a border of zeros, and points outside the map are
moved onto that border. So no sample needs a branch, and all of them stay in the cache. Tasks run
in blocks of neighbouring groups, which share cache lines of the offsets and masks.

Stored runs resume to their bits only while every sum keeps its order and its fused multiplies.
"""

from functools import cache, lru_cache
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from foveal.ops.backends import dense, working_dtype
from foveal.ops.dcn.intrinsics import BORDER, STEP, split, sum_vectors
from foveal.ops.dcn.window import Window
from foveal.ops.simd import add_to, get, load, prefetch_l1, put, scratch, store, total, zeros
from foveal.ops.threads import run_tasks

BLOCK = 4
"""The most groups that run together."""

AHEAD = 4
"""How many pixels ahead to prefetch. A block's strides are too long for the CPU to do it."""


def forward(inputs: list[Tensor], window: Window, scale: float) -> Tensor:
    kernels, tasks, arguments = _prepare(inputs, window, scale)
    value, _, mask = arguments[-3:]
    output: Tensor = value.new_empty(*mask.shape[:3], value.shape[3])
    run_tasks(kernels[0], tasks, *arguments, output)
    return output


def backward(inputs: list[Tensor], doutput: Tensor, window: Window, scale: float) -> list[Tensor]:
    kernels, tasks, arguments = _prepare(inputs, window, scale)
    gradients = [torch.empty_like(tensor) for tensor in arguments[-3:]]
    run_tasks(kernels[1], tasks, *arguments, dense(doutput, gradients[0].dtype), *gradients)
    return gradients


def _prepare(inputs: list[Tensor], window: Window, scale: float) -> tuple[Any, int, list[Any]]:
    dtype = working_dtype(inputs[0])
    value, offset, mask = (dense(tensor, dtype) for tensor in inputs)
    (batch, height, width, channels), (_, rows, columns, _) = value.shape, mask.shape
    sizes = (height, width, rows, columns, window.groups, window.point_count())
    arguments = [sizes, *_geometry(window, scale, dtype.itemsize), value, offset, mask]
    return _kernels(channels // window.groups), batch * window.groups, arguments


@lru_cache
def _geometry(window: Window, scale: float, itemsize: int) -> tuple[Any, ...]:
    """The strides, the scale, and the points of a block's groups, with room for a last step."""
    grid = np.array(window.points(scale) * BLOCK + [(0, 0)] * STEP, f"f{itemsize}").ravel()
    return (window.stride_x, window.stride_y), grid.dtype.type(scale), grid


@numba.njit(inline="always")
def _pitches(sizes: Any, lanes: int) -> tuple[int, int]:
    """The numbers in a bordered row and map. A spare vector staggers the maps' cache sets."""
    below = (sizes[1] + 2 * BORDER) * lanes
    return below, (sizes[0] + 2 * BORDER) * below + lanes


@numba.njit(inline="always")
def _copy_maps(
    maps: Any, bordered: Any, sizes: Any, sample: int, group: int, block: int, lanes: int,
    inwards: bool,
) -> None:  # fmt: skip
    """Copy a block's maps into their borders, or move them out and leave zeros."""
    height, width, _, _, groups, _ = sizes
    below, plane = _pitches(sizes, lanes)
    for row in range(height):
        for column in range(width):
            outer = (((sample * height + row) * width + column) * groups + group) * lanes
            inner = (row + BORDER) * below + (column + BORDER) * lanes
            for _member in range(block):
                prefetch_l1(maps, outer + 2 * AHEAD * groups * lanes, lanes)
                if inwards:
                    store(bordered, inner, load(maps, outer, lanes))
                else:
                    store(maps, outer, load(bordered, inner, lanes))
                    store(bordered, inner, zeros(maps, lanes))
                outer, inner = outer + lanes, inner + plane


@numba.njit(inline="always")
def _locate(
    sizes: Any, strides: Any, scale: Any, grid: Any, offset: Any,
    row: int, first: int, block: int, pixels: Any, fractions: Any,
) -> None:  # fmt: skip
    """Find the pixels and fractions, x before y, of a block's points in the row from `first`."""
    height, width, _, columns, groups, points = sizes
    real, count = offset.dtype.type, 2 * block * points
    size = real(width), real(height)
    for column in range(columns):
        origin = real(column * strides[0]), real(row * strides[1])
        source, target = 2 * (first + column * groups) * points, column * count
        for at in range(0, count, STEP):
            split(
                origin, (grid, at), scale, (offset, source + at), count - at, size,
                (pixels, target + at), (fractions, target + at),
            )  # fmt: skip


@cache
def _kernels(lanes: int) -> tuple[Any, Any]:
    """Compile the kernels for `lanes` channels per group. Numba caches them on disk."""

    def forward(
        start: int, stop: int, sizes: Any, strides: Any, scale: Any, grid: Any,
        value: Any, offset: Any, mask: Any, output: Any,
    ) -> None:  # fmt: skip
        _, _, rows, columns, groups, points = sizes
        (below, plane), most = _pitches(sizes, lanes), min(BLOCK, groups)
        maps = scratch(value, most * plane)
        pixels = np.empty(2 * columns * most * points + STEP, np.int32)
        fractions = np.empty(len(pixels), value.dtype)
        while start < stop:
            sample, group = divmod(start, groups)
            block = min(most, groups - group, stop - start)
            start += block
            _copy_maps(value, maps, sizes, sample, group, block, lanes, True)
            for row in range(rows):
                first, spot = (sample * rows + row) * columns * groups + group, 0
                _locate(sizes, strides, scale, grid, offset, row, first, block, pixels, fractions)
                for item in range(first, first + columns * groups, groups):
                    next_row, ahead = item + columns * groups, item + AHEAD * groups
                    prefetch_l1(offset, 2 * next_row * points, 2 * block * points)
                    prefetch_l1(mask, ahead * points, block * points)
                    for member in range(block):
                        prefetch_l1(output, (ahead + member) * lanes, lanes)
                        result = zeros(value, lanes)
                        for at in range((item + member) * points, (item + member + 1) * points):
                            left, across = get(pixels, spot), get(fractions, spot)
                            top, down = get(pixels, spot + 1), get(fractions, spot + 1)
                            spot += 2
                            over = member * plane + top * below + left * lanes
                            under = over + below
                            a, b = load(maps, over, lanes), load(maps, over + lanes, lanes)
                            c, d = load(maps, under, lanes), load(maps, under + lanes, lanes)
                            upper, lower = a + (b - a) * across, c + (d - c) * across
                            result += (upper + (lower - upper) * down) * get(mask, at)
                        store(output, (item + member) * lanes, result)

    def backward(
        start: int, stop: int, sizes: Any, strides: Any, scale: Any, grid: Any,
        value: Any, offset: Any, mask: Any, doutput: Any, dvalue: Any, doffset: Any, dmask: Any,
    ) -> None:  # fmt: skip
        _, _, rows, columns, groups, points = sizes
        (below, plane), most = _pitches(sizes, lanes), min(BLOCK, groups)
        maps = scratch(value, most * plane)
        dmaps = scratch(value, most * plane)
        pixels = np.empty(2 * columns * most * points + STEP, np.int32)
        fractions = np.empty(len(pixels), value.dtype)
        # One pixel's gradients, before their channels are summed.
        dweights = scratch(value, (most * points + STEP) * lanes)
        dmoves = scratch(value, (2 * most * points + STEP) * lanes)
        while start < stop:
            sample, group = divmod(start, groups)
            block = min(most, groups - group, stop - start)
            start, count = start + block, block * points
            _copy_maps(value, maps, sizes, sample, group, block, lanes, True)
            for row in range(rows):
                first, spot = (sample * rows + row) * columns * groups + group, 0
                _locate(sizes, strides, scale, grid, offset, row, first, block, pixels, fractions)
                for item in range(first, first + columns * groups, groups):
                    next_row, ahead = item + columns * groups, item + AHEAD * groups
                    prefetch_l1(offset, 2 * next_row * points, 2 * count)
                    prefetch_l1(doffset, 2 * ahead * points, 2 * count)
                    prefetch_l1(mask, ahead * points, count)
                    prefetch_l1(dmask, ahead * points, count)
                    for member in range(block):
                        prefetch_l1(doutput, (ahead + member) * lanes, lanes)
                        dresult = load(doutput, (item + member) * lanes, lanes)
                        for at in range(member * points, (member + 1) * points):
                            left, across = get(pixels, spot), get(fractions, spot)
                            top, down = get(pixels, spot + 1), get(fractions, spot + 1)
                            spot += 2
                            over = member * plane + top * below + left * lanes
                            under = over + below
                            # The order of these loads decides which product LLVM fuses in dx.
                            dsample = dresult * get(mask, item * points + at)
                            a, b = load(maps, over, lanes), load(maps, over + lanes, lanes)
                            c, d = load(maps, under, lanes), load(maps, under + lanes, lanes)
                            dlower = dsample * down
                            dupper = dsample - dlower
                            add_to(dmaps, over, dupper - dupper * across)
                            add_to(dmaps, over + lanes, dupper * across)
                            add_to(dmaps, under, dlower - dlower * across)
                            add_to(dmaps, under + lanes, dlower * across)
                            upper, lower = a + (b - a) * across, c + (d - c) * across
                            dweight = dresult * (upper + (lower - upper) * down)
                            dx, dy = dupper * (b - a) + dlower * (d - c), dsample * (lower - upper)
                            if lanes == 1:  # LLVM rounds this form as stored runs did.
                                put(dweights, at, total(dweight))
                                put(dmoves, 2 * at, total(dx))
                                put(dmoves, 2 * at + 1, total(dy))
                                continue
                            store(dweights, at * lanes, dweight)
                            store(dmoves, 2 * at * lanes, dx)
                            store(dmoves, (2 * at + 1) * lanes, dy)
                    sum_vectors(dmask, item * points, dweights, count, lanes, 1)
                    sum_vectors(doffset, 2 * item * points, dmoves, 2 * count, lanes, scale)
            _copy_maps(dvalue, dmaps, sizes, sample, group, block, lanes, False)

    # Numba names compiled code after the function, and would mix up the cached variants.
    for kernel in (forward, backward):
        kernel.__qualname__ += f"_{lanes}"
    compiled = numba.njit(nogil=True, cache=True, error_model="numpy")
    return compiled(forward), compiled(backward)
