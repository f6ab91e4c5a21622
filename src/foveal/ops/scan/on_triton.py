"""The scan on GPUs. A program takes one sample and a few channels, and scans a chunk at a time.

There are no atomics, so the backward pass is always deterministic.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from foveal.ops.scan import CHUNK

BLOCK = 8
"""The channels of one program."""

# Triton would compile again whenever one of these became 1 or a multiple of 16.
_VARYING = ["length"]


def forward(inputs: list[Tensor], use_softplus: bool, reverse: bool) -> tuple[Tensor, Tensor]:
    inputs = [tensor.contiguous() for tensor in inputs]
    u, (batch, length, channels), states = inputs[0], inputs[0].shape, inputs[2].shape[1]
    y = torch.empty_like(u)
    kept = u.new_empty(batch, triton.cdiv(length, CHUNK), states, channels, dtype=torch.float32)
    forward_kernel[batch, triton.cdiv(channels, BLOCK)](
        *inputs, y, kept, length, channels, states, **constants(states, use_softplus, reverse)
    )
    return y, kept


def backward(
    inputs: list[Tensor], kept: Tensor, dy: Tensor, use_softplus: bool, reverse: bool
) -> list[Tensor]:
    inputs = [tensor.contiguous() for tensor in inputs]
    (batch, length, channels), states = dy.shape, kept.shape[2]
    blocks = triton.cdiv(channels, BLOCK)
    du, ddelta = torch.empty_like(inputs[0]), torch.empty_like(inputs[1])
    dA = kept.new_empty(batch, channels, states)
    dB, dC = (kept.new_empty(batch, blocks, length, states) for _ in range(2))
    dD, dbias = (kept.new_empty(batch, channels) for _ in range(2))
    backward_kernel[batch, blocks](
        *(*inputs, kept.contiguous(), dy.contiguous(), du, ddelta, dA, dB, dC, dD, dbias),
        *(length, channels, states),
        **constants(states, use_softplus, reverse),
    )
    return [du, ddelta, dA.sum(0), dB.sum(1), dC.sum(1), dD.sum(0), dbias.sum(0)]


def constants(states: int, use_softplus: bool, reverse: bool) -> dict[str, Any]:
    sizes = {"CHUNK": CHUNK, "BLOCK": BLOCK, "STATES": triton.next_power_of_2(states)}
    return {**sizes, "SOFTPLUS": use_softplus, "REVERSE": reverse}


@triton.jit
def _compose(
    decay: tl.tensor, drive: tl.tensor, later_decay: tl.tensor, later_drive: tl.tensor
) -> tuple[tl.tensor, ...]:
    return decay * later_decay, drive * later_decay + later_drive


@triton.jit
def _read(
    pointer: tl.tensor,
    rows: tl.tensor,
    row_is_real: tl.tensor,
    columns: tl.tensor,
    width: tl.tensor,
) -> tl.tensor:
    is_real = row_is_real[:, None] & (columns < width)[None, :]
    return tl.load(pointer + rows[:, None] * width + columns[None, :], is_real, 0.0).to(tl.float32)


@triton.jit
def _write(
    pointer: tl.tensor,
    rows: tl.tensor,
    row_is_real: tl.tensor,
    columns: tl.tensor,
    width: tl.tensor,
    tile: tl.tensor,
) -> None:
    is_real = row_is_real[:, None] & (columns < width)[None, :]
    tl.store(pointer + rows[:, None] * width + columns[None, :], tile, is_real)


@triton.jit
def _steps(raw: tl.tensor, is_real: tl.tensor, SOFTPLUS: tl.constexpr) -> tl.tensor:
    """Load the step sizes. They are zero past the end, where the state must not change."""
    if SOFTPLUS:
        small = tl.exp(-tl.abs(raw))
        # 1 + small would round away most of a tiny step.
        series = small * (1 - small * (0.5 - small / 3))
        raw = tl.where(raw > 0, raw, 0.0) + tl.where(small < 0.01, series, tl.log(1 + small))
    return tl.where(is_real[:, None], raw, 0.0)


@triton.jit(do_not_specialize=_VARYING)
def forward_kernel(
    u: tl.tensor,
    delta: tl.tensor,
    A: tl.tensor,
    B: tl.tensor,
    C: tl.tensor,
    D: tl.tensor,
    bias: tl.tensor,
    y: tl.tensor,
    kept: tl.tensor,
    length: tl.tensor,
    channels: tl.tensor,
    states: tl.tensor,
    CHUNK: tl.constexpr,
    BLOCK: tl.constexpr,
    STATES: tl.constexpr,
    SOFTPLUS: tl.constexpr,
    REVERSE: tl.constexpr,
) -> None:
    sample, chunks = tl.program_id(0).to(tl.int64), tl.cdiv(length, CHUNK)
    i, e, n = (
        tl.arange(0, CHUNK),
        tl.program_id(1) * BLOCK + tl.arange(0, BLOCK),
        tl.arange(0, STATES),
    )
    rates = _read(A, e, e < channels, n, states)
    skip = tl.load(D + e, e < channels, 0.0).to(tl.float32)[None, :]
    shift = tl.load(bias + e, e < channels, 0.0).to(tl.float32)[None, :]
    state = tl.zeros((BLOCK, STATES), tl.float32)
    for chunk in range(chunks):
        _write(
            kept, (sample * chunks + chunk) * states + n, n < states, e, channels, tl.trans(state)
        )
        count = chunk * CHUNK + i
        rows, is_real = sample * length + (length - 1 - count if REVERSE else count), count < length
        signal = _read(u, rows, is_real, e, channels)
        step = _steps(_read(delta, rows, is_real, e, channels) + shift, is_real, SOFTPLUS)
        drive = (step * signal)[:, :, None] * _read(B, rows, is_real, n, states)[:, None, :]
        decay = tl.exp(step[:, :, None] * rates[None, :, :])
        carried, driven = tl.associative_scan((decay, drive), 0, _compose)
        hs = carried * state[None, :, :] + driven
        output = tl.sum(hs * _read(C, rows, is_real, n, states)[:, None, :], 2) + skip * signal
        _write(y, rows, is_real, e, channels, output)
        state = tl.sum(tl.where((i == CHUNK - 1)[:, None, None], hs, 0.0), 0)


@triton.jit(do_not_specialize=_VARYING)
def backward_kernel(
    u: tl.tensor,
    delta: tl.tensor,
    A: tl.tensor,
    B: tl.tensor,
    C: tl.tensor,
    D: tl.tensor,
    bias: tl.tensor,
    kept: tl.tensor,
    dy: tl.tensor,
    du: tl.tensor,
    ddelta: tl.tensor,
    dA: tl.tensor,
    dB: tl.tensor,
    dC: tl.tensor,
    dD: tl.tensor,
    dbias: tl.tensor,
    length: tl.tensor,
    channels: tl.tensor,
    states: tl.tensor,
    CHUNK: tl.constexpr,
    BLOCK: tl.constexpr,
    STATES: tl.constexpr,
    SOFTPLUS: tl.constexpr,
    REVERSE: tl.constexpr,
) -> None:
    sample, chunks = tl.program_id(0).to(tl.int64), tl.cdiv(length, CHUNK)
    i, e, n = (
        tl.arange(0, CHUNK),
        tl.program_id(1) * BLOCK + tl.arange(0, BLOCK),
        tl.arange(0, STATES),
    )
    own = (sample * tl.num_programs(1) + tl.program_id(1)) * length
    rates = _read(A, e, e < channels, n, states)
    skip = tl.load(D + e, e < channels, 0.0).to(tl.float32)[None, :]
    shift = tl.load(bias + e, e < channels, 0.0).to(tl.float32)[None, :]
    dstate, sum_dA = tl.zeros((BLOCK, STATES), tl.float32), tl.zeros((BLOCK, STATES), tl.float32)
    sum_dD, sum_dbias = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for from_end in range(chunks):
        chunk = chunks - 1 - from_end
        count = chunk * CHUNK + i
        position, is_real = length - 1 - count if REVERSE else count, count < length
        rows = sample * length + position
        signal, doutput = (
            _read(u, rows, is_real, e, channels),
            _read(dy, rows, is_real, e, channels),
        )
        raw = _read(delta, rows, is_real, e, channels) + shift
        step, b = _steps(raw, is_real, SOFTPLUS), _read(B, rows, is_real, n, states)[:, None, :]
        drive = (step * signal)[:, :, None] * b
        decay = tl.exp(step[:, :, None] * rates[None, :, :])
        state = _read(kept, (sample * chunks + chunk) * states + n, n < states, e, channels)
        carried, driven = tl.associative_scan((decay, drive), 0, _compose)
        hs = carried * tl.trans(state)[None, :, :] + driven

        # A state's gradient is its own output's, plus the next state's through the next decay.
        has_next = count + 1 < length
        next_raw = _read(delta, rows + (-1 if REVERSE else 1), has_next, e, channels) + shift
        next_decay = tl.exp(_steps(next_raw, has_next, SOFTPLUS)[:, :, None] * rates[None, :, :])
        direct = doutput[:, :, None] * _read(C, rows, is_real, n, states)[:, None, :]
        carried, driven = tl.associative_scan((next_decay, direct), 0, _compose, reverse=True)
        dhs = carried * dstate[None, :, :] + driven
        dstate = tl.sum(tl.where((i == 0)[:, None, None], dhs, 0.0), 0)

        dexponent, ddrive = dhs * (hs - drive), tl.sum(dhs * b, 2)
        dstep = tl.sum(dexponent * rates[None, :, :], 2) + ddrive * signal
        if SOFTPLUS:
            dstep = dstep * tl.sigmoid(raw)
        _write(du, rows, is_real, e, channels, ddrive * step + doutput * skip)
        _write(ddelta, rows, is_real, e, channels, dstep)
        _write(dB, own + position, is_real, n, states, tl.sum(dhs * (step * signal)[:, :, None], 1))
        _write(dC, own + position, is_real, n, states, tl.sum(hs * doutput[:, :, None], 1))
        sum_dA += tl.sum(dexponent * step[:, :, None], 0)
        sum_dD += tl.sum(doutput * signal, 0)
        sum_dbias += tl.sum(dstep, 0)
    _write(dA, sample * channels + e, e < channels, n, states, sum_dA)
    tl.store(dD + sample * channels + e, sum_dD, e < channels)
    tl.store(dbias + sample * channels + e, sum_dbias, e < channels)
