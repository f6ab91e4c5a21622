"""Custom operators that skip PyTorch's dispatcher where it has nothing to do.

A call through `torch.library.custom_op` passes between C++ and Python several times, which takes
as long as a small CPU kernel. Compilers, dispatch modes and special tensors need that path.
Eager calls on ordinary CPU tensors run the same functions under a plain autograd function.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet

_ORDINARY_KEYS = (
    DispatchKeySet(DispatchKey.CPU)
    | DispatchKeySet(DispatchKey.ADInplaceOrView)
    | DispatchKeySet(DispatchKey.AutogradCPU)
    | DispatchKeySet(DispatchKey.AutocastCPU)
).raw_repr()


class Operator:
    """A `torch.library.custom_op` that mutates nothing and takes its arguments by position.

    Only the first argument may be a list of tensors. An operator with no `register_autograd` is
    for a backward pass, with gradients off.
    """

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        self._registered = torch.library.custom_op(name, function, mutates_args=())
        self._function = self._eager = function
        self.register_fake = self._registered.register_fake

    def register_autograd(
        self, backward: Callable[..., Any], *, setup_context: Callable[..., None]
    ) -> None:
        self._registered.register_autograd(backward, setup_context=setup_context)
        self._eager = _differentiable(self._function, backward, setup_context)

    def __call__(self, *arguments: Any) -> Any:
        if torch.compiler.is_compiling() or _needs_dispatcher(arguments):
            return self._registered(*arguments)
        return self._eager(*arguments)


def custom_op(name: str) -> Callable[[Callable[..., Any]], Operator]:
    return partial(Operator, name)


def _flattened(first: Any, *rest: Any) -> tuple[Any, ...]:
    return (*first, *rest) if isinstance(first, list) else (first, *rest)


def _needs_dispatcher(arguments: Sequence[Any]) -> bool:
    tensors = [argument for argument in _flattened(*arguments) if isinstance(argument, Tensor)]
    return (
        torch._C._len_torch_dispatch_stack() > 0
        or torch._C._is_tracing()
        or torch.overrides.has_torch_function(tensors)
        or any(torch._C._dispatch_keys(tensor).raw_repr() & ~_ORDINARY_KEYS for tensor in tensors)
    )


def _differentiable(
    function: Callable[..., Any], backward: Callable[..., Any], setup_context: Callable[..., None]
) -> Callable[..., Any]:
    class FovealOperator(torch.autograd.Function):
        """Takes the arguments whole, and again flattened, as autograd looks into no list."""

        @staticmethod
        def forward(ctx: Any, arguments: Sequence[Any], *_: Any) -> Any:
            output = function(*arguments)
            setup_context(ctx, arguments, output)
            return output

        @staticmethod
        def backward(ctx: Any, *doutputs: Tensor) -> Any:
            return None, *_flattened(*backward(ctx, *doutputs))

    def call(*arguments: Any) -> Any:
        return FovealOperator.apply(arguments, *_flattened(*arguments))

    return call
