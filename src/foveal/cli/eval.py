from collections.abc import Sequence
from dataclasses import dataclass

from tyro.conf import FlagCreatePairsOff, Positional

from foveal.cli.flags import parse
from foveal.files import to_json
from foveal.recipes.options import EvalOptions
from foveal.reporting.text import figures


@dataclass
class Eval:
    source: Positional[str]
    """A model folder, a run folder, or a model name with --weights."""

    json: FlagCreatePairsOff[bool] = False
    """Print one JSON object and nothing else."""


def run(arguments: Sequence[str]) -> None:
    command, fields = parse("eval", arguments, Eval, EvalOptions)
    options = EvalOptions.parse(fields)

    from foveal.recipes.scoring import score

    if (metrics := score(command.source, options)) is not None:
        print(to_json(metrics) if command.json else figures(metrics))
