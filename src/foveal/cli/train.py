from collections.abc import Sequence
from dataclasses import dataclass

from tyro.conf import Positional

from foveal.cli.flags import parse
from foveal.config.recipe import Recipe
from foveal.config.recipe_files import to_toml


@dataclass
class Train:
    recipe: Positional[str | None] = None
    """A preset or a TOML file. Flags beat it, and what both leave open is chosen for you."""


def run(arguments: Sequence[str]) -> None:
    command, fields = parse("train", arguments, Train, Recipe)

    from foveal.training.train import train

    result = train(command.recipe, **fields)
    if result.status == "planned":
        print(to_toml(result.settings), end="")
