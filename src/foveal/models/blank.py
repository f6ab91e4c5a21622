"""Spares work on a model whose weights are about to be loaded."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from foveal.data.config import ImageSize, as_shape

# Tensor's methods, and those of torch.nn.init's functions that a mode sees whole.
_RANDOM_FILLS = ("uniform_", "normal_", "kaiming_uniform_")


class BlankParameters(TorchFunctionMode):
    """Fills parameters with zeros in place of random numbers, which take longer than loading.

    Buffers are left alone, as a file need not hold them.
    """

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__name__", None) in _RANDOM_FILLS:
            tensor = args[0] if args else kwargs.get("tensor")
            if isinstance(tensor, nn.Parameter):
                return nn.init.zeros_(tensor)
        return func(*args, **kwargs)


def trial_images(model: nn.Module, size: ImageSize) -> Tensor:
    """A batch for finding the shapes of a model's outputs. An empty one costs no arithmetic.

    foveal's heads take an empty one, but a backbone must say so: many reshape to a size of -1.
    """
    is_empty = any(getattr(part, "takes_empty_batch", False) for part in model.modules())
    return torch.zeros(0 if is_empty else 1, 3, *as_shape(size))
