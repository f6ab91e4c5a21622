from collections.abc import Sequence
from dataclasses import dataclass

from tyro.conf import Positional

from foveal.cli.flags import parse
from foveal.config.recipe_files import to_toml
from foveal.errors import InputError
from foveal.migration import migrate
from foveal.reporting.console import say


@dataclass
class Migrate:
    source: Positional[str]
    """A YAML file of InternImage or CGFormer, or a script such as main.py. Its flags follow --."""
    devices: int = 1
    """The processes that the original ran on, which its batch and its rate depend on."""


def run(arguments: Sequence[str]) -> None:
    end = arguments.index("--") if "--" in arguments else len(arguments)
    command, _ = parse("migrate", arguments[:end], Migrate)
    if command.devices < 1:
        raise InputError("--devices must be 1 or more.")
    fields, notices = migrate(command.source, arguments[end + 1 :], command.devices)
    for notice in notices:
        say(notice, "yellow")
    say(f"The batch and the rates are those of a run with --devices {command.devices}.")
    print(to_toml(fields), end="")
