"""Reads YAML files as yacs does."""

import ast
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from foveal.errors import InputError, first_line
from foveal.files import read_text

_MAX_DEPTH = 4


def read_yaml(name: str | Path, including: tuple[Path, ...] = ()) -> dict[str, Any]:
    """Return the values by dotted key, merged over those of the files that BASE names."""
    path = Path(name).expanduser()
    if path.resolve() in including:
        raise InputError(f"{path} is its own BASE.")
    text = read_text(path)
    try:
        content = yaml.safe_load(text)
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        cause = f"line {mark.line + 1}: {error.problem}" if mark else first_line(error)  # type: ignore[union-attr]
        raise InputError(f"{path} is not valid YAML: {cause}.") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} holds no settings.")
    bases, values = content.pop("BASE", None) or [], dict[str, Any]()
    for base in filter(None, bases if isinstance(bases, list) else [bases]):
        values |= read_yaml(path.parent / str(base), (*including, path.resolve()))
    return values | dict(_leaves(content, ""))


def pairs(words: Sequence[str]) -> dict[str, Any]:
    if len(words) % 2:
        raise InputError("--opts takes pairs of a key and its value.")
    return dict(zip(words[::2], words[1::2], strict=True))


def typed(key: str, value: Any, default: Any) -> Any:
    """Convert a value to its default's type. YAML 1.1 reads 1e-5, None and (0.9, 0.999) as text."""
    if isinstance(default, str):
        return "" if value is None else str(value)
    value = _literal(value)
    if default is None and isinstance(value, str):
        raise InputError(f"{key} cannot be {value!r}. It takes numbers, or None.")
    if default is not None and not _is_like(value, default):
        raise InputError(f"{key} cannot be {value!r}. It takes a value like {default!r}.")
    return value


def _literal(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_literal(item) if isinstance(item, str) else item for item in value]
    if not isinstance(value, str):
        return value
    try:
        parsed = ast.literal_eval(value.capitalize() if value in ("true", "false") else value)
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return value
    return list(parsed) if isinstance(parsed, tuple) else parsed


def _is_like(value: Any, default: Any) -> bool:
    if isinstance(default, list):
        return isinstance(value, list) and all(_is_like(item, default[0]) for item in value)
    if isinstance(default, float):
        return type(value) in (int, float) and math.isfinite(value)
    return type(value) is type(default)


def _leaves(node: Mapping[Any, Any], above: str) -> Iterator[tuple[str, Any]]:
    for key, value in node.items():
        if isinstance(value, dict) and above.count(".") < _MAX_DEPTH:
            yield from _leaves(value, f"{above}{key}.")
        else:
            yield f"{above}{key}", value
