"""Settings as someone gave them: a flat dictionary of dotted names, in layers that override."""

import os
from collections.abc import Mapping
from typing import Any, TypeAlias, TypeVar, get_origin

from foveal.config.recipe import Recipe
from foveal.errors import InputError, described
from foveal.settings import Settings

Fields: TypeAlias = dict[str, Any]
Kind = TypeVar("Kind", bound=Settings)

# Fields whose value is a dictionary. Any other dictionary at the top is a section.
_TABLES = {n for n, field in Recipe.model_fields.items() if get_origin(field.annotation) is dict}
# Ways to say one thing. A later layer that uses any replaces them all.
_RIVALS = (
    {"epochs", "steps", "budget"},
    {"schedule.warmup_epochs", "schedule.warmup_steps"},
    {"val_data", "val_share", "folds"},
)


def flatten(nested: Mapping[str, Any]) -> Fields:
    """The fields that are set, by their dotted names, with values as TOML would give them."""
    fields: Fields = {}
    for name, value in nested.items():
        if isinstance(value, Mapping) and name not in _TABLES and "." not in name:
            fields |= flatten({f"{name}.{inner}": item for inner, item in value.items()})
        elif not isinstance(value, type) and getattr(value, "ndim", 0) > 1:
            raise InputError(f"{name} cannot be {described(value)} of shape {tuple(value.shape)}.")
        elif value is not None:
            fields[name] = _plain(value)
    return fields


def nest(fields: Fields) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for name, value in fields.items():
        section, dot, inner = name.partition(".")
        if dot and isinstance(nested.setdefault(section, {}), dict):
            nested[section][inner] = value
        else:
            nested[name] = value
    return nested


def overlay(under: Fields, over: Fields) -> Fields:
    replaced = {name for rivals in _RIVALS if rivals & over.keys() for name in rivals}
    merged = {name: value for name, value in under.items() if name not in replaced}
    for name, value in over.items():
        both_tables = isinstance(value, dict) and isinstance(merged.get(name), dict)
        merged[name] = merged[name] | value if both_tables else value
    return merged


def override_recipe(recipe: Fields, flags: Fields) -> Fields:
    """A recipe's fold goes with its folds, if the flags choose other validation data."""
    merged = overlay(recipe, flags)
    if "folds" in recipe and "folds" not in merged and "fold" not in flags:
        merged.pop("fold", None)
    return merged


def to_settings(kind: type[Kind], fields: Fields) -> Kind:
    return kind.parse(nest(fields))


def to_fields(settings: Settings) -> Fields:
    return flatten(settings.model_dump())


def fill(settings: Kind, choices: Fields) -> Kind:
    """Give the unset fields these values."""
    return to_settings(type(settings), overlay(flatten(choices), to_fields(settings)))


def prefer(settings: Kind, given: Fields, choices: Fields) -> Kind:
    """Give these values, in place of the schema's defaults, to the fields that nobody has set."""
    unset = {name: value for name, value in flatten(choices).items() if name not in given}
    return to_settings(type(settings), to_fields(settings) | unset)


def _plain(value: Any) -> Any:
    if hasattr(type(value), "tolist"):  # NumPy's numbers and arrays, a tensor or a Series.
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    return os.fspath(value) if isinstance(value, os.PathLike) else value
