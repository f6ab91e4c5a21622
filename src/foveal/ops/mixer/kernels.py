"""The causal convolution with its SiLU, and the gate. A task takes a few positions of a sample.

`both` holds the signal and the gate side by side, and is read and differentiated in place.
"""

from typing import Any

import numba
import torch
from torch import Tensor

from foveal.ops.mixer import LANES, Direction
from foveal.ops.simd import add_to, load, prefetch, sigmoid, store, zeros
from foveal.ops.threads import run_tasks

_ROWS = 64
_AHEAD = 2
"""How many rows ahead to prefetch. The CPU does not follow a walk through half of each row."""


def convolution_weight(own: Direction) -> Tensor:
    """A row for each tap, and one for the bias."""
    return torch.cat([own.conv_weight[:, 0].T, own.conv_bias[None]])


def convolve(both: Tensor, weight: Tensor, reverse: bool, slope: Tensor | None = None) -> Tensor:
    """Fills `slope` with the SiLU's derivative, for the backward pass."""
    tasks, sizes = _sizes(both, weight, reverse)
    u = both.new_empty(*both.shape[:2], weight.shape[1])
    run_tasks(_convolve, tasks, sizes, weight, both, u, u.new_empty(0) if slope is None else slope)
    return u


def convolve_backward(
    both: Tensor, weight: Tensor, reverse: bool, slope: Tensor, du: Tensor, dboth: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns the weight's and the bias's gradients.

    The first direction writes the signal's half of `dboth`, and the reverse one adds to it.
    """
    tasks, sizes = _sizes(both, weight, reverse)
    partial = both.new_zeros(tasks, *weight.shape)
    run_tasks(_convolve_backward, tasks, sizes, weight, both, slope, du, dboth, partial)
    summed = partial.sum(0)
    return summed[:-1].T[:, None], summed[-1].clone()


def gate(both: Tensor, ahead: Tensor, back: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the gated sum in place of `back`, and the sum in place of `ahead`."""
    run_tasks(_gate, ahead.shape[0] * ahead.shape[1], ahead.shape[2], both, ahead, back)
    return back, ahead


def gate_backward(both: Tensor, summed: Tensor, dmixed: Tensor, dboth: Tensor) -> Tensor:
    """Writes the gate's half of `dboth`, and returns the gradient of the sum."""
    (batch, length, channels), dsummed = summed.shape, torch.empty_like(summed)
    run_tasks(_gate_backward, batch * length, channels, both, summed, dmixed, dboth, dsummed)
    return dsummed


def _sizes(both: Tensor, weight: Tensor, reverse: bool) -> tuple[int, tuple[int, int, int, bool]]:
    (batch, length, _), (rows, channels) = both.shape, weight.shape
    return batch * -(-length // _ROWS), (length, channels, rows - 1, reverse)


@numba.njit(inline="always")
def _rows(task: int, length: int) -> Any:
    sample, block = divmod(task, -(-length // _ROWS))
    first = sample * length
    return range(first + block * _ROWS, first + min(length, (block + 1) * _ROWS))


@numba.njit(inline="always")
def _reach(row: int, length: int, taps: int, reverse: bool) -> tuple[int, int]:
    """Returns how many taps fall within the sample, and the rows from one tap to the next."""
    return (min(taps, length - row % length), 1) if reverse else (min(taps, row % length + 1), -1)


@numba.njit(inline="always")
def _silu_slope(x: Any, s: Any) -> Any:
    return s + x * s * (1.0 - s)


@numba.njit(nogil=True, cache=True, error_model="numpy")
def _convolve(
    start: int, stop: int, sizes: Any, weight: Any, both: Any, u: Any, slope: Any
) -> None:
    length, channels, taps, reverse = sizes
    for task in range(start, stop):
        for row in _rows(task, length):
            count, stride = _reach(row, length, taps, reverse)
            for c in range(0, channels, LANES):
                prefetch(both, (row + taps + _AHEAD) * 2 * channels + c, LANES)
                x = load(weight, taps * channels + c, LANES)
                for k in range(count):
                    signal = load(both, (row + k * stride) * 2 * channels + c, LANES)
                    x += signal * load(weight, (taps - 1 - k) * channels + c, LANES)
                store(u, row * channels + c, x)
            for at in range(row * channels, (row + 1) * channels, LANES):
                x = load(u, at, LANES)
                s = sigmoid(x)
                store(u, at, x * s)
                if len(slope):
                    store(slope, at, _silu_slope(x, s))


@numba.njit(nogil=True, cache=True, error_model="numpy")
def _convolve_backward(
    start: int, stop: int, sizes: Any, weight: Any,
    both: Any, slope: Any, du: Any, dboth: Any, partial: Any,
) -> None:  # fmt: skip
    length, channels, taps, reverse = sizes
    for task in range(start, stop):
        own = task * (taps + 1) * channels
        for row in _rows(task, length):
            count, stride = _reach(row, length, taps, not reverse)
            for c in range(0, channels, LANES):
                at = row * 2 * channels + c
                prefetch(both, at + _AHEAD * 2 * channels, LANES)
                prefetch(dboth, at + _AHEAD * 2 * channels, LANES)
                signal = load(both, at, LANES)
                dsignal = load(dboth, at, LANES) if reverse else zeros(du, LANES)
                for k in range(count):
                    reader, tap = (row + k * stride) * channels + c, (taps - 1 - k) * channels + c
                    dx = load(du, reader, LANES) * load(slope, reader, LANES)
                    dsignal += dx * load(weight, tap, LANES)
                    add_to(partial, own + tap, dx * signal)
                    if k == 0:
                        add_to(partial, own + taps * channels + c, dx)
                store(dboth, at, dsignal)


@numba.njit(nogil=True, cache=True, error_model="numpy")
def _gate(start: int, stop: int, channels: int, both: Any, ahead: Any, back: Any) -> None:
    for row in range(start, stop):
        for at in range(row * channels, (row + 1) * channels, LANES):
            beside = at + (row + 1) * channels
            prefetch(both, beside + _AHEAD * 2 * channels, LANES)
            z = load(both, beside, LANES)
            summed = load(ahead, at, LANES) + load(back, at, LANES)
            store(ahead, at, summed)
            store(back, at, summed * z * sigmoid(z))


@numba.njit(nogil=True, cache=True, error_model="numpy")
def _gate_backward(
    start: int, stop: int, channels: int,
    both: Any, summed: Any, dmixed: Any, dboth: Any, dsummed: Any,
) -> None:  # fmt: skip
    for row in range(start, stop):
        for at in range(row * channels, (row + 1) * channels, LANES):
            beside = at + (row + 1) * channels
            prefetch(both, beside + _AHEAD * 2 * channels, LANES)
            prefetch(dboth, beside + _AHEAD * 2 * channels, LANES)
            z, doutput = load(both, beside, LANES), load(dmixed, at, LANES)
            s = sigmoid(z)
            store(dsummed, at, doutput * z * s)
            store(dboth, beside, doutput * load(summed, at, LANES) * _silu_slope(z, s))
