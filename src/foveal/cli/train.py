from collections.abc import Sequence
from dataclasses import dataclass

from tyro.conf import Positional

from foveal.cli.flags import parse
from foveal.recipes.files import to_toml
from foveal.recipes.schema import Recipe


@dataclass
class Train:
    recipe: Positional[str | None] = None
    """A preset or a TOML file. Flags beat it, and what both leave open is chosen for you."""


def run(arguments: Sequence[str]) -> None:
    command, fields = parse("train", arguments, Train, Recipe)

    from foveal.recipes.training import train

    result = train(command.recipe, **fields)
    if result.status == "planned":
        print(to_toml(result.settings), end="")
