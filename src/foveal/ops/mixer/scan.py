"""The mixer's scan, which projects its own step sizes and knows that every state decays.

A task takes one sample and a vector of channels. It takes a chunk of positions through one state
at a time, so that the state stays in registers and all else in the first-level cache.
"""

import math
from typing import Any

import numba
import torch
from torch import Tensor

from foveal.ops.mixer import LANES, Direction
from foveal.ops.scan import CHUNK
from foveal.ops.simd import (
    add_to,
    decay2,
    get,
    load,
    prefetch,
    put,
    scratch,
    sigmoid,
    softplus,
    store,
    total,
    zeros,
)
from foveal.ops.threads import run_tasks

_LOG2_E = math.log2(math.e)
_TILE = CHUNK * LANES


def forward(u: Tensor, projected: Tensor, own: Direction, reverse: bool) -> tuple[Tensor, Tensor]:
    """Returns the output, and the state before each chunk."""
    tasks, sizes, *parameters = _prepare(u, own, reverse)
    y = torch.empty_like(u)
    kept = u.new_empty(tasks, -(-u.shape[1] // CHUNK), own.A_log.shape[1], LANES)
    run_tasks(_forward, tasks, sizes, *parameters, u, projected, y, kept)
    return y, kept


def backward(
    u: Tensor, projected: Tensor, own: Direction, reverse: bool, kept: Tensor, dy: Tensor
) -> tuple[Tensor, ...]:
    """Returns the gradients of u, the projected step, B above C, A_log, D and the step's bias."""
    tasks, sizes, *parameters = _prepare(u, own, reverse)
    (batch, length, channels), states = u.shape, own.A_log.shape[1]
    du, ddelta = torch.empty_like(u), torch.empty_like(u)
    # Each task writes its own partial sums, which are then added in a fixed order.
    dBC = u.new_empty(channels // LANES, 2 * states, batch * length)
    sums = u.new_zeros(batch, states + 2, channels)
    run_tasks(_backward, tasks, sizes, *parameters, u, projected, kept, dy, du, ddelta, dBC, sums)
    sums = sums.sum(0)
    return du, ddelta, dBC.sum(0), sums[:-2].T, sums[-2].clone(), sums[-1].clone()


def _prepare(u: Tensor, own: Direction, reverse: bool) -> tuple[Any, ...]:
    (batch, length, channels), (rank, states, _) = u.shape, own.splits
    sizes = batch * length, length, channels, states, rank, reverse
    rates = (own.A_log.exp() * -_LOG2_E).T.contiguous()
    weight = torch.cat([own.dt_weight.T, own.dt_bias[None]])
    # A copy, as FSDP cannot free a parameter that NumPy has seen.
    return batch * channels // LANES, sizes, rates, weight, own.D.clone()


@numba.njit(inline="always")
def _chunk(sample: int, chunk: int, length: int, reverse: bool) -> tuple[int, int, int]:
    """Returns its first row, the rows from one position to the next, and its size."""
    begin, size = chunk * CHUNK, min(CHUNK, length - chunk * CHUNK)
    if reverse:
        return (sample + 1) * length - 1 - begin, -1, size
    return sample * length + begin, 1, size


@numba.njit(inline="always")
def _delta(sizes: Any, weight: Any, projected: Any, row: int, first: int) -> Any:
    rows, _, channels, _, rank, _ = sizes
    delta = load(weight, rank * channels + first, LANES)
    for r in range(rank):
        delta += load(weight, r * channels + first, LANES) * get(projected, r * rows + row)
    return delta


@numba.njit(inline="always")
def _fill_decays(decays: Any, steps: Any, rate: Any, size: int) -> None:
    """A loop of its own, because with the recurrence it would not fit in AVX2's registers."""
    for here in range(0, size * LANES, LANES):
        store(decays, here, decay2(load(steps, here, LANES) * rate))


@numba.njit(nogil=True, cache=True, error_model="numpy")
def _forward(
    start: int, stop: int, sizes: Any, rates: Any, weight: Any, D: Any,
    u: Any, projected: Any, y: Any, kept: Any,
) -> None:  # fmt: skip
    rows, length, channels, states, rank, reverse = sizes
    chunks = -(-length // CHUNK)
    steps, drives, outputs = scratch(u, _TILE), scratch(u, _TILE), scratch(u, _TILE)
    decays, state = scratch(u, _TILE), scratch(u, states * LANES)
    for task in range(start, stop):
        sample, first = divmod(task * LANES, channels)
        state[:] = 0
        for chunk in range(chunks):
            row, stride, size = _chunk(sample, chunk, length, reverse)
            for i in range(size):
                store(steps, i * LANES, _delta(sizes, weight, projected, row + i * stride, first))
            for i in range(size):
                at = (row + i * stride) * channels + first
                prefetch(y, at, LANES)
                prefetch(u, at + CHUNK * stride * channels, LANES)
                step, signal = softplus(load(steps, i * LANES, LANES)), load(u, at, LANES)
                store(steps, i * LANES, step)
                store(drives, i * LANES, step * signal)
                store(outputs, i * LANES, load(D, first, LANES) * signal)
            for n in range(states):
                h, rate = load(state, n * LANES, LANES), load(rates, n * channels + first, LANES)
                store(kept, ((task * chunks + chunk) * states + n) * LANES, h)
                b, c = (rank + n) * rows + row, (rank + states + n) * rows + row
                _fill_decays(decays, steps, rate, size)
                for i in range(size):
                    here, move = i * LANES, i * stride
                    drive = load(drives, here, LANES) * get(projected, b + move)
                    h = load(decays, here, LANES) * h + drive
                    add_to(outputs, here, h * get(projected, c + move))
                store(state, n * LANES, h)
            for i in range(size):
                store(y, (row + i * stride) * channels + first, load(outputs, i * LANES, LANES))


@numba.njit(nogil=True, cache=True, error_model="numpy")
def _backward(
    start: int, stop: int, sizes: Any, rates: Any, weight: Any, D: Any,
    u: Any, projected: Any, kept: Any, dy: Any, du: Any, ddelta: Any, dBC: Any, sums: Any,
) -> None:  # fmt: skip
    rows, length, channels, states, rank, reverse = sizes
    chunks = -(-length // CHUNK)
    deltas, steps, drives = scratch(u, _TILE), scratch(u, _TILE), scratch(u, _TILE)
    doutputs, dsteps, ddrives = scratch(u, _TILE), scratch(u, _TILE), scratch(u, _TILE)
    decays, hs, dstate = scratch(u, _TILE), scratch(u, _TILE), scratch(u, states * LANES)
    for task in range(start, stop):
        sample, first = divmod(task * LANES, channels)
        own = sample * (states + 2) * channels + first
        partial = (first // LANES * 2 * states - rank) * rows
        dstate[:] = 0
        for chunk in range(chunks - 1, -1, -1):
            row, stride, size = _chunk(sample, chunk, length, reverse)
            for i in range(size):
                store(deltas, i * LANES, _delta(sizes, weight, projected, row + i * stride, first))
            for i in range(size):
                at = (row + i * stride) * channels + first
                prefetch(du, at, LANES)
                prefetch(ddelta, at, LANES)
                prefetch(u, at - CHUNK * stride * channels, LANES)
                prefetch(dy, at - CHUNK * stride * channels, LANES)
                step = softplus(load(deltas, i * LANES, LANES))
                store(steps, i * LANES, step)
                store(drives, i * LANES, step * load(u, at, LANES))
                store(doutputs, i * LANES, load(dy, at, LANES))
                store(dsteps, i * LANES, zeros(u, LANES))
                store(ddrives, i * LANES, zeros(u, LANES))

            for n in range(states):
                slot = ((task * chunks + chunk) * states + n) * LANES
                prefetch(kept, slot - states * LANES, LANES)
                h, rate = load(kept, slot, LANES), load(rates, n * channels + first, LANES)
                b, c = (rank + n) * rows + row, (rank + states + n) * rows + row
                _fill_decays(decays, steps, rate, size)
                for i in range(size):
                    here, move = i * LANES, i * stride
                    store(hs, here, h)
                    drive = load(drives, here, LANES) * get(projected, b + move)
                    h = load(decays, here, LANES) * h + drive
                    put(dBC, partial + c + move, total(h * load(doutputs, here, LANES)))
                dh, dA = load(dstate, n * LANES, LANES), zeros(u, LANES)
                for i in range(size - 1, -1, -1):
                    here, move = i * LANES, i * stride
                    dh += load(doutputs, here, LANES) * get(projected, c + move)
                    put(dBC, partial + b + move, total(dh * load(drives, here, LANES)))
                    add_to(ddrives, here, dh * get(projected, b + move))
                    dh *= load(decays, here, LANES)
                    dexponent = dh * load(hs, here, LANES)
                    add_to(dsteps, here, dexponent * rate)
                    dA += dexponent * load(steps, here, LANES)
                store(dstate, n * LANES, dh)
                add_to(sums, own + n * channels, dA * rate * (1 / _LOG2_E))

            for i in range(size):
                here, at = i * LANES, (row + i * stride) * channels + first
                signal, doutput = load(u, at, LANES), load(doutputs, here, LANES)
                ddrive = load(ddrives, here, LANES)
                dstep = load(dsteps, here, LANES) * (1 / _LOG2_E) + ddrive * signal
                dstep *= sigmoid(load(deltas, here, LANES))
                store(du, at, ddrive * load(steps, here, LANES) + doutput * load(D, first, LANES))
                store(ddelta, at, dstep)
                add_to(sums, own + states * channels, doutput * signal)
                add_to(sums, own + (states + 1) * channels, dstep)
