"""Applies the recipe's class_weights."""

from collections.abc import Mapping

import torch
from torch import Tensor

from foveal.data.names import normal_name
from foveal.errors import InputError, suggestion


def named_weights(given: Mapping[str, float], base: Mapping[str, float]) -> Tensor:
    """Each class's weight in `base`, times the one that is given for it."""
    weights = {name: float(weight) for name, weight in base.items()}
    for name, weight in given.items():
        if normal_name(name) not in weights:
            raise InputError(
                f"class_weights names '{name}', which is not a class.{suggestion(name, base)}"
            )
        weights[normal_name(name)] *= weight
    if not any(weights.values()):
        raise InputError("class_weights gives every class a weight of 0, so nothing can be learnt.")
    return torch.tensor(list(weights.values()))
