"""Copies weights and optimizer state to whole tensors on the host, and back.

A snapshot bears no trace of the process count, strategy, device or memory format.
"""

from collections.abc import Mapping
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from foveal.engine.parallel import is_shard
from foveal.errors import InputError, listing
from foveal.optim.optimizers import trained_parameters

Tensors: TypeAlias = dict[str, Tensor]

_NOT_STATE = ("params", "fused", "foreach", "capturable")


def host_copies(tensors: Mapping[str, Any], is_main: bool) -> Tensors:
    """Every process must call this, to gather the shards; only the main one keeps the copies."""
    copies = {}
    for name, tensor in tensors.items():
        whole = tensor.full_tensor() if is_shard(tensor) else tensor
        if is_main:
            copies[name] = whole.detach().to(
                "cpu", memory_format=torch.contiguous_format, copy=True
            )
    return copies


def copy_weights(model: nn.Module, is_main: bool) -> Tensors:
    """The model's weights and buffers on the host, under the names that they are stored by."""
    return host_copies(model.state_dict(), is_main)


@torch.no_grad()
def restore_weights(model: nn.Module, stored: Tensors) -> None:
    targets = model.state_dict()
    differing = sorted(targets.keys() ^ stored.keys()) or [
        name for name, target in targets.items() if target.shape != stored[name].shape
    ]
    if differing:
        raise InputError(
            f"The checkpoint is of another model: they differ in {listing(differing)}. "
            "Restore the model, or start a new run in another folder."
        )
    for name, target in targets.items():
        target.copy_(_laid_out_like(target, stored[name]))


def pack_optimizer(optimizer: Optimizer, model: nn.Module) -> tuple[dict[str, Any], Tensors]:
    """The state as JSON, by parameter name, and the tensors that the JSON refers to."""
    names = {parameter: name for name, parameter in model.named_parameters()}
    tensors: Tensors = {}

    def pack(value: Any, path: str) -> Any:
        if isinstance(value, Tensor):
            tensors[path] = value
            return {"tensor": path}
        if isinstance(value, dict):
            return {key: pack(item, f"{path}/{key}") for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [pack(item, f"{path}/{index}") for index, item in enumerate(value)]
        return value

    state = {names[p]: optimizer.state[p] for p in names if optimizer.state.get(p)}
    # Some optimizers, such as LAMB, count their steps in the group.
    groups = {
        names[group["params"][0]]: {
            key: value
            for key, value in group.items()
            if key not in _NOT_STATE and isinstance(value, int | float | Tensor)
        }
        for group in optimizer.param_groups
    }
    return {"state": pack(state, "state"), "groups": pack(groups, "groups")}, tensors


def unpack_optimizer(
    optimizer: Optimizer, model: nn.Module, packed: dict[str, Any], tensors: Tensors
) -> None:
    names = {parameter: name for name, parameter in model.named_parameters()}

    def unpack(value: Any, parameter: Tensor) -> Any:
        if isinstance(value, dict) and value.keys() == {"tensor"}:
            tensor = tensors[value["tensor"]]
            matches = tensor.shape == parameter.shape and tensor.ndim > 0
            return _laid_out_like(parameter, tensor) if matches else tensor.clone()
        if isinstance(value, dict):
            return {key: unpack(item, parameter) for key, item in value.items()}
        if isinstance(value, list):
            return [unpack(item, parameter) for item in value]
        return value

    state_dict = optimizer.state_dict()
    state_dict["state"] = {
        index: unpack(packed["state"][names[parameter]], parameter)
        for index, parameter in enumerate(trained_parameters(optimizer))
        if names[parameter] in packed["state"]
    }
    for group, live in zip(state_dict["param_groups"], optimizer.param_groups, strict=True):
        first = live["params"][0]
        group.update(unpack(packed["groups"].get(names[first], {}), first))
    optimizer.load_state_dict(state_dict)


def _laid_out_like(target: Any, whole: Tensor) -> Tensor:
    """Fused optimizers walk raw memory, so state must have its parameter's strides and shards."""
    if is_shard(target):
        from torch.distributed.tensor import distribute_tensor

        mesh, placements = target.device_mesh, target.placements
        return distribute_tensor(whole.clone(), mesh, placements, src_data_rank=None)
    return torch.empty_like(target, dtype=whole.dtype).copy_(whole)
