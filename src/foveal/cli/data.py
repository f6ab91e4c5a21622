from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tyro.conf import Positional

from foveal.cli.flags import parse
from foveal.errors import InputError
from foveal.reporting.console import say


@dataclass
class Data:
    name: Positional[str | None] = None
    """The data set to write, such as digits. Without a name, the sets are listed."""
    out: Path | None = None
    """A new or an empty folder. Default: the set's name."""


def run(arguments: Sequence[str]) -> None:
    command, _ = parse("data", arguments, Data)

    from foveal.data.builtin import PREFIX, builtin_sets, write_builtin

    if command.name is not None:
        out = command.out or Path(command.name.removeprefix(PREFIX))
        write_builtin(command.name, out.expanduser())
        say(f"Wrote {out}.")
    elif command.out is not None:
        raise InputError("Name the data set to write. `foveal data` lists them.")
    else:
        for name, spec in builtin_sets().items():
            print(f"{name:18}{spec.title}")
