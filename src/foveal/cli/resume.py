from collections.abc import Sequence
from dataclasses import dataclass

from tyro.conf import Positional

from foveal.cli.flags import parse
from foveal.recipes.schema import Recipe


@dataclass
class Resume:
    run: Positional[str]
    """The run folder. A flag that would make it another run is refused."""


def run(arguments: Sequence[str]) -> None:
    command, fields = parse("resume", arguments, Resume, Recipe, without=["out"])

    from foveal.recipes.training import resume

    resume(command.run, fields)
