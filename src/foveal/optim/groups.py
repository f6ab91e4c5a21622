"""Freezes parameters, and groups the rest by weight decay and learning rate multiplier."""

from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase
from itertools import accumulate
from typing import Any

from torch import nn

from foveal.errors import InputError, listing, suggestion
from foveal.heads import head_keys
from foveal.optim.config import SWIN_PARTS, OptimConfig

# In Vim the mixer does the work of attention.
_ATTENTION = [f"{above}{name}" for above in ("", "*.") for name in ("attn", "attention", "mixer")]
_PARTS = {
    "offset_multiplier": ("deformable layers", ("*.dcn.offset", "*.dcn.center_feature_scale_*")),
    "backbone_multiplier": ("backbone", (*SWIN_PARTS, "backbone.body")),
    "text_multiplier": ("text encoder", ("text_encoder",)),
}


def freeze(model: nn.Module, config: OptimConfig) -> None:
    names = [name for name, _ in model.named_parameters()]
    trained = _select(names, config.train_only, "train_only")
    if config.attention_only:
        attention = {name for name in names if any(_matches(name, p) for p in _ATTENTION)}
        if not attention:
            raise InputError(
                "attention_only found no module named attn, attention or mixer. "
                "Name the parameters to train with train_only."
            )
        trained |= attention | {n for n in names if n.endswith("pos_embed")} | {*head_keys(model)}
    frozen = _select(names, config.freeze, "freeze")
    for name, parameter in model.named_parameters():
        if name in frozen or (trained and name not in trained):
            parameter.requires_grad_(False)


def parameter_groups(model: nn.Module, config: OptimConfig) -> list[dict[str, Any]]:
    """Build the optimizer's groups. Each one's "lr_scale" multiplies the learning rate."""
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    if not trained:
        raise InputError("The model has no parameter to train.")
    no_decay = _select(trained, config.no_decay, "no_decay")
    if not config.decay_all:
        own_list: Collection[str] = getattr(model, "no_weight_decay", tuple)()
        no_decay |= {name for name in trained if any(fnmatchcase(name, rule) for rule in own_list)}
        no_decay |= {name for name, weight in trained.items() if weight.ndim <= 1}
    scales = dict.fromkeys(trained, 1.0) | _layer_scales(model, config.layer_decay)
    for pattern, factor in sorted(config.lr_multipliers.items()):
        for name in _select(trained, [pattern], "lr_multipliers"):
            scales[name] *= factor

    for field, (part, patterns) in _PARTS.items():
        if (factor := getattr(config, field)) != 1:
            names = [name for name in scales if any(_matches(name, p) for p in patterns)]
            if not trained.keys() & names:
                raise InputError(f"{field} has no effect: the model trains no {part}.")
            scales |= {name: scales[name] * factor for name in names}
    members: dict[tuple[float, float], list[nn.Parameter]] = {}
    for name, weight in trained.items():
        decay = 0.0 if name in no_decay else config.weight_decay
        members.setdefault((decay, scales[name]), []).append(weight)
    return [
        {"params": weights, "weight_decay": decay, "lr_scale": scale}
        for (decay, scale), weights in members.items()
    ]


def _matches(name: str, pattern: str) -> bool:
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")


def _select(names: Collection[str], patterns: Iterable[str], field: str) -> set[str]:
    selected: set[str] = set()
    for pattern in patterns:
        found = {name for name in names if _matches(name, pattern)}
        if not found:
            modules = {
                name.rsplit(".", cut)[0] for name in names for cut in range(name.count(".") + 1)
            }
            hint = (
                suggestion(pattern, sorted(modules)) or f" They are named like {listing(names, 3)}."
            )
            raise InputError(
                f"The pattern '{pattern}' in {field} matches no trainable parameter.{hint}"
            )
        selected |= found
    return selected


def _layer_scales(model: Any, decay: float) -> dict[str, float]:
    if decay == 1:
        return {}
    layers = layer_numbers(model)
    last = max(layers.values())
    if last == 0:
        raise InputError("layer_decay has no effect, because the model has a single layer.")
    return {name: decay ** (last - layer) for name, layer in layers.items()}


def first_half(model: nn.Module) -> list[str]:
    """The fewest module names that cover the first half of the layers, and nothing else."""
    layers = layer_numbers(model)
    middle = max(layers.values()) / 2

    def owners(name: str) -> list[str]:
        return [*accumulate(name.split("."), "{}.{}".format)]

    later = {owner for name, layer in layers.items() if layer >= middle for owner in owners(name)}
    names = (next((each for each in owners(name) if each not in later), None) for name in layers)
    return [*dict.fromkeys(filter(None, names))]


def layer_numbers(model: Any) -> dict[str, int]:
    """Number the layers by `layer_number`, by timm's `group_matcher`, or in module order."""
    if hasattr(model, "layer_number"):
        return {name: model.layer_number(name) for name, _ in model.named_parameters()}
    if hasattr(model, "group_matcher"):
        from timm.models import group_parameters

        return dict(group_parameters(model, model.group_matcher(coarse=False), reverse=True))
    owners: dict[str, int] = {}
    return {
        name: owners.setdefault(name.rpartition(".")[0], len(owners))
        for name, _ in model.named_parameters()
    }
