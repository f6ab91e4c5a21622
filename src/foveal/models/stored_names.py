"""Stores a Transformers model's tensors under the names that checkpoints on the hub have.

Transformers renames parameters between versions, but must go on reading the hub's checkpoints, so
each version can say what those call its parameters. Tensors are matched by name only.
"""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn

Names: TypeAlias = tuple[str, ...]

# CLIP's halves had these prefixes in Transformers 5.3, and have lost them since.
_HALVES = ("vision_model.", "text_model.")
# Swin computes it, and only some versions also store it.
_COMPUTED = "relative_position_index"

_ATTENTION = (
    (r"attention\.(?:attention|self)\.(q|k|v)(?:uery|ey|alue)\.", r"attention.\1_proj."),
    (r"attention\.output\.dense", "attention.o_proj"),
)
_MLP = ((r"intermediate\.dense", "mlp.fc1"), (r"output\.dense", "mlp.fc2"))
_SWIGLU = (("weights_in", "gate_proj up_proj"), ("weights_out", "down_proj"))
_VIT = ((r"^encoder\.layer\.", "layers."), *_ATTENTION, *_MLP)
# foveal's first release stored the names in memory. These turn the hub's into those of 5.27.
_IN_5_27: dict[str, Sequence[tuple[str, str]]] = {
    **dict.fromkeys(("vit", "deit", "ijepa", "vit_msn"), _VIT),
    **dict.fromkeys(("dinov2", "dinov2_with_registers"), (*_ATTENTION, *_SWIGLU)),
    **dict.fromkeys(("dinov3_vit", "dinov3_convnext"), ((r"^(layer|stages)\.", r"model.\1."),)),
    "swin": (*_ATTENTION, *_MLP, (r"self\.(relative_position_bias)_", r"\1.\1_")),
    "beit": (
        *_VIT,
        (r"attention\.attention\.", ""),
        (r"^encoder\.relative_position_bias\.", "shared_position_bias."),
    ),
}


class _Match(NamedTuple):
    """The same numbers, as the hub and the model hold them. Several parts are joined by rows."""

    hub: Names
    own: Names


class StoredNames:
    """Translates the keys under `prefix` of a dictionary, and leaves the others as they are.

    The values are tensors, or an optimizer's state for each parameter. Any may be absent.
    """

    def __init__(self, model: Any, build: Callable[[], nn.Module]) -> None:
        """`build` makes a model like it: a loaded one would answer with its own file's names."""
        with torch.device("meta"):
            self._matches = _find_matches(build())
        self._renamings = _IN_5_27.get(model.config.model_type, ())
        self._computed = {k: v for k, v in model.state_dict().items() if k.endswith(_COMPUTED)}

    def to_stored(self, values: Mapping[str, Any], prefix: str) -> dict[str, Any]:
        inside, result = _split(values, prefix)
        for hub, own in self._matches:
            parts = [inside.get(name) for name in own]
            # An optimizer's state is not joined: that would lose each part's own statistics.
            is_lossless = len(hub) == len(own) or all(isinstance(p, Tensor) for p in parts)
            if is_lossless and inside.keys() >= set(own):
                result |= _prefixed(_moved(inside, own, hub), prefix)
        return result | _prefixed(inside, prefix)

    def from_stored(self, values: Mapping[str, Any], prefix: str) -> dict[str, Any]:
        inside, result = _split(values, prefix)
        for hub, own in self._matches:
            if found := next((n for n in self._spellings(hub, own) if inside.keys() >= set(n)), ()):
                result |= _prefixed(_moved(inside, found, own), prefix)
        unknown = {name: value for name, value in inside.items() if not name.endswith(_COMPUTED)}
        is_weights = any(isinstance(value, Tensor) for value in values.values())
        return result | _prefixed(unknown | (self._computed if is_weights else {}), prefix)

    def _spellings(self, hub: Names, own: Names) -> list[Names]:
        in_5_27 = tuple(new for name in hub for new in _renamed(name, self._renamings))
        return [hub, own, in_5_27, *(tuple(half + name for name in hub) for half in _HALVES)]


