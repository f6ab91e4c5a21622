"""Builds an optimizer, and steps it unless the step is to be skipped."""

import inspect
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from foveal.errors import InputError, first_line, suggestion
from foveal.optim.adahessian import AdaHessian
from foveal.optim.adam import FusedAdam
from foveal.optim.config import OptimConfig
from foveal.optim.groups import parameter_groups
from foveal.settings import resolved

FUSED: dict[str, Any] = {
    "adamw": partial(FusedAdam, decoupled_weight_decay=True),
    "adam": FusedAdam,
    "sgd": torch.optim.SGD,
}
SECOND_ORDER = "adahessian"


def build_optimizer(
    model: nn.Module, config: OptimConfig, peak_lr: float, is_sharded: bool = False
) -> Optimizer:
    name, groups = resolved(config.optimizer), parameter_groups(model, config)
    factory = _factory(name, is_sharded)
    options = _options(name, factory, config)
    try:
        optimizer: Optimizer = factory(groups, lr=peak_lr, **options)
    except ValueError as error:
        raise InputError(f"The optimizer '{name}' refuses its settings: {error}.") from error
    _apply_fixes(name, optimizer)
    return optimizer


def trained_parameters(optimizer: Optimizer) -> list[nn.Parameter]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def set_lr(optimizer: Optimizer, lr: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = lr * group["lr_scale"]


def step_if(optimizer: Optimizer, finite: Tensor) -> None:
    """Step only if `finite`. Fused optimizers and Muon skip on the device; others synchronise."""
    # That form of Muon rounds differently, and a deterministic run keeps the bits it began with.
    may_gate = finite.is_cuda and not torch.are_deterministic_algorithms_enabled()
    if optimizer.defaults.get("fused") and finite.device.type != "mps":
        optimizer.found_inf = (~finite).float()  # type: ignore[attr-defined]
        optimizer.step()
    elif may_gate and getattr(optimizer, "takes_finite", False):
        optimizer.step(finite)  # type: ignore[call-overload]
    elif finite.item():
        optimizer.step()


def _factory(name: str, is_sharded: bool) -> Any:
    if name in FUSED:
        # torch has no fused SGD for sharded tensors.
        return partial(FUSED[name], fused=not (is_sharded and name == "sgd"))
    if name == SECOND_ORDER:
        return AdaHessian
    from timm.optim import get_optimizer_class, list_optimizers

    known = [str(known) for known in list_optimizers()]
    if name not in known:
        raise InputError(f"There is no optimizer '{name}'.{suggestion(name, known)}")
    if name.startswith("kron"):
        raise InputError(f"'{name}' keeps random state of its own, so its runs could not resume.")
    try:
        factory = get_optimizer_class(name)
    except (ImportError, AssertionError) as error:
        raise InputError(f"The optimizer '{name}' is not installed: {first_line(error)}") from error
    if name.endswith("muon"):
        from foveal.optim.muon import Muon

        # timm binds what a name implies, such as Nesterov's momentum, in a partial.
        return partial(Muon, **getattr(factory, "keywords", {}))
    return factory


def _options(name: str, factory: Any, config: OptimConfig) -> dict[str, Any]:
    takes = inspect.signature(factory).parameters
    tunable = {"betas", "eps", "momentum", "nesterov", "amsgrad"}
    options = config.model_dump(include=tunable, exclude_defaults=True)
    if unknown := sorted(options.keys() - takes.keys()):
        raise InputError(f"{unknown[0]} has no effect with the optimizer '{name}'.")
    count = len(takes["betas"].default or (0, 0)) if "betas" in options else 0
    if len(options.get("betas", ())) != count:
        raise InputError(f"The optimizer '{name}' takes {count} betas.")
    if "nesterov" in takes and not name.startswith("n"):
        # timm enables it by default for some optimizers whose names do not say so.
        options["nesterov"] = config.nesterov
    if "momentum" in takes and takes["momentum"].default == 0:
        options.setdefault("momentum", 0.9)
    return options


def _apply_fixes(name: str, optimizer: Optimizer) -> None:
    weights = trained_parameters(optimizer)
    if name == "sgd" and optimizer.defaults["momentum"]:
        # Otherwise fused SGD's momentum stays uninitialised if its first step is skipped.
        for weight in weights:
            optimizer.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
    elif name.endswith(("lars", "larc")):
        # timm applies the trust ratio only where there is weight decay, which may be nowhere.
        for group in list(optimizer.param_groups):
            vectors = [weight for weight in group["params"] if weight.ndim <= 1]
            matrices = [weight for weight in group["params"] if weight.ndim > 1]
            group.update(params=matrices or vectors, always_adapt=bool(matrices))
            if matrices and vectors:
                optimizer.add_param_group({**group, "params": vectors, "always_adapt": False})
