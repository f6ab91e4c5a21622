"""A flag for every field of a config, and only the flags that were typed in the result."""

import tomllib
from argparse import ArgumentParser
from collections.abc import Sequence
from contextlib import redirect_stderr
from dataclasses import field, make_dataclass
from functools import reduce
from io import StringIO
from itertools import takewhile
from typing import Annotated, Any, TypeVar, get_origin

import tyro

from foveal.cli.flag_info import Flag, config_flags, examples, own_flags
from foveal.cli.help import Help
from foveal.cli.topics import COMMON_IN_TRAINING, COMMON_IN_USE
from foveal.errors import InputError, suggestion
from foveal.files import nested_too_deeply, require_shallow
from foveal.reporting.console import say
from foveal.settings import Settings

Own = TypeVar("Own")

_IN_WORDS = {"N": "a whole number", "NUMBER": "a number"}


def parse(
    command: str,
    arguments: Sequence[str],
    own: type[Own],
    config: type[Settings] = Settings,
    without: Sequence[str] = (),
    common: Sequence[str] | None = None,
) -> tuple[Own, dict[str, Any]]:
    """The command's `own` dataclass, and the typed fields of `config` by their dotted names.

    --help shows the docstring of `own` as examples, then its fields and the `common` ones.
    """
    flags = list(config_flags(config, without))
    if common is None:
        common = COMMON_IN_TRAINING if "lr" in config.model_fields else COMMON_IN_USE

    def describe() -> Help:
        return Help(command, examples(own), [*own_flags(own), *flags], common)

    words = [*takewhile(lambda word: word != "--", arguments)]
    if asked := [at for at, word in enumerate(words) if word in ("-h", "--help")]:
        _print_help(describe(), *words[asked[0] + 1 :][:1])
        raise SystemExit(0)
    kind = _dataclass(own, flags)
    if (parsed := _parsed(kind, arguments)) is None:
        say(f"error: {_mistake(describe(), kind, arguments)}\nSee foveal {command} --help.", "red")
        raise SystemExit(InputError.exit_status)
    return parsed.own, {
        flag.name: _table(flag.name, value) if _is_table(flag) else value
        for flag in flags
        if (value := reduce(getattr, flag.name.split("."), parsed)) is not None
    }


def named_task(arguments: Sequence[str]) -> str | None:
    """The value of --task, which must be known first, as a task may bring flags of its own."""
    parser = ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--task", nargs="?")
    task: str | None = parser.parse_known_args(arguments)[0].task
    return task


def _print_help(help: Help, topic: str = "-") -> None:
    page = help.page(topic)
    print(page or help.first_page(), flush=True)
    if page is None and not topic.startswith("-"):
        say(f"There is no topic '{topic}'.{suggestion(topic, help.topics)}", "yellow")


def _dataclass(own: type, flags: Sequence[Flag]) -> type:
    sections: dict[str, list[Any]] = {"": []}
    for flag in flags:
        section, _, name = flag.name.rpartition(".")
        sections.setdefault(section, []).append((name, _kind(flag) | None, field(default=None)))
    top = sections.pop("")
    groups = [(name, make_dataclass(name, members)) for name, members in sections.items()]
    members: list[Any] = [("own", Annotated[own, tyro.conf.arg(name="")]), *groups, *top]
    return make_dataclass("Arguments", members)


def _is_table(flag: Flag) -> bool:
    return get_origin(flag.annotation) is dict


def _kind(flag: Flag) -> Any:
    return list[str] if _is_table(flag) else flag.annotation


def _parsed(kind: type, arguments: Sequence[str], with_unknown: bool = False) -> Any:
    """None where tyro refuses the arguments. Its own account of that speaks of Python's types."""
    options: dict[str, Any] = {"return_unknown_args": with_unknown, "add_help": False}
    try:
        with redirect_stderr(StringIO()):
            return tyro.cli(kind, args=arguments, config=(tyro.conf.DisallowNone,), **options)
    except SystemExit:
        return None


def _mistake(help: Help, kind: type, arguments: Sequence[str]) -> str:
    known = {word: flag for flag in help.flags if not flag.is_positional for word in flag.spellings}
    for at, word in enumerate(takewhile(lambda word: word != "--", arguments)):
        if not word.startswith("--"):
            continue
        name, equals, value = word.partition("=")
        if (flag := known.get(name.replace("_", "-"))) is None:
            in_section = [each for each in known if each.endswith(f".{name[2:]}")]
            hint = suggestion(in_section[0] if in_section else name, known)
            return f"foveal {help.command} has no flag {name}.{hint}"
        following = takewhile(lambda word: not word.startswith("--"), arguments[at + 1 :])
        values = [value] if equals else [*following]
        alone = make_dataclass("Alone", [("value", _kind(flag))])
        if not flag.is_switch and _parsed(alone, ["--value", *values], True) is None:
            given = f", not '{' '.join(values)}'" if values else ""
            wanted = _IN_WORDS.get(flag.value, flag.value)
            return f"{name} takes {wanted}{given}.\n{flag.help}"
    _, extra = _parsed(kind, arguments, with_unknown=True) or (None, [])
    if extra:
        return f"foveal {help.command} has no use for '{' '.join(extra)}'."
    for flag in help.flags:
        if flag.is_required and not {*flag.spellings} & {*arguments}:
            return f"foveal {help.command} needs {flag.usage}.\n{flag.help}"
    return f"foveal {help.command} cannot read its arguments."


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
