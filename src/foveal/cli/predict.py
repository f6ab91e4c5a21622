from collections.abc import Sequence
from dataclasses import astuple, dataclass
from pathlib import Path

from tyro.conf import Positional

from foveal.cli.flags import parse
from foveal.errors import InputError
from foveal.recipes.options import InferenceOptions
from foveal.reporting.console import say
from foveal.reporting.tables import print_rows, write_csv


@dataclass
class Predict:
    source: Positional[str]
    """A model folder, a run folder, or a model name with --weights."""

    images: Positional[list[str]]
    """Image files, and folders to search for them."""

    out: Path | None = None
    """A CSV file to write path, label, confidence and error to."""


def run(arguments: Sequence[str]) -> None:
    command, fields = parse("predict", arguments, Predict, InferenceOptions)
    options = InferenceOptions.parse(fields)
    if not command.images:
        raise InputError("Name the images to label: foveal predict MODEL IMAGES")

    from foveal.recipes.labelling import open_labeller

    rows = map(astuple, open_labeller(command.source, options).predictions(command.images))
    if command.out is None:
        print_rows(rows)
    else:
        write_csv(command.out, ["path", "label", "confidence", "error"], rows)
        say(f"Wrote {command.out}")
