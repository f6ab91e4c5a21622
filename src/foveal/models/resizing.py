"""Resizes trained position tables with a deterministic backward pass, which CUDA's lacks."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode


def deterministic_resizing() -> AbstractContextManager[object]:
    """Under deterministic algorithms, turns each bicubic resize that trains into two matmuls."""
    is_needed = torch.are_deterministic_algorithms_enabled() and torch.is_grad_enabled()
    return _ResizeByMatmul() if is_needed else nullcontext()


def resize_deterministically(model: nn.Module) -> None:
    """Puts the forward pass of another library's model under `deterministic_resizing`."""
    model.forward = partial(_call, model.forward)


def _call(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with deterministic_resizing():
        return forward(*args, **kwargs)


class _ResizeByMatmul(TorchFunctionMode):
    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        is_bicubic = func is functional.interpolate and kwargs.get("mode") == "bicubic"
        if is_bicubic and args[0].requires_grad:
            return _resize(args[0], **kwargs)
        return func(*args, **kwargs)


def _resize(grid: Tensor, size: Any, scale_factor: Any, **options: Any) -> Tensor:
    """A resize is linear and treats each axis alone, so its matrix is that of the identity."""

    def matrix(axis: int) -> Tensor:
        length = grid.shape[2 + axis]
        identity = torch.eye(length, device=grid.device)[None, None]
        target: dict[str, Any]
        if size is None:
            target = {"scale_factor": (_along(scale_factor, axis), 1.0)}
        else:
            target = {"size": (_along(size, axis), length)}
        resized: Tensor = functional.interpolate(identity, **target, **options)
        return resized[0, 0]

    with torch.autocast(grid.device.type, enabled=False):
        return (matrix(0) @ grid.float() @ matrix(1).T).to(grid.dtype)


def _along(value: Any, axis: int) -> Any:
    return value[axis] if isinstance(value, Sequence) else value
