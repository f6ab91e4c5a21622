from collections.abc import Sequence
from dataclasses import dataclass, field

from tyro.conf import Positional, UseAppendAction

from foveal.cli.flags import named_task, parse
from foveal.config.recipe import recipe_class


@dataclass
class Sweep:
    """
    foveal sweep --data photos/ --over lr=1e-3,3e-3 seed=0,1,2 --out runs/s
    foveal sweep my.toml --folds 5
    """

    recipe: Positional[str | None] = None
    """A preset or a TOML file, for the settings that all runs share. Flags override it."""
    over: UseAppendAction[list[list[str]]] = field(default_factory=list)
    """The values to combine, as in lr=1e-3,3e-3 seed=0,1,2. --folds K adds K folds to each
    combination, and --devices N trains N runs at a time, one on each device."""


_COMMON = ("folds", "devices", "out", "dry_run", "data", "task", "model", "epochs", "time_limit")


def run(arguments: Sequence[str]) -> None:
    kind = recipe_class(named_task(arguments))
    command, fields = parse("sweep", arguments, Sweep, kind, ["extend"], _COMMON)

    from foveal.training.sweep.sweep import sweep

    sweep(command.recipe, [word for words in command.over for word in words], fields)
