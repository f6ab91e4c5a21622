"""The scan on the CPU. A task takes one sample and a vector of channels through all positions."""

import math
from typing import Any

import numba
import torch
from torch import Tensor
from torch.nn import functional

from foveal.ops.backends import working_dtype
from foveal.ops.scan import CHUNK
from foveal.ops.simd import (
    add_to,
    exp2,
    get,
    load,
    prefetch,
    put,
    scratch,
    softplus,
    store,
    total,
    zeros,
)
from foveal.ops.threads import run_tasks

LANES = 64
_AHEAD = 4
"""How many positions ahead to prefetch. They lie too far apart for the CPU to do it unasked."""
_LOG2_E = math.log2(math.e)


def forward(inputs: list[Tensor], use_softplus: bool, reverse: bool) -> tuple[Tensor, Tensor]:
    prepared, sizes = _prepare(inputs)
    batch, (length, channels, states) = len(inputs[0]), sizes
    y = torch.empty_like(prepared[0])
    kept = y.new_empty(batch, -(-length // CHUNK), states, channels)
    run_tasks(_forward, batch * channels // LANES, sizes, use_softplus, reverse, *prepared, y, kept)
    real = inputs[0].shape[2]
    return y[..., :real], kept[..., :real]


def backward(
    inputs: list[Tensor], kept: Tensor, dy: Tensor, use_softplus: bool, reverse: bool
) -> list[Tensor]:
    prepared, sizes = _prepare(inputs)
    batch, (length, channels, states), u = len(dy), sizes, prepared[0]
    du, ddelta = torch.empty_like(u), torch.empty_like(u)
    # Each task writes its own partial sums, which are then added in a fixed order.
    dA = u.new_zeros(batch, states, channels)
    dB, dC = u.new_empty(2, batch, channels // LANES, length, states)
    dD, dbias = u.new_empty(2, batch, channels)
    run_tasks(
        _backward,
        batch * channels // LANES,
        *(sizes, use_softplus, reverse, *prepared, _padded(kept), _padded(dy.to(u.dtype))),
        *(du, ddelta, dA, dB, dC, dD, dbias),
    )
    real = dy.shape[2]
    du, ddelta, dA, dD, dbias = (tensor[..., :real] for tensor in (du, ddelta, dA, dD, dbias))
    return [du, ddelta, dA.sum(0).T, dB.sum(1), dC.sum(1), dD.sum(0), dbias.sum(0)]


def _prepare(inputs: list[Tensor]) -> tuple[list[Tensor], tuple[int, int, int]]:
    u, delta, A, B, C, D, bias = (tensor.to(working_dtype(inputs[0])) for tensor in inputs)
    # Copies, as FSDP cannot free a parameter that NumPy has seen.
    u, delta, rates, D, bias = map(_padded, (u, delta, A.T * _LOG2_E, D.clone(), bias.clone()))
    sizes = (u.shape[1], u.shape[2], len(rates))
    return [u, delta, rates, B.contiguous(), C.contiguous(), D, bias], sizes


def _padded(tensor: Tensor) -> Tensor:
    missing = -tensor.shape[-1] % LANES
    return (functional.pad(tensor, (0, missing)) if missing else tensor).contiguous()


@numba.njit(nogil=True, cache=True, error_model="numpy")
def _forward(
    start: int, stop: int, sizes: Any, use_softplus: bool, reverse: bool,
    u: Any, delta: Any, rates: Any, B: Any, C: Any, D: Any, bias: Any, y: Any, kept: Any,
) -> None:  # fmt: skip
    length, channels, states = sizes
    chunks, ahead = -(-length // CHUNK), (-_AHEAD if reverse else _AHEAD) * channels
    state = scratch(u, states * LANES)
    for task in range(start, stop):
        sample, first = divmod(task * LANES, channels)
        state[:] = 0
        for count in range(length):
            if count % CHUNK == 0:
                slot = (sample * chunks + count // CHUNK) * states
                for n in range(states):
                    store(kept, (slot + n) * channels + first, load(state, n * LANES, LANES))
            row = sample * length + (length - 1 - count if reverse else count)
            at = row * channels + first
            prefetch(delta, at + ahead, LANES)
            prefetch(u, at + ahead, LANES)
            prefetch(y, at + ahead, LANES)
            step = load(delta, at, LANES) + load(bias, first, LANES)
            if use_softplus:
                step = softplus(step)
            drive = step * load(u, at, LANES)
            output = load(D, first, LANES) * load(u, at, LANES)
            for n in range(states):
                decay = exp2(step * load(rates, n * channels + first, LANES))
                h = decay * load(state, n * LANES, LANES) + drive * get(B, row * states + n)
                store(state, n * LANES, h)
                output += h * get(C, row * states + n)
            store(y, at, output)


@numba.njit(nogil=True, cache=True, error_model="numpy")
def _backward(
    start: int, stop: int, sizes: Any, use_softplus: bool, reverse: bool,
    u: Any, delta: Any, rates: Any, B: Any, C: Any, D: Any, bias: Any, kept: Any, dy: Any,
    du: Any, ddelta: Any, dA: Any, dB: Any, dC: Any, dD: Any, dbias: Any,
) -> None:  # fmt: skip
    length, channels, states = sizes
    chunks, width = -(-length // CHUNK), states * LANES
    to_next_chunk = (CHUNK if reverse else -CHUNK) * channels
    # One chunk's states, after the state before it; its decays; its step sizes.
    hs, decays = scratch(u, (CHUNK + 1) * width), scratch(u, CHUNK * width)
    steps, dstate = scratch(u, CHUNK * LANES), scratch(u, width)
    for task in range(start, stop):
        sample, first = divmod(task * LANES, channels)
        dstate[:] = 0
        sum_dD, sum_dbias = zeros(u, LANES), zeros(u, LANES)
        for chunk in range(chunks - 1, -1, -1):
            begin, size = chunk * CHUNK, min(CHUNK, length - chunk * CHUNK)
            for n in range(states):
                slot = (sample * chunks + chunk) * states + n
                store(hs, n * LANES, load(kept, slot * channels + first, LANES))
            for i in range(size):
                row = sample * length + (length - 1 - begin - i if reverse else begin + i)
                at = row * channels + first
                prefetch(dy, at, LANES)
                prefetch(du, at, LANES)
                prefetch(ddelta, at, LANES)
                step = load(delta, at, LANES) + load(bias, first, LANES)
                if use_softplus:
                    step = softplus(step)
                store(steps, i * LANES, step)
                drive = step * load(u, at, LANES)
                for n in range(states):
                    here = i * width + n * LANES
                    decay = exp2(step * load(rates, n * channels + first, LANES))
                    store(decays, here, decay)
                    h = decay * load(hs, here, LANES) + drive * get(B, row * states + n)
                    store(hs, here + width, h)

            for i in range(size - 1, -1, -1):
                position = length - 1 - begin - i if reverse else begin + i
                row, partial = sample * length + position, (task * length + position) * states
                at = row * channels + first
                prefetch(delta, at + to_next_chunk, LANES)
                prefetch(u, at + to_next_chunk, LANES)
                step = load(steps, i * LANES, LANES)
                signal, doutput = load(u, at, LANES), load(dy, at, LANES)
                drive = step * signal
                ddrive, dstep = zeros(u, LANES), zeros(u, LANES)
                for n in range(states):
                    here, rate = i * width + n * LANES, n * channels + first
                    dh = load(dstate, n * LANES, LANES) + doutput * get(C, row * states + n)
                    put(dC, partial + n, total(doutput * load(hs, here + width, LANES)))
                    put(dB, partial + n, total(dh * drive))
                    ddrive += dh * get(B, row * states + n)
                    dh *= load(decays, here, LANES)
                    store(dstate, n * LANES, dh)
                    dexponent = dh * load(hs, here, LANES)
                    dstep += dexponent * load(rates, rate, LANES)
                    add_to(dA, sample * states * channels + rate, dexponent * step)
                dstep = dstep / _LOG2_E + ddrive * signal
                if use_softplus:
                    raw = load(delta, at, LANES) + load(bias, first, LANES)
                    dstep = dstep / (1.0 + exp2(raw * -_LOG2_E))
                store(du, at, ddrive * step + doutput * load(D, first, LANES))
                store(ddelta, at, dstep)
                sum_dD += doutput * signal
                sum_dbias += dstep
        store(dD, task * LANES, sum_dD)
        store(dbias, task * LANES, sum_dbias)
