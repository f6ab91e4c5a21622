from collections.abc import Sequence
from dataclasses import dataclass

from tyro.conf import Positional

from foveal.cli.flags import named_task, parse
from foveal.cli.startup import starting
from foveal.config.recipe import recipe_class
from foveal.config.recipe_files import to_toml


@dataclass
class Train:
    recipe: Positional[str | None] = None
    """A preset or a TOML file. Flags override it, and what both leave unset is chosen for you."""


def run(arguments: Sequence[str]) -> None:
    command, fields = parse("train", arguments, Train, recipe_class(named_task(arguments)))

    with starting():
        from foveal.training.train import train

    result = train(command.recipe, **fields)
    if result.status == "planned":
        print(to_toml(result.settings), end="")
