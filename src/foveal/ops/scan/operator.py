"""`selective_scan`: checks its inputs and dispatches to the reference, Numba or Triton."""

from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from foveal.errors import InputError
from foveal.ops import backends
from foveal.ops.backends import Backend
from foveal.ops.scan import CHUNK, reference

_NAME = "selective_scan"


def selective_scan(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    *,
    reverse: bool = False,
    backend: Backend | None = None,
) -> Tensor:
    """Mamba's selective scan, accumulated in float32 or better.

    With s = softplus(delta + delta_bias), h[t] = exp(s[t] A) h[t-1] + s[t] B[t] u[t], and the
    result is (C[t] . h[t] + D u[t]) silu(z[t]).

    Args:
        u, delta, z: (batch, channels, length). Fastest as transposed views, channels innermost.
        A: (channels, state), normally negative.
        B, C: (batch, state, length).
        D, delta_bias: (channels,).
        delta_softplus: Whether to apply the softplus.
        reverse: Scan from the last position to the first.
        backend: "reference", "numba" or "triton"; by default the fastest for the device.

    Returns:
        A tensor of u's shape and dtype.
    """
    optional = {"D": D, "z": z, "delta_bias": delta_bias}
    given = {name: tensor for name, tensor in optional.items() if tensor is not None}
    _check({"u": u, "delta": delta, "A": A, "B": B, "C": C, **given})
    D, bias = (A.new_zeros(len(A)) if vector is None else vector for vector in (D, delta_bias))
    inputs = [u.mT, delta.mT, A, B.mT, C.mT, D, bias]
    choice = backends.choose_backend(_NAME, backend, u)
    if choice == "reference":
        y: Tensor = reference.scan(inputs, delta_softplus, reverse)
    else:
        y = _scan(inputs, delta_softplus, reverse, choice)[0]
    return y.mT if z is None else (y.mT * functional.silu(z)).to(u.dtype)


def _check(tensors: dict[str, Tensor]) -> None:
    backends.check_tensors(_NAME, tensors)
    backends.check_shape(_NAME, "u", tensors["u"], batch=None, channels=None, length=None)
    batch, channels, length = tensors["u"].shape
    backends.check_shape(_NAME, "A", tensors["A"], channels=channels, state=None)
    state = tensors["A"].shape[1]
    if length == 0 or state == 0:
        raise InputError(f"{_NAME}: the length and the state size must be at least 1.")
    for name, tensor in tensors.items():
        if name in ("delta", "z"):
            backends.check_shape(_NAME, name, tensor, batch=batch, channels=channels, length=length)
        elif name in ("B", "C"):
            backends.check_shape(_NAME, name, tensor, batch=batch, state=state, length=length)
        elif name in ("D", "delta_bias"):
            backends.check_shape(_NAME, name, tensor, channels=channels)


@torch.library.custom_op("foveal::selective_scan", mutates_args=())
def _scan(
    inputs: list[Tensor], softplus: bool, reverse: bool, backend: str
) -> tuple[Tensor, Tensor]:
    y, kept = backends.launch(
        _NAME,
        backend,
        inputs[0],
        lambda name: _kernels(name).forward(inputs, softplus, reverse),
        # The reference's backward pass starts from the inputs, and reads no kept states.
        lambda: (reference.scan(inputs, softplus, reverse), _empty_states(inputs)),
    )
    return y.to(inputs[0].dtype).contiguous(), kept.contiguous()


@torch.library.custom_op("foveal::selective_scan_backward", mutates_args=())
def _scan_backward(
    inputs: list[Tensor], kept: Tensor, dy: Tensor, softplus: bool, reverse: bool, backend: str
) -> list[Tensor]:
    scan = partial(reference.scan, softplus=softplus, reverse=reverse)
    gradients = backends.launch(
        _NAME,
        backend,
        dy,
        lambda name: _kernels(name).backward(inputs, kept, dy, softplus, reverse),
        lambda: backends.reference_gradients(scan, inputs, dy),
    )
    return backends.typed_like(gradients, inputs)


def _kernels(backend: str) -> Any:
    return import_module(f"foveal.ops.scan.on_{backend}")


def _empty_states(inputs: list[Tensor]) -> Tensor:
    u, (batch, length, channels) = inputs[0], inputs[0].shape
    shape = (batch, (length + CHUNK - 1) // CHUNK, inputs[2].shape[1], channels)
    return u.new_empty(shape, dtype=backends.working_dtype(u))


@_scan.register_fake
def _scan_shapes(inputs: list[Tensor], *_: Any) -> tuple[Tensor, Tensor]:
    return inputs[0].new_empty(inputs[0].shape), _empty_states(inputs)


def _setup_context(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.save_for_backward(*inputs[0], output[1])
    ctx.mark_non_differentiable(output[1])
    ctx.options = inputs[1:]


def _backward(ctx: Any, dy: Tensor, _dkept: Tensor) -> Any:
    *inputs, kept = ctx.saved_tensors
    if torch.is_grad_enabled():
        scan = partial(reference.scan, softplus=ctx.options[0], reverse=ctx.options[1])
        return backends.differentiable_gradients(scan, inputs, dy), None, None, None
    return _scan_backward(inputs, kept, dy, *ctx.options), None, None, None


def _self_test(
    backend: Backend, device: torch.device, dtype: torch.dtype
) -> tuple[Tensor, list[Tensor]]:
    sequence, projection = (2, 9, CHUNK + 5), (2, 16, CHUNK + 5)
    shapes = (sequence, sequence, (9, 16), projection, projection, (9,), (9,))
    inputs = u, delta, A, B, C, D, bias = backends.self_test_inputs(device, dtype, *shapes)
    scan = partial(selective_scan, u, delta, -A.abs(), B, C, D, None, bias, True, backend=backend)
    return scan() + scan(reverse=True), inputs


_scan.register_autograd(_backward, setup_context=_setup_context)
_scan_backward.register_fake(backends.gradient_shapes)
backends.SELF_TESTS[_NAME] = _self_test
