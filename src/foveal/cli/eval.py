from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tyro.conf import FlagCreatePairsOff, Positional

from foveal.cli.flags import parse
from foveal.config.options import EvalOptions
from foveal.errors import InputError
from foveal.files import to_json
from foveal.reporting.class_scores import accuracy_interval
from foveal.reporting.tables import print_table
from foveal.reporting.text import figures, tenths


@dataclass
class Eval:
    source: Positional[str]
    """A model folder, a run folder, or a model name with --weights."""
    json: FlagCreatePairsOff[bool] = False
    """Print one JSON object and nothing else."""
    details: FlagCreatePairsOff[bool] = False
    """With --json, add the scores of each class and the accuracy's 95% interval."""


def run(arguments: Sequence[str]) -> None:
    command, fields = parse("eval", arguments, Eval, EvalOptions)
    options = EvalOptions.parse(fields)
    if command.details and not command.json:
        raise InputError("--details has no effect without --json: the text always has them.")

    from foveal.inference.evaluate import score

    if (evaluation := score(command.source, options)) is None:
        return
    metrics, per_class = evaluation
    details: dict[str, Any] = {"per_class": [each._asdict() for each in per_class]}
    if "top1" in metrics:
        details["top1_interval"] = accuracy_interval(metrics)
    if command.json:
        print(to_json(metrics | details if command.details else metrics))
        return
    if per_class:
        header = ["class", "images", "precision", "recall", *["AP"] * ("map" in metrics)]
        rows = ([name, str(count), *map(tenths, rest)] for name, count, *rest in per_class)
        print_table(header, (row[: len(header)] for row in rows))
        print()
    print(figures(metrics))
    if "top1" in metrics:
        print(
            "top1 is between {:.1f} and {:.1f}, with 95% confidence".format(
                *details["top1_interval"]
            )
        )