class FixedNames:
    """Reads stored keys into a model of foveal's that has the names of Transformers 5.27."""

    def __init__(self, model_type: str) -> None:
        self._renamings = _IN_5_27[model_type]

    def from_stored(self, values: Mapping[str, Any], prefix: str) -> dict[str, Any]:
        inside, result = _split(values, prefix)
        for name in [*inside]:
            own = tuple(_renamed(name, self._renamings))
            result |= _prefixed(_moved(inside, (name,), own), prefix)
        return result


def add_stored_names(model: Any, build: Callable[[], nn.Module]) -> None:
    """Gives the engine its `stored_names`, and lets `load_state_dict` take stored weights."""
    model.stored_names = StoredNames(model, build)
    model.register_load_state_dict_pre_hook(_translate)


def with_own_names(model: nn.Module, stored: dict[str, Tensor]) -> dict[str, Tensor]:
    """Renames stored keys to those that the model's Transformers parts have in memory."""
    for name, module in model.named_modules():
        if hasattr(module, "stored_names"):
            stored = module.stored_names.from_stored(stored, name and f"{name}.")
    return stored


def _translate(model: Any, weights: dict[str, Tensor], prefix: str, *_: object) -> None:
    translated = model.stored_names.from_stored(weights, prefix)
    weights.clear()
    weights.update(translated)


def _find_matches(model: Any) -> list[_Match]:
    """Matches names by passing dummy tensors with numbered rows through Transformers' converter."""
    from transformers.core_model_loading import revert_weight_conversion

    dummies: dict[str, Tensor] = {}
    owners: list[str] = []
    for name, tensor in model.state_dict().items():
        if not name.endswith(_COMPUTED):
            rows = len(tensor) if tensor.ndim else 1
            numbers = torch.arange(len(owners), len(owners) + rows, device="cpu")
            dummies[name] = numbers.view(rows, *[1] * (tensor.ndim - 1))
            owners += [name] * rows
    try:
        converted: dict[str, Tensor] = revert_weight_conversion(model, dict(dummies))
    except (RuntimeError, ValueError, IndexError):  # It does more than move rows.
        converted = dummies
    sources: dict[Names, list[str]] = {}
    for name, numbers in sorted(converted.items(), key=lambda item: item[1].flatten()[:1].tolist()):
        own = tuple(dict.fromkeys(owners[number] for number in numbers.flatten().tolist()))
        sources.setdefault(own, []).append(name)
    return [
        _Match(tuple(map(_without_half, hub)), own)
        for own, hub in sources.items()
        if own and _are_equal([converted[n] for n in hub], [dummies[n] for n in own])
    ]


def _are_equal(first: list[Tensor], second: list[Tensor]) -> bool:
    """Whether both are the same rows, cut into parts of one size."""
    is_even = all(len({part.shape for part in parts}) == 1 for parts in (first, second))
    return is_even and torch.equal(torch.cat(first), torch.cat(second))


def _without_half(name: str) -> str:
    return name.partition(".")[2] if name.startswith(_HALVES) else name


def _renamed(name: str, renamings: Iterable[tuple[str, str]]) -> list[str]:
    """A replacement of several words cuts the tensor into as many parts."""
    names = [name]
    for pattern, replacement in renamings:
        words = replacement.split(" ")
        names = list(dict.fromkeys(re.sub(pattern, word, old) for old in names for word in words))
    return names


def _moved(values: dict[str, Any], old: Names, new: Names) -> dict[str, Any]:
    """Takes the old names out of `values`, and returns what they held under the new ones."""
    return dict(zip(new, _recut([values.pop(name) for name in old], len(new)), strict=True))


def _recut(parts: list[Any], count: int) -> list[Any]:
    """Splits the same rows into `count` parts. A scalar, such as a step count, is repeated."""
    first = parts[0]
    if len(parts) == count:
        return parts
    if isinstance(first, Mapping):
        slots = {key: _recut([part[key] for part in parts], count) for key in first}
        return [{key: slot[index] for key, slot in slots.items()} for index in range(count)]
    if isinstance(first, Tensor) and first.ndim:
        return [part.clone() for part in torch.cat(parts).tensor_split(count)]
    return [first] * count


def _split(values: Mapping[str, Any], prefix: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """The entries under the prefix, without it, and the others."""
    inside = {k.removeprefix(prefix): v for k, v in values.items() if k.startswith(prefix)}
    return inside, {k: v for k, v in values.items() if not k.startswith(prefix)}


def _prefixed(values: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    return {prefix + name: value for name, value in values.items()}
