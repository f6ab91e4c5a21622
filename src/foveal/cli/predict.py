from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tyro.conf import FlagCreatePairsOff, Positional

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
    """A CSV file for labels, a folder for reconstructions, or a .npz file for features."""

    features: FlagCreatePairsOff[bool] = False
    """Write each image's embedding instead."""


def run(arguments: Sequence[str]) -> None:
    command, fields = parse("predict", arguments, Predict, InferenceOptions)
    options, out = InferenceOptions.parse(fields), command.out
    if not command.images:
        raise InputError("Name the images to predict on: foveal predict MODEL IMAGES")
    if command.features and (out is None or out.suffix != ".npz"):
        raise InputError("--features needs a file to write, as in --out features.npz")

    from foveal.recipes.runners import open_runner
    from foveal.reporting.outputs import write_embeddings, write_pictures

    runner = open_runner(command.source, options)
    predictions = runner.predictions(command.images)
    if command.features and out is not None:
        write_embeddings(out, runner.embeddings(command.images))
    elif not runner.opened.classes:
        out = out or Path("reconstructions")
        print_rows(write_pictures(out, ((p.path, p.error or p.picture) for p in predictions)))
    else:
        rows = ((p.path, p.label, p.confidence, p.error) for p in predictions)
        if out is None:
            return print_rows(rows)
        write_csv(out, ["path", "label", "confidence", "error"], rows)
    return say(f"Wrote {out}")
