from collections.abc import Sequence
from dataclasses import dataclass

from tyro.conf import Positional

from foveal.cli.flags import named_task, parse
from foveal.cli.startup import starting
from foveal.config.recipe import recipe_class
from foveal.config.recipe_files import to_toml


@dataclass
class Train:
    """
    foveal train --data photos/              # what you leave unset is chosen
    foveal train --data photos/ --budget 30  # the best model in 30 minutes
    foveal train --data photos/ --model resnet18 --epochs 20 --out runs/a
    """

    recipe: Positional[str | None] = None
    """A TOML file, or a preset that `foveal recipes` lists. Flags override it."""


def run(arguments: Sequence[str]) -> None:
    command, fields = parse("train", arguments, Train, recipe_class(named_task(arguments)))

    with starting():
        from foveal.training.train import train

    result = train(command.recipe, **fields)
    if result.status == "planned":
        print(to_toml(result.settings), end="")
