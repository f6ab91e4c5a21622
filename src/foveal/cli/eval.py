from collections.abc import Sequence
from dataclasses import dataclass

from tyro.conf import FlagCreatePairsOff, Positional

from foveal.cli.flags import named_task, parse
from foveal.cli.startup import starting
from foveal.config.fields import to_settings
from foveal.config.options import EvalOptions
from foveal.config.recipe import with_model_sections
from foveal.errors import InputError
from foveal.files import to_json
from foveal.reporting.text import format_values, print_table


@dataclass
class Eval:
    """
    foveal eval runs/a                # on its own validation data
    foveal eval runs/a --data other/
    """

    source: Positional[str]
    """A model folder, a run folder, or a model name with --weights."""
    json: FlagCreatePairsOff[bool] = False
    """Print one JSON object and nothing else."""
    details: FlagCreatePairsOff[bool] = False
    """With --json, add the details, such as each class's scores."""


def run(arguments: Sequence[str]) -> None:
    options = with_model_sections(EvalOptions, named_task(arguments))
    command, fields = parse("eval", arguments, Eval, options)
    to_settings(options, fields)  # Refuses a bad value before torch is imported.
    if command.details and not command.json:
        raise InputError("--details has no effect without --json: the text always has them.")

    with starting():
        from foveal.inference.evaluate import evaluate

    if (result := evaluate(command.source, fields)) is None:
        return
    if command.json:
        print(to_json({**result.metrics, **(result.details if command.details else {})}))
        return
    if result.table:
        print_table(result.table)
        print()
    print(format_values(result.metrics), *result.notes, sep="\n")
