"""Copies weights and optimizer state to unsharded tensors on the host, and back.

A snapshot is independent of the world size, strategy, device and memory format. A module whose
parameter names may change with its library keeps stable ones through `stored_names`.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Protocol, TypeAlias

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from foveal.engine.parallel import is_shard
from foveal.errors import InputError, listing
from foveal.optim.optimizers import trained_parameters

Tensors: TypeAlias = dict[str, Tensor]

_NOT_STATE = ("params", "fused", "foreach", "capturable", "lr_scale")


class StoredNames(Protocol):
    """A module's `stored_names`: translates the keys that begin with the module's `prefix`."""

    def to_stored(self, values: Mapping[str, Any], prefix: str) -> dict[str, Any]: ...

    def from_stored(self, values: Mapping[str, Any], prefix: str) -> dict[str, Any]: ...


def host_copies(tensors: Mapping[str, Any], is_main: bool) -> Tensors:
    """Gather shards and copy them to rank 0's host memory. Every rank must call this."""
    copies = {}
    for name, tensor in tensors.items():
        full = tensor.full_tensor() if is_shard(tensor) else tensor
        if is_main:
            copies[name] = full.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
    return copies


def copy_weights(model: nn.Module, is_main: bool) -> Tensors:
    """Return the model's weights and buffers on the host, under their stored names."""
    return _to_stored(model, host_copies(model.state_dict(), is_main))


@torch.no_grad()
def restore_weights(model: nn.Module, stored: Tensors) -> None:
    targets, stored = model.state_dict(), _from_stored(model, stored)
    differing = sorted(targets.keys() ^ stored.keys()) or [
        name for name, target in targets.items() if target.shape != stored[name].shape
    ]
    if differing:
        raise _mismatch(differing)
    for name, target in targets.items():
        target.copy_(_laid_out_like(target, stored[name]))


def pack_optimizer(optimizer: Optimizer, model: nn.Module) -> tuple[dict[str, Any], Tensors]:
    """Return the state as JSON, keyed by parameter name, and the tensors that it refers to."""
    names = {parameter: name for name, parameter in model.named_parameters()}
    tensors: Tensors = {}

    def pack(tensor: Tensor, path: str) -> dict[str, str]:
        tensors[path] = tensor
        return {"tensor": path}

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
    parts = {"state": state, "groups": groups}
    return {k: _map_tensors(pack, _to_stored(model, v), k) for k, v in parts.items()}, tensors


def unpack_optimizer(
    optimizer: Optimizer, model: nn.Module, packed: dict[str, Any], tensors: Tensors
) -> None:
    names = {parameter: name for name, parameter in model.named_parameters()}

    def unpack(value: Any) -> Any:
        if isinstance(value, dict) and value.keys() == {"tensor"}:
            return tensors[value["tensor"]]
        if isinstance(value, dict):
            return {key: unpack(item) for key, item in value.items()}
        return [unpack(item) for item in value] if isinstance(value, list) else value

    state, groups = (_from_stored(model, unpack(packed[key])) for key in ("state", "groups"))
    if unknown := sorted(state.keys() - set(names.values())):
        raise _mismatch(unknown)
    state_dict = optimizer.state_dict()
    state_dict["state"] = {
        index: _match_layout(state[names[parameter]], parameter)
        for index, parameter in enumerate(trained_parameters(optimizer))
        if names[parameter] in state
    }
    for group, live in zip(state_dict["param_groups"], optimizer.param_groups, strict=True):
        # A group is stored under its first parameter, and a library may have reordered them.
        if (known := next((p for p in live["params"] if names[p] in groups), None)) is not None:
            kept = {k: v for k, v in groups[names[known]].items() if k not in _NOT_STATE}
            group.update(_match_layout(kept, known))
    optimizer.load_state_dict(state_dict)


def _translators(model: nn.Module) -> list[tuple[StoredNames, str]]:
    modules: Iterable[tuple[str, Any]] = model.named_modules()
    return [
        (m.stored_names, name and f"{name}.") for name, m in modules if hasattr(m, "stored_names")
    ]


def _to_stored(model: nn.Module, values: dict[str, Any]) -> dict[str, Any]:
    for names, prefix in _translators(model):
        values = names.to_stored(values, prefix)
    return values


def _from_stored(model: nn.Module, values: dict[str, Any]) -> dict[str, Any]:
    for names, prefix in _translators(model):
        values = names.from_stored(values, prefix)
    return values


def _mismatch(differing: list[str]) -> InputError:
    return InputError(
        f"The checkpoint is of another model: they differ in {listing(differing)}. "
        "Restore the model, or start a new run in another folder."
    )


def _map_tensors(function: Callable[[Tensor, str], Any], value: Any, path: str = "") -> Any:
    """Apply `function` to each tensor in nested dicts and lists, and to its path."""
    if isinstance(value, dict):
        return {key: _map_tensors(function, item, f"{path}/{key}") for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_map_tensors(function, item, f"{path}/{i}") for i, item in enumerate(value)]
    return function(value, path) if isinstance(value, Tensor) else value


def _match_layout(state: Any, parameter: Tensor) -> Any:
    """Copy the state, giving tensors of the parameter's shape its strides, device and shards."""

    def copy(tensor: Tensor, _path: str) -> Tensor:
        matches = tensor.shape == parameter.shape and tensor.ndim > 0
        return _laid_out_like(parameter, tensor) if matches else tensor.clone()

    return _map_tensors(copy, state)


def _laid_out_like(target: Any, full: Tensor) -> Tensor:
    """Copy with the target's strides and shards, because fused optimizers read raw memory."""
    if is_shard(target):
        from torch.distributed.tensor import distribute_tensor

        mesh, placements = target.device_mesh, target.placements
        return distribute_tensor(full.clone(), mesh, placements, src_data_rank=None)
    return torch.empty_like(target, dtype=full.dtype).copy_(full)
