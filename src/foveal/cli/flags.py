"""A flag for every field of a config, and only the flags that were typed in the result."""

import inspect
import tomllib
from argparse import ArgumentParser
from collections.abc import Sequence
from dataclasses import field, fields, make_dataclass
from typing import Annotated, Any, TypeVar, get_origin

import tyro
from pydantic.fields import FieldInfo

from foveal.cli import COMMANDS
from foveal.errors import InputError
from foveal.files import nested_too_deeply, require_shallow
from foveal.settings import Settings

Own = TypeVar("Own")


def parse(
    command: str,
    arguments: Sequence[str],
    own: type[Own],
    config: type[Settings] = Settings,
    without: Sequence[str] = (),
) -> tuple[Own, dict[str, Any]]:
    """The command's `own` dataclass, and the typed fields of `config` by their dotted names."""
    parts = [kind for kind in config.__mro__ if issubclass(kind, Settings) and kind is not Settings]
    sections = {
        name: type(info.default)
        for name, info in config.model_fields.items()
        if isinstance(info.default, Settings)
    }
    top = [name for part in parts for name in inspect.get_annotations(part)]
    flags = [_flag(n, config.model_fields[n]) for n in top if n not in (*sections, *without)]
    groups = [(name, _section(kind)) for name, kind in sections.items()]
    members: list[Any] = [("own", Annotated[own, tyro.conf.arg(name="")]), *groups, *flags]
    parsed: Any = tyro.cli(
        make_dataclass("Arguments", members),
        args=arguments,
        prog=f"foveal {command}",
        description=COMMANDS[command],
        config=(tyro.conf.DisallowNone,),
    )
    return parsed.own, _typed(parsed, "") | {
        name: value
        for section in sections
        for name, value in _typed(getattr(parsed, section), f"{section}.").items()
    }


def named_task(arguments: Sequence[str]) -> str | None:
    """The value of --task, which must be known first, as a task may bring flags of its own."""
    parser = ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--task", nargs="?")
    task: str | None = parser.parse_known_args(arguments)[0].task
    return task


def _section(config: type[Settings]) -> type:
    flags = [_flag(name, info) for name, info in config.model_fields.items()]
    return make_dataclass(config.__name__, flags, namespace={"__doc__": config.__doc__})


def _flag(name: str, info: FieldInfo) -> tuple[str, Any, Any]:
    is_table = get_origin(info.annotation) is dict
    kind: Any = list[str] if is_table else str if name == "image_size" else info.annotation
    details = tyro.conf.arg(
        help=info.description,
        help_behavior_hint=f"(default: {info.default})" if info.default else "",
        metavar="NAME=VALUE ..." if is_table else None,
    )
    return name, Annotated[kind | None, details], field(default=None, metadata={"table": is_table})


def _typed(parsed: Any, prefix: str) -> dict[str, Any]:
    return {
        prefix + flag.name: _table(prefix + flag.name, value) if flag.metadata["table"] else value
        for flag in fields(parsed)
        if flag.metadata and (value := getattr(parsed, flag.name)) is not None
    }


def _table(name: str, pairs: list[str]) -> dict[str, Any]:
    table: dict[str, Any] = {}
    for pair in pairs:
        key, equals, text = pair.partition("=")
        if not equals:
            raise InputError(f"--{name.replace('_', '-')} takes NAME=VALUE pairs, not '{pair}'.")
        try:
            literal = text.lower() if text in ("True", "False") else text
            value = tomllib.loads(f"value = {literal}")["value"]
            # A column may be named 3.
            table[key] = text if name == "columns" and not isinstance(value, str) else value
        except tomllib.TOMLDecodeError:
            table[key] = text
        except RecursionError:
            raise nested_too_deeply(name) from None
    require_shallow(table, name)
    return table
