from collections.abc import Sequence
from dataclasses import dataclass

from tyro.conf import Positional

from foveal.cli.flags import parse
from foveal.cli.startup import starting
from foveal.config.recipe import recipe_class


@dataclass
class Resume:
    """
    foveal resume runs/a                       # after Ctrl-C or a crash
    foveal resume runs/a --extend --epochs 40  # train a finished run for longer
    """

    run: Positional[str]
    """The run folder. A flag that would change what the run learns is refused."""


_COMMON = ("extend", "epochs", "steps", "time_limit", "data", "device", "devices", "workers")


def run(arguments: Sequence[str]) -> None:
    command, fields = parse("resume", arguments, Resume, recipe_class(), ["out"], _COMMON)

    with starting():
        from foveal.training.train import resume

    resume(command.run, fields)
