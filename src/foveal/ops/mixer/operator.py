"""`mix_both_ways`: one custom operator on the CPU, and separate operations elsewhere."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from foveal.ops import backends
from foveal.ops.dispatch import custom_op
from foveal.ops.fusion import can_fuse
from foveal.ops.mixer import LANES, Direction, Projection, reference, unpack
from foveal.ops.scan import CHUNK

_SAVED = 5
"""The sum before the gate; and each direction's projection and kept states."""


def mix_both_ways(
    both: Tensor, ahead: Direction, back: Direction, x_projs: Sequence[Projection] = ()
) -> Tensor:
    """Convolves and scans a signal in each direction, and gates the sum.

    Args:
        both: (batch, length, 2 x channels): the signal, then the gate.
        x_projs: What to call in place of each product with `x_weight`. It rules out fusing.
    """
    inputs = [both, *ahead, *back]
    if x_projs or not can_fuse("mix_both_ways", both, 2 * LANES):
        return reference.mix(inputs, x_projs)
    working = backends.working_dtype(both)
    mixed: Tensor = _mix([tensor.to(working) for tensor in inputs])[0]
    return mixed.to(both.dtype)


@custom_op("foveal::mix_both_ways")
def _mix(inputs: list[Tensor]) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Returns the result, and then what the backward pass needs."""
    from foveal.ops.mixer import on_numba

    with torch.autocast("cpu", enabled=False):
        return tuple(on_numba.forward(inputs))  # type: ignore[return-value]


@custom_op("foveal::mix_both_ways_backward")
def _mix_backward(tensors: list[Tensor], dmixed: Tensor) -> list[Tensor]:
    from foveal.ops.mixer import on_numba

    inputs, saved = tensors[:-_SAVED], tensors[-_SAVED:]
    with torch.autocast("cpu", enabled=False):
        return backends.typed_like(on_numba.backward(inputs, saved, dmixed), inputs)


@_mix.register_fake
def _mix_shapes(inputs: list[Tensor]) -> tuple[Tensor, ...]:
    both, own, _ = unpack(inputs)
    (batch, length, _), (channels, states) = both.shape, own.A_log.shape
    sequence, projected = (batch, length, channels), (own.x_weight.shape[0], batch * length)
    kept = (batch * (channels // LANES), (length + CHUNK - 1) // CHUNK, states, LANES)
    shapes = [sequence, sequence, *[projected, kept] * 2]
    return tuple(both.new_empty(shape) for shape in shapes)


def _setup_context(ctx: Any, inputs: Any, output: Sequence[Tensor]) -> None:
    ctx.save_for_backward(*inputs[0], *output[1:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, dmixed: Tensor | None, *_: None) -> Any:
    tensors = list(ctx.saved_tensors)
    inputs = tensors[:-_SAVED]
    if dmixed is None:
        return ([None] * len(inputs),)
    if torch.is_grad_enabled():
        return (backends.differentiable_gradients(reference.mix, inputs, dmixed),)
    return (_mix_backward(tensors, dmixed),)


_mix.register_autograd(_backward, setup_context=_setup_context)
_mix_backward.register_fake(lambda tensors, _: backends.gradient_shapes(tensors[:-_SAVED]))
