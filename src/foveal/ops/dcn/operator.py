"""`dcnv3`: checks its inputs and dispatches to the reference, Numba or Triton."""

from functools import partial
from importlib import import_module
from typing import Any, TypeAlias

import torch
from torch import Tensor

from foveal.errors import InputError
from foveal.ops import backends
from foveal.ops.backends import Backend
from foveal.ops.dcn import reference
from foveal.ops.dcn.window import Window
from foveal.ops.dispatch import custom_op

Pair: TypeAlias = int | tuple[int, int]

_NAME = "dcnv3"


def dcnv3(
    input: Tensor,
    offset: Tensor,
    mask: Tensor,
    kernel_size: Pair = 3,
    stride: Pair = 1,
    padding: Pair = 1,
    dilation: Pair = 1,
    groups: int = 1,
    offset_scale: float = 1.0,
    remove_center: bool = False,
    *,
    backend: Backend | None = None,
) -> Tensor:
    """InternImage's deformable convolution, accumulated in float32 or better.

    Each group of channels is a weighted sum of bilinear samples; outside the map they are zero.

    Args:
        input: (batch, height, width, channels).
        offset: (batch, rows, columns, groups * points * 2), in pixels. The points of the kernel
            go column by column, and each has its x before its y.
        mask: (batch, rows, columns, groups * points). The weights, which are used as they are.
        kernel_size, stride, padding, dilation: One number, or (vertical, horizontal).
        groups: How many groups of consecutive channels have their own offsets and weights.
        offset_scale: Multiplies the offsets, and stretches the kernel's grid too.
        remove_center: Leave out the middle point of an odd, square kernel.
        backend: "reference", "numba" or "triton"; by default the fastest for the device.

    Returns:
        (batch, rows, columns, channels), of the input's dtype.
    """
    window = Window(
        *_pair("kernel_size", kernel_size, 1),
        *_pair("stride", stride, 1),
        *_pair("padding", padding, 0),
        *_pair("dilation", dilation, 1),
        groups,
        int(bool(remove_center)),
    )
    _check(input, offset, mask, window)
    choice = backends.choose_backend(_NAME, backend, input)
    if choice == "reference":
        return reference.deform([input, offset, mask], window, offset_scale)
    output: Tensor = _deform(input, offset, mask, list(window), float(offset_scale), choice)
    return output


def _pair(name: str, value: Any, least: int) -> tuple[int, int]:
    # torch 2.9's compiler cannot trace a union of types.
    pair = tuple(value) if isinstance(value, (tuple, list)) else (value, value)
    if len(pair) != 2 or not all(isinstance(part, int) and part >= least for part in pair):
        raise InputError(f"{_NAME}: {name} must be one or two integers of {least} or more.")
    return pair


def _check(input: Tensor, offset: Tensor, mask: Tensor, window: Window) -> None:
    backends.check_tensors(_NAME, {"input": input, "offset": offset, "mask": mask})
    backends.check_shape(_NAME, "input", input, batch=None, height=None, width=None, channels=None)
    batch, height, width, channels = input.shape
    if not isinstance(window.groups, int) or window.groups < 1 or channels % window.groups:
        raise InputError(f"{_NAME}: {channels} channels do not form {window.groups} equal groups.")
    is_odd_square = window.height == window.width > 1 and window.height % 2 == 1
    if window.remove_center and not is_odd_square:
        raise InputError(f"{_NAME}: remove_center needs an odd, square kernel of 3 or more.")
    rows, columns = window.output_size(height, width)
    if min(rows, columns, height, width) < 1:
        raise InputError(f"{_NAME}: a map of {height} x {width} is too small for the kernel.")
    for name, tensor, numbers in (("offset", offset, 2), ("mask", mask, 1)):
        values = window.groups * window.point_count() * numbers
        backends.check_shape(
            _NAME, name, tensor, batch=batch, rows=rows, columns=columns, values=values
        )


@custom_op("foveal::dcnv3")
def _deform(
    value: Tensor, offset: Tensor, mask: Tensor, window: list[int], scale: float, backend: str
) -> Tensor:
    inputs = [value, offset, mask]
    output: Tensor = backends.launch(
        _NAME,
        backend,
        value,
        lambda name: _kernels(name).forward(inputs, Window(*window), scale),
        lambda: reference.deform(inputs, Window(*window), scale),
    )
    return backends.dense(output, value.dtype)


@custom_op("foveal::dcnv3_backward")
def _deform_backward(
    value: Tensor,
    offset: Tensor,
    mask: Tensor,
    doutput: Tensor,
    window: list[int],
    scale: float,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor]:
    inputs = [value, offset, mask]
    deform = partial(reference.deform, window=Window(*window), scale=scale)
    gradients = backends.launch(
        _NAME,
        backend,
        doutput,
        lambda name: _kernels(name).backward(inputs, doutput, Window(*window), scale),
        lambda: backends.reference_gradients(deform, inputs, doutput),
    )
    dvalue, doffset, dmask = backends.typed_like(gradients, inputs)
    return dvalue, doffset, dmask


def _kernels(backend: str) -> Any:
    return import_module(f"foveal.ops.dcn.on_{backend}")


@_deform.register_fake
def _deform_shape(value: Tensor, offset: Tensor, mask: Tensor, *_: Any) -> Tensor:
    return value.new_empty(*mask.shape[:3], value.shape[3])


@_deform_backward.register_fake
def _gradient_shapes(*arguments: Any) -> tuple[Tensor, ...]:
    return tuple(backends.gradient_shapes(list(arguments[:3])))


def _setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:3])
    ctx.options = inputs[3:]


def _backward(ctx: Any, doutput: Tensor) -> Any:
    inputs = list(ctx.saved_tensors)
    if torch.is_grad_enabled():
        deform = partial(reference.deform, window=Window(*ctx.options[0]), scale=ctx.options[1])
        return *backends.differentiable_gradients(deform, inputs, doutput), None, None, None
    return *_deform_backward(*inputs, doutput, *ctx.options), None, None, None


def _self_test(
    backend: Backend, device: torch.device, dtype: torch.dtype
) -> tuple[Tensor, list[Tensor]]:
    shapes = (2, 5, 7, 32), (2, 5, 7, 36), (2, 5, 7, 18)
    inputs = input, offset, mask = backends.self_test_inputs(device, dtype, *shapes)
    return dcnv3(input, offset, mask, groups=2, backend=backend), inputs


_deform.register_autograd(_backward, setup_context=_setup_context)
backends.SELF_TESTS[_NAME] = _self_test
