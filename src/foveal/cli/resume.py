from collections.abc import Sequence
from dataclasses import dataclass

from tyro.conf import Positional

from foveal.cli.flags import parse
from foveal.cli.startup import starting
from foveal.config.recipe import recipe_class


@dataclass
class Resume:
    run: Positional[str]
    """The run folder. A flag that would make it another run is refused."""


def run(arguments: Sequence[str]) -> None:
    command, fields = parse("resume", arguments, Resume, recipe_class(), without=["out"])

    with starting():
        from foveal.training.train import resume

    resume(command.run, fields)
