"""Reads `--over FIELD=A,B`, and names a folder after each combination of values."""

import hashlib
import json
import re
import tomllib
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, TypeAlias, get_origin

from pydantic import ConfigDict, TypeAdapter, ValidationError
from pydantic.fields import FieldInfo

from foveal.config.fields import Fields, overlay
from foveal.errors import InputError, suggestion
from foveal.files import nested_too_deeply
from foveal.reporting.ranking import value_text
from foveal.settings import Settings, broken_rule

Axes: TypeAlias = dict[str, list[Any]]
"""The values of each swept field, or of an entry of a table, as in model_args.depth."""

_FIXED = {
    "out": "each run gets a folder under --out",
    "devices": "each run gets one device",
    "device": "--devices shares the devices out",
    "task": "the scores of two tasks cannot be ranked together",
    "folds": "all runs share their folds. Give --folds K",
    "time_limit": "it limits the whole sweep",
    "extend": "a sweep cannot extend its runs",
    "dry_run": "it applies to the whole sweep",
}
_QUOTED_OR_SIGN = re.compile(r"""(?<![^\s,=\[{])("(?:\\.|[^"\\])*"|'[^']*')|[,\[\]{}()]""")
# Windows allows 260 characters in a path, and a run has checkpoints several folders deep.
_LONGEST_NAME, _LONGEST_VALUE = 80, 32


def parse_axes(words: Sequence[str], kind: type[Settings]) -> Axes:
    axes: Axes = {}
    for word in words:
        typed, equals, values = word.partition("=")
        if not equals:
            raise InputError(
                f"--over takes FIELD=A,B with no spaces, as in lr=1e-3,3e-3, not '{word}'. "
                "A recipe goes before it."
            )
        name, info, key = _find_field(typed, kind)
        if name in _FIXED:
            raise InputError(f"{name} cannot be swept, because {_FIXED[name]}.")
        if (axis := f"{name}.{key}" if key else name) in axes:
            raise InputError(f"--over names {axis} twice. Give its values once, with commas.")
        axes[axis] = []
        for text in _split(values):
            if not text:
                raise InputError(f"'{word}' has an empty value. Put no space after a comma.")
            if (value := _parse_value(axis, text, info, key)) in axes[axis]:
                raise InputError(f"--over gives {axis} the value {value_text(value)} twice.")
            axes[axis].append(value)
    return axes


def as_fields(values: Fields, kind: type[Settings]) -> Fields:
    """A combination as a recipe's fields, with entries put in their tables. None is left unset."""
    fields: Fields = {}
    for axis, value in values.items():
        name, _, key = _find_field(axis, kind)
        if value is not None:
            both = overlay({name: fields.get(name)}, {name: {key: value} if key else value})
            fields |= both
    return fields


def value_in(fields: Fields, axis: str, kind: type[Settings]) -> Any:
    """The value that these fields give the axis; None if they leave it to be chosen."""
    name, info, key = _find_field(axis, kind)
    value = fields.get(name, info.default if name == "seed" else None)
    return value.get(key) if key and value else value


def without_axes(fields: Fields, axes: Sequence[str], kind: type[Settings]) -> Fields:
    rest = dict(fields)
    for name, _, key in (_find_field(axis, kind) for axis in axes):
        table = rest.pop(name, None)
        if key and table and (others := {k: v for k, v in table.items() if k != key}):
            rest[name] = others
    return rest


def folder_name(values: Fields, taken: set[str]) -> str:
    """As in lr=0.001_seed=0, with a hash if that leaves something out, or if it is taken.

    Args:
        taken: Names in lower case, as many file systems do not tell cases apart.
    """
    texts = {axis: value_text(value) for axis, value in values.items() if value is not None}
    name = "_".join(
        f"{_safe(axis)}={_safe(text)[-_LONGEST_VALUE:]}" for axis, text in texts.items()
    )
    is_whole = name == "_".join(f"{axis}={text}" for axis, text in texts.items())
    if is_whole and 0 < len(name) <= _LONGEST_NAME and name.lower() not in taken:
        return name
    code = hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:8]
    return f"{name[: _LONGEST_NAME - len(code) - 1]}_{code}"


def _safe(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.+-]+", "-", text).rstrip(".-")


def _find_field(axis: str, kind: type[Settings]) -> tuple[str, FieldInfo, str]:
    """The field's dotted name, its schema, and the key if the axis is an entry of a table."""
    names, rest, section = [], axis, kind
    while True:
        part, _, rest = rest.partition(".")
        names.append(part.replace("-", "_"))
        info = section.model_fields.get(names[-1])
        if info and isinstance(info.default, Settings):
            section = type(info.default)
        elif info and (not rest or get_origin(info.annotation) is dict):
            return ".".join(names), info, rest
        else:
            known = list(kind.field_names())
            inner = [name for name in known if name.endswith(f".{axis}")]
            hint = suggestion(inner[0] if inner else axis, known)
            raise InputError(f"There is no field '{axis}' to sweep.{hint}")


def _split(text: str) -> Iterator[str]:
    """At the commas that lie outside brackets and quotes."""
    depth = start = 0
    for match in _QUOTED_OR_SIGN.finditer(text):
        depth += (match[0] in "[{(") - (match[0] in "]})")
        if match[0] == "," and depth <= 0:
            yield text[start : match.start()].strip()
            start = match.end()
    yield text[start:].strip()


def _parse_value(axis: str, text: str, info: FieldInfo, key: str) -> Any:
    """As the schema would store it, so that 1e-3 and 0.001 are one value."""
    schema: Any = Annotated[info.annotation, *info.metadata, None]
    adapter = TypeAdapter(schema, config=ConfigDict(allow_inf_nan=False))
    try:
        literal = _literal(text)
    except RecursionError:
        raise nested_too_deeply(axis) from None
    problems = []
    # A folder may be named 2024, and one word stands for a list of it.
    for reading in (literal, text, [literal]):
        try:
            checked = adapter.validate_python({key: reading} if key else reading)
        except ValidationError as error:
            problems.append(broken_rule(error.errors()[0]))
        else:
            value = adapter.dump_python(checked, mode="json")
            return value[key] if key else value
    hint = (
        suggestion(text, re.findall(r"'([\w-]+)'", problems[0])) if "' or '" in problems[0] else ""
    )
    raise InputError(f"{axis} cannot be '{text}'. {problems[0][0].upper()}{problems[0][1:]}.{hint}")


def _literal(text: str) -> Any:
    """TOML, in which words need no quotes."""
    try:
        return tomllib.loads(f"value = {text.lower() if text in ('True', 'False') else text}")[
            "value"
        ]
    except tomllib.TOMLDecodeError:
        is_list = text.startswith("[") and text.endswith("]")
        return [_literal(item) for item in _split(text[1:-1])] if is_list else text
