"""RMSNorm on the CPU, in one pass over memory each way."""

import math
from typing import Any

import numba
import torch
from torch import Tensor

from foveal.ops.norm import LANES
from foveal.ops.simd import add_to, load, store, total, zeros
from foveal.ops.threads import run_tasks

_ROWS = 64


def forward(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    y = torch.empty_like(x)
    run_tasks(_forward, x.numel() // len(weight), eps, x, weight, y)
    return y


def backward(x: Tensor, weight: Tensor, dy: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    tasks = -(-x.numel() // (len(weight) * _ROWS))
    # Each task writes its own partial sums, which are then added in a fixed order.
    dx, dweight = torch.empty_like(x), x.new_zeros(tasks, len(weight))
    run_tasks(_backward, tasks, eps, x, weight, dy, dx, dweight)
    return dx, dweight.sum(0)


@numba.njit(inline="always")
def _scale(x: Any, first: int, width: int, eps: float) -> float:
    squares = zeros(x, LANES)
    for at in range(first, first + width, LANES):
        squares += load(x, at, LANES) * load(x, at, LANES)
    return 1 / math.sqrt(total(squares) / width + eps)


@numba.njit(nogil=True, cache=True, error_model="numpy")
def _forward(start: int, stop: int, eps: float, x: Any, weight: Any, y: Any) -> None:
    width = len(weight)
    for first in range(start * width, stop * width, width):
        scale = _scale(x, first, width, eps)
        for c in range(0, width, LANES):
            store(y, first + c, load(x, first + c, LANES) * scale * load(weight, c, LANES))


@numba.njit(nogil=True, cache=True, error_model="numpy")
def _backward(
    start: int, stop: int, eps: float, x: Any, weight: Any, dy: Any, dx: Any, dweight: Any
) -> None:
    width = len(weight)
    for task in range(start, stop):
        for first in range(task * _ROWS * width, min(len(x), (task + 1) * _ROWS * width), width):
            scale, along = _scale(x, first, width, eps), zeros(x, LANES)
            for c in range(0, width, LANES):
                product = load(dy, first + c, LANES) * load(x, first + c, LANES) * scale
                add_to(dweight, task * width + c, product)
                along += product * load(weight, c, LANES)
            shrink = total(along) * scale / width
            for c in range(0, width, LANES):
                direct = load(dy, first + c, LANES) * load(weight, c, LANES)
                store(dx, first + c, (direct - load(x, first + c, LANES) * shrink) * scale)
