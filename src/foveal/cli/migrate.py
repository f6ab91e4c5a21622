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
    """
    foveal migrate internimage_t_1k_224.yaml --devices 8 > my.toml
    foveal migrate main_pretrain.py -- --model vit_t > my.toml
    """

    original: Positional[str]
    """A YAML file of InternImage or CGFormer, or a script such as main.py. Its flags follow --."""
    devices: int = 1
    """The number of GPUs that the original ran on. Its batch size and lr depend on it."""


def run(arguments: Sequence[str]) -> None:
    end = arguments.index("--") if "--" in arguments else len(arguments)
    command, _ = parse("migrate", arguments[:end], Migrate)
    if command.devices < 1:
        raise InputError("--devices must be 1 or more.")
    fields, notices = migrate(command.original, arguments[end + 1 :], command.devices)
    for notice in notices:
        say(notice, "yellow")
    say(f"The batch size and learning rates are those of a run with --devices {command.devices}.")
    print(to_toml(fields), end="")
