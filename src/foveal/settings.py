"""The base of every config: frozen, strict about names, and quick to import."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import takewhile
from typing import Annotated, Any, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from foveal.errors import InputError, described, suggestion

Share = Annotated[float, Field(ge=0, le=1)]
PositiveShare = Annotated[float, Field(gt=0, le=1)]
ShareBelowOne = Annotated[float, Field(ge=0, lt=1)]

Location = Annotated[
    str,
    BeforeValidator(lambda value: os.fspath(value) if isinstance(value, os.PathLike) else value),
]

T = TypeVar("T")

_LONGEST_SHOWN = 200
# What a value should do, by the type of pydantic's finding or else by the type's first word.
_RULES = {
    "greater_than": "be greater than {gt}",
    "greater_than_equal": "be at least {ge}",
    "less_than": "be less than {lt}",
    "less_than_equal": "be at most {le}",
    "multiple_of": "be a multiple of {multiple_of}",
    "finite_number": "be a finite number",
    "literal_error": "be {expected}",
    "too_short": "have at least {min_length} values",
    "too_long": "have at most {max_length} values",
    "missing": "have more values",
    "string_too_short": "not be empty",
    "int": "be a whole number",
    "float": "be a number",
    "bool": "be true or false",
    "string": "be text",
    "path": "be a path",
    "tuple": "be a list",
    "list": "be a list",
    "dict": "be a table of names and values",
    "model": "be a table of names and values",
}


class Settings(BaseModel):
    """A field that is None is unset, and will be chosen from the data and the hardware."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        protected_namespaces=(),
        defer_build=True,
    )

    @classmethod
    def parse(cls, fields: Mapping[str, Any]) -> Self:
        with cls.plain_errors():
            return cls(**fields)

    @classmethod
    @contextmanager
    def plain_errors(cls) -> Iterator[None]:
        """Word pydantic's findings for the person who typed the fields."""
        try:
            yield
        except ValidationError as error:
            firsts: dict[object, str] = {}
            for problem in error.errors():  # One for a list, whose every item may be as wrong.
                place = takewhile(lambda part: isinstance(part, str), problem["loc"])
                firsts.setdefault(tuple(place), cls._explain(problem))
            problems = dict.fromkeys(firsts.values())
            raise InputError("\n".join(problems)) from None

    @classmethod
    def field_names(cls) -> Iterator[str]:
        """Every field, dotted when nested."""
        for name, field in cls.model_fields.items():
            if isinstance(field.default, Settings):
                yield from (f"{name}.{inner}" for inner in field.default.field_names())
            else:
                yield name

    def refuse_unused(self, condition: str, *names: str) -> None:
        """Refuse fields that were changed although, under `condition`, nothing reads them."""
        for name in names:
            if getattr(self, name) != type(self).model_fields[name].default:
                raise ValueError(f"{name} has no effect {condition}")

    def refuse_both(self, first: str, second: str) -> None:
        if getattr(self, first) is not None and getattr(self, second) is not None:
            raise ValueError(f"{first} and {second} exclude each other; give one of them")

    @classmethod
    def _explain(cls, problem: Mapping[str, Any]) -> str:
        name = ".".join(part for part in problem["loc"] if isinstance(part, str))
        is_item = any(isinstance(part, int) for part in problem["loc"])
        if problem["type"] == "extra_forbidden":
            return f"There is no field '{name}'.{suggestion(name, cls.field_names())}"
        if problem["type"] == "value_error":
            return f"{name}{': ' if name else ''}{str(problem['ctx']['error']).rstrip('.')}."
        if problem["type"] == "missing" and not is_item:
            return f"{name} is missing."
        if is_item and problem["type"] != "missing":
            name = f"A value of {name}"
        return f"{name} cannot be {_shown(problem['input'])}. {broken_rule(problem)}."


def broken_rule(problem: Mapping[str, Any]) -> str:
    """One of pydantic's findings, in the words of flags and recipes and not of Python's types."""
    kind, context = problem["type"], problem.get("ctx", {})
    if kind == "value_error":
        return str(context["error"]).rstrip(".")
    if rule := _RULES.get(kind) or _RULES.get(kind.partition("_")[0]):
        limits = {k: f"{v:g}" if isinstance(v, float) else v for k, v in context.items()}
        return f"It should {rule.format(**limits)}".replace(" 1 values", " one value")
    return re.sub(r"^(Input|String|Value) should", "It should", problem["msg"])


def damage(error: ValidationError) -> str:
    """Where a stored file first departs from its schema."""
    problem = error.errors()[0]
    place = ".".join(map(str, problem["loc"])) or "its content"
    return f"{place} is {'missing' if problem['type'] == 'missing' else 'wrong'}"


def _shown(value: object) -> str:
    """What a flag or a recipe could hold is spelt out. An array or a DataFrame would fill pages."""
    is_plain = isinstance(value, str | int | float | list | tuple | dict)
    return repr(value) if is_plain and len(repr(value)) < _LONGEST_SHOWN else described(value)


def resolved(value: T | None) -> T:
    """The value of a field that has been set by now."""
    if value is None:
        raise AssertionError("a field was read before it was chosen")
    return value
