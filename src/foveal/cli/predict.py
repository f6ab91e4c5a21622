from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from tyro.conf import FlagCreatePairsOff, Positional, UseAppendAction

from foveal.cli.flags import parse
from foveal.errors import InputError
from foveal.recipes.options import PredictOptions


@dataclass
class Predict:
    source: Positional[str]
    """A model folder, a run folder, or a model name with --weights."""
    images: Positional[list[str]]
    """Image files, folders to search for them, and tables that name them."""
    text: UseAppendAction[list[str]] = field(default_factory=list)
    """A sentence whose mask to draw in each image. Give it again for more."""
    out: Path | None = None
    """A .csv or .jsonl file for labels, a folder for pictures, or a .npz file for features."""
    features: FlagCreatePairsOff[bool] = False
    """Write each image's embedding instead."""


def run(arguments: Sequence[str]) -> None:
    command, fields = parse("predict", arguments, Predict, PredictOptions)
    options, out = PredictOptions.parse(fields), command.out
    if not command.images:
        raise InputError("Name the images to predict on: foveal predict MODEL IMAGES")
    if command.features and (out is None or out.suffix != ".npz"):
        raise InputError("--features needs a file to write, as in --out features.npz")

    from foveal.recipes.predicting import predict

    predict(command.source, command.images, command.text, options, out, command.features)
