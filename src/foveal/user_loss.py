"""The function that `--loss package.module:function` names."""

from collections.abc import Mapping
from contextlib import suppress
from inspect import signature
from typing import Any

import torch
from torch import Tensor, nn

from foveal.errors import InputError
from foveal.registry import import_named


class UserLoss:
    """Calls it with the model's whole output and the targets, and checks what it returns."""

    def __init__(self, name: str, device: torch.device) -> None:
        self._name, function = name, import_named(name, "loss")
        self._function = function() if isinstance(function, type) else function  # As nn.L1Loss.
        if isinstance(self._function, nn.Module):
            self._function.to(device)
        try:
            with suppress(ValueError):  # Some built-in functions have no signature.
                signature(self._function).bind("output", "target")
        except TypeError:
            raise InputError(
                f"The loss '{name}' is not a function of the model's output and the targets."
            ) from None

    def __call__(self, output: Any, target: Any) -> dict[str, Tensor]:
        result = self._function(output, target)
        parts = dict(result) if isinstance(result, Mapping) else {"loss": result}
        if "loss" not in parts or not all(
            isinstance(p, Tensor) and not p.ndim for p in parts.values()
        ):
            raise InputError(
                f"The loss '{self._name}' must return the batch's mean loss as a scalar tensor, or "
                'a dictionary with that under "loss" and other scalars to log.'
            )
        if torch.is_grad_enabled() and not parts["loss"].requires_grad:
            raise InputError(f"The loss '{self._name}' has no gradient. Is the output detached?")
        return parts


def refuse_extra_outputs(output: Any) -> Tensor:
    """The model's output, if the built-in loss would drop nothing of it."""
    if not isinstance(output, Tensor):
        raise InputError(
            f"In training the model returns a {type(output).__name__}, of which only the logits "
            "would be used. Return those alone, or use the rest in a loss of your own: "
            "--loss package.module:function"
        )
    return output
