from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from tyro.conf import FlagCreatePairsOff, Positional, UseAppendAction

from foveal.cli.flags import named_task, parse
from foveal.cli.startup import starting
from foveal.config.fields import to_settings
from foveal.config.options import PredictOptions
from foveal.config.recipe import with_model_sections
from foveal.errors import InputError
from foveal.reporting.console import say


@dataclass
class Predict:
    """
    foveal predict runs/a cat.jpg
    foveal predict runs/a photos/ --out answers.csv
    """

    source: Positional[str]
    """A model folder, a run folder, or a model name with --weights."""
    images: Positional[list[str]]
    """Image files, folders to search for them, and tables that name them."""
    text: UseAppendAction[list[str]] = field(default_factory=list)
    """For referring segmentation: what to find, as in "the man in red". Can be repeated."""
    out: Path | None = None
    """A .csv or .jsonl file for answers, a folder for pictures, or a .npz file for features."""
    features: FlagCreatePairsOff[bool] = False
    """Write each image's embedding to --out, in place of a prediction."""
    overwrite: FlagCreatePairsOff[bool] = False
    """Let --out replace a file that belongs to a data set or to a run."""


def run(arguments: Sequence[str]) -> None:
    kind = with_model_sections(PredictOptions, named_task(arguments))
    command, fields = parse("predict", arguments, Predict, kind)
    options, out = to_settings(kind, fields), command.out
    if not command.images:
        raise InputError("Name the images to predict on: foveal predict MODEL IMAGES")
    if command.features and (out is None or out.suffix != ".npz"):
        raise InputError("--features needs a file to write, as in --out features.npz")
    if command.overwrite and out is None:
        raise InputError("--overwrite has no effect without --out.")

    source, images = command.source, command.images
    with ExitStack() as stack:
        with starting():
            from foveal.inference.load import load_predictor
            from foveal.inference.predict import predict

            if out is not None:
                from foveal.inference.overwrite import guarding

                stack.enter_context(guarding(out, command.overwrite, [source], images))
            predictor = load_predictor(source, options, only_answers=True)
        if written := predict(predictor, images, command.text, options, out, command.features):
            say(f"Wrote {written}")
