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
        name = ".".join(str(part) for part in problem["loc"])
        if problem["type"] == "extra_forbidden":
            return f"There is no field '{name}'.{suggestion(name, cls.field_names())}"
        if problem["type"] == "value_error":
            return f"{name}{': ' if name else ''}{str(problem['ctx']['error']).rstrip('.')}."
        if problem["type"] == "missing":
            return f"{name} is missing."
        rule = re.sub(r"^(Input|String|Tuple|Value) should", "It should", problem["msg"])
        return f"{name} cannot be {_shown(problem['input'])}. {rule}."


def _shown(value: object) -> str:
    """What a flag or a recipe could hold is spelt out. An array or a DataFrame would fill pages."""
    is_plain = isinstance(value, str | int | float | list | tuple | dict)
    return repr(value) if is_plain and len(repr(value)) < _LONGEST_SHOWN else described(value)


def resolved(value: T | None) -> T:
    """The value of a field that has been set by now."""
    if value is None:
        raise AssertionError("a field was read before it was chosen")
    return value
