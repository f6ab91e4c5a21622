"""Describes a command's flags and positional arguments, for its help and its errors."""

import ast
import inspect
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import MISSING, fields
from itertools import pairwise
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NamedTuple, Union, get_args, get_origin

from pydantic.fields import FieldInfo
from tyro.conf import FlagCreatePairsOff, Positional, UseAppendAction

from foveal.settings import Settings

# What a value is called, where its type says too little. A section's field goes by its last part.
_VALUES = {
    "MODEL": "source teacher",
    "PATH": "data val_data out",
    "FILE": "exclude head_rows values",
    "MINUTES": "budget save_minutes time_limit",
    "SECONDS": "timeout",
    "STEPS": "log_every eval_every save_every",
    "PIXELS": "image_size",
    "GIB": "cache",
    "FRACTION": "val_share",
    "REGEX": "label_pattern pattern",
    "PATTERN": "freeze train_only no_decay",
    "TEXT": "text label_separator mask_suffix",
    "PROJECT": "wandb",
    "WEIGHTS": "weights",
    "CLASSES": "classes",
    "FIELD=A,B": "over",
}
_NAMED = {name: word for word, names in _VALUES.items() for name in names.split()}
_TYPED = {int: "N", float: "NUMBER", Path: "PATH"}


class Flag(NamedTuple):
    name: str
    """The field's, dotted in a section."""
    annotation: Any
    """What the parser reads it as."""
    help: str
    default: Any
    is_own: bool = False
    """Whether it is the command's own, and not a field of a config."""

    @property
    def is_positional(self) -> bool:
        return _has(self.annotation, Positional)

    @property
    def is_switch(self) -> bool:
        return _bare(self.annotation) is bool

    @property
    def is_required(self) -> bool:
        return self.default is MISSING

    @property
    def spellings(self) -> list[str]:
        section, dot, last = self.name.replace("_", "-").rpartition(".")
        has_opposite = self.is_switch and not _has(self.annotation, FlagCreatePairsOff)
        return [f"--{section}{dot}{no}{last}" for no in ("", "no-")[: 1 + has_opposite]]

    @property
    def value(self) -> str:
        """What stands for its value, as in N, PATH ... or {ddp,fsdp}."""
        word = _NAMED.get(self.name.rpartition(".")[2])
        if self.is_positional and word != "MODEL":
            word = self.name.upper()
        return _placeholder(self.annotation, word)

    @property
    def usage(self) -> str:
        if self.is_positional:
            return self.value
        if self.is_switch:
            return ", ".join(self.spellings[: 1 if self.default is False else 2])
        return f"{self.spellings[0]} {self.value}"


def own_flags(own: type) -> Iterator[Flag]:
    """The fields of a dataclass, each explained by the docstring under it."""
    texts = {
        ast.unparse(above.target): " ".join(str(ast.literal_eval(below.value)).split())
        for kind in reversed(own.__mro__[:-1])
        for above, below in pairwise(_definition(kind).body)
        if isinstance(above, ast.AnnAssign) and isinstance(below, ast.Expr)
    }
    for each in fields(own):
        default = each.default if each.default_factory is MISSING else None
        yield Flag(each.name, each.type, texts.get(each.name, ""), default, is_own=True)


def examples(own: type) -> list[str]:
    """The lines of a dataclass's docstring."""
    return (ast.get_docstring(_definition(own)) or "").splitlines()


def config_flags(config: type[Settings], without: Sequence[str] = ()) -> Iterator[Flag]:
    parts = [kind for kind in config.__mro__ if issubclass(kind, Settings) and kind is not Settings]
    for name in dict.fromkeys(name for part in parts for name in inspect.get_annotations(part)):
        info = config.model_fields[name]
        if isinstance(info.default, Settings):
            for inner, its in type(info.default).model_fields.items():
                if f"{name}.{inner}" not in without:
                    yield _config_flag(f"{name}.{inner}", its)
        elif name not in without:
            yield _config_flag(name, info)


def _config_flag(name: str, info: FieldInfo) -> Flag:
    kind = str if name.rpartition(".")[2] == "image_size" else info.annotation
    return Flag(name, kind, " ".join((info.description or "").split()), info.default)


def _definition(kind: type) -> Any:
    return ast.parse(textwrap.dedent(inspect.getsource(kind))).body[0]


def _has(annotation: Any, marker: Any) -> bool:
    return marker[int].__metadata__[0] in getattr(annotation, "__metadata__", ())


def _bare(annotation: Any) -> Any:
    """A type without its annotations and its None."""
    if get_origin(annotation) in (Annotated, Union, UnionType):
        return _bare(next(each for each in get_args(annotation) if each is not NoneType))
    return annotation


def _placeholder(annotation: Any, word: str | None) -> str:
    kind = _bare(annotation)
    origin, parts = get_origin(kind), get_args(kind)
    if origin is Literal:
        return "{" + ",".join(map(str, parts)) + "}"
    if origin is dict:
        return "NAME=VALUE ..."
    if origin is list and _has(annotation, UseAppendAction):
        return _placeholder(parts[0], word)
    if origin is list or ... in parts:
        return f"{_placeholder(parts[0], word)} ..."
    if origin is tuple:
        return " ".join(_placeholder(part, word) for part in parts)
    return word or _TYPED.get(kind, "NAME")
