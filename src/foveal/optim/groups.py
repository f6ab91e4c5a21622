"""Sorts parameters into groups by weight decay and by share of the rate."""

from collections.abc import Collection
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from foveal.errors import InputError
from foveal.optim.config import OptimConfig


def parameter_groups(model: nn.Module, config: OptimConfig) -> list[dict[str, Any]]:
    """Each group's "lr_scale" multiplies the schedule's rate."""
    exempt: Collection[str] = getattr(model, "no_weight_decay", tuple)()
    scales = _layer_scales(model, config.layer_decay)
    members: dict[tuple[float, float], list[nn.Parameter]] = {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            decays = parameter.ndim > 1 and not any(fnmatchcase(name, rule) for rule in exempt)
            key = (config.weight_decay if decays else 0.0, scales.get(name, 1.0))
            members.setdefault(key, []).append(parameter)
    if not members:
        raise InputError("The model has no parameter to train.")
    return [
        {"params": parameters, "weight_decay": decay, "lr_scale": scale}
        for (decay, scale), parameters in members.items()
    ]


def _layer_scales(model: Any, decay: float) -> dict[str, float]:
    if decay == 1:
        return {}
    layers = _layer_numbers(model)
    last = max(layers.values())
    if last == 0:
        raise InputError("layer_decay has no effect, because the model has a single layer.")
    return {name: decay ** (last - layer) for name, layer in layers.items()}


def _layer_numbers(model: Any) -> dict[str, int]:
    """The model's own idea of its layers if it has one, as timm's do; else its modules in order."""
    if hasattr(model, "group_matcher"):
        from timm.models import group_parameters

        return dict(group_parameters(model, model.group_matcher(coarse=False), reverse=True))
    owners: dict[str, int] = {}
    return {
        name: owners.setdefault(name.rpartition(".")[0], len(owners))
        for name, _ in model.named_parameters()
    }
