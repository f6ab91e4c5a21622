"""Builds an optimizer, and steps it unless the step is to be skipped."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from foveal.errors import InputError, first_line, suggestion
from foveal.optim.adam import FusedAdam
from foveal.optim.config import OptimConfig
from foveal.optim.groups import parameter_groups
from foveal.settings import settled

FUSED: dict[str, Any] = {
    "adamw": partial(FusedAdam, decoupled_weight_decay=True),
    "adam": FusedAdam,
    "sgd": torch.optim.SGD,
}


def build_optimizer(model: nn.Module, config: OptimConfig) -> Optimizer:
    name, groups = settled(config.optimizer), parameter_groups(model, config)
    if name not in FUSED:
        return _from_timm(name, groups, config)
    options = {"momentum": 0.9} if name == "sgd" else {}
    optimizer: Optimizer = FUSED[name](groups, lr=config.lr, fused=True, **options)
    if options.get("momentum"):
        # Left to itself, fused SGD keeps uninitialised memory if its first step is skipped.
        for parameter in trained_parameters(optimizer):
            optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return optimizer


def trained_parameters(optimizer: Optimizer) -> list[nn.Parameter]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def set_rate(optimizer: Optimizer, rate: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = rate * group["lr_scale"]


def step_if(optimizer: Optimizer, finite: Tensor) -> None:
    """Fused optimizers skip on the device; for the others the host must read the flag."""
    if optimizer.defaults.get("fused") and finite.device.type != "mps":
        optimizer.found_inf = (~finite).float()  # type: ignore[attr-defined]
        optimizer.step()
    elif finite.item():
        optimizer.step()


def _from_timm(name: str, groups: list[dict[str, Any]], config: OptimConfig) -> Optimizer:
    from timm.optim import create_optimizer_v2, list_optimizers

    known = [str(known) for known in list_optimizers()]
    if name not in known:
        raise InputError(f"There is no optimizer '{name}'.{suggestion(name, known)}")
    try:
        return create_optimizer_v2(groups, name, lr=config.lr)
    except (ImportError, AssertionError) as error:
        raise InputError(f"The optimizer '{name}' is not installed: {first_line(error)}") from error
