from collections.abc import Sequence
from dataclasses import dataclass

from tyro.conf import Positional

from foveal.cli.flags import parse
from foveal.config.recipe_files import presets
from foveal.errors import InputError, suggestion


@dataclass
class Recipes:
    """
    foveal recipes
    foveal recipes digits > my.toml  # edit it, then: foveal train my.toml
    """

    name: Positional[str | None] = None
    """The preset to print."""


def run(arguments: Sequence[str]) -> None:
    command, _ = parse("recipes", arguments, Recipes)
    texts = {name: path.read_text(encoding="utf-8") for name, path in presets().items()}
    if command.name is None:
        width = max(map(len, texts))
        for name, text in texts.items():
            print(f"{name:{width}}  {text.splitlines()[0].removeprefix('# ')}")
    elif command.name in texts:
        print(texts[command.name], end="")
    else:
        raise InputError(f"There is no preset '{command.name}'.{suggestion(command.name, texts)}")
