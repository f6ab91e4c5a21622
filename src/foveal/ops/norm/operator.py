"""`rms_norm`: one custom operator on the CPU, and PyTorch's elsewhere."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from foveal.ops import backends
from foveal.ops.dispatch import custom_op
from foveal.ops.fusion import can_fuse
from foveal.ops.norm import LANES


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Normalises the last dimension."""
    suits = can_fuse("rms_norm", x, LANES) and weight.shape == x.shape[-1:]
    if not (suits and x.dtype == weight.dtype == backends.working_dtype(x)):
        return _reference([x, weight], eps)
    normalised: Tensor = _norm(x, weight, eps)
    return normalised


def _reference(inputs: list[Tensor], eps: float) -> Tensor:
    x, weight = inputs
    return functional.rms_norm(x, [len(weight)], weight, eps)


@custom_op("foveal::rms_norm")
def _norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    from foveal.ops.norm import on_numba

    # A copy, as FSDP cannot free a parameter that NumPy has seen.
    return on_numba.forward(x.contiguous(), weight.clone(), eps)


@custom_op("foveal::rms_norm_backward")
def _norm_backward(x: Tensor, weight: Tensor, dy: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    from foveal.ops.norm import on_numba

    return on_numba.backward(x.contiguous(), weight.clone(), dy.contiguous(), eps)


def _setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.eps = inputs[2]


def _backward(ctx: Any, dy: Tensor) -> Any:
    inputs = ctx.saved_tensors
    if torch.is_grad_enabled():
        reference = partial(_reference, eps=ctx.eps)
        return *backends.differentiable_gradients(reference, inputs, dy), None
    return *_norm_backward(*inputs, dy, ctx.eps), None


_norm.register_autograd(_backward, setup_context=_setup_context)
_norm.register_fake(lambda x, *_: x.new_empty(x.shape))
_norm_backward.register_fake(lambda x, weight, *_: tuple(backends.gradient_shapes([x, weight])))
