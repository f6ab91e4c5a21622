"""The table that ends `foveal distill`: score, size and latency of the teacher and the student."""

import logging
from functools import partial
from pathlib import Path
from typing import Any

from foveal.config.options import EvalOptions, InferenceOptions
from foveal.config.recipe_files import read_recipe
from foveal.config.run_folder import FINGERPRINT, RECIPE, RunFolder
from foveal.errors import InputError, first_line
from foveal.files import read_json
from foveal.inference.evaluate import find_samples
from foveal.inference.latency import one_image_latency
from foveal.inference.load import load_predictor
from foveal.inference.predictor import Predictor
from foveal.reporting.text import number
from foveal.training.run import Run

log = logging.getLogger(__name__)

_BESIDES_THE_DATA = ("teacher", "unlabelled")


def compare(teacher: Path, student: Run, factory: str | None = None) -> list[list[str]]:
    """A header and two rows. Both scores are of the student's validation images."""
    settings = student.settings
    options = partial(InferenceOptions, task=settings["task"], device=settings["device"])
    # A model of the user's own is opened only if it is named again.
    large = load_predictor(str(teacher), options(model=factory))
    small = load_predictor(str(student.path), options(model=settings["model"]))
    scores = _stored_scores(teacher, student) or _new_scores(large, student)
    key = next((each.key for each in small.spec.metrics if each.key in student.metrics), "loss")
    return [
        ["", "image size", key, "size, MB", f"ms per image, {small.dist.device.type.upper()}"],
        _row("teacher", large, scores.get(key)),
        _row("student", small, student.metrics[key]),
    ]


def _stored_scores(teacher: Path, student: Run) -> dict[str, Any] | None:
    """The teacher's own scores, if they are of its best weights and the same images."""
    folder = RunFolder(teacher)
    if not folder.holds_run or folder.status() != "finished":
        return None
    ours, theirs = (
        {k: v for k, v in read_json(run / FINGERPRINT).items() if k not in _BESIDES_THE_DATA}
        for run in (student.path, teacher)
    )
    shares = {each.get("val_share") for each in (read_recipe(teacher / RECIPE), student.settings)}
    return folder.summary()["metrics"] if ours == theirs and len(shares) == 1 else None


def _new_scores(teacher: Predictor[Any], student: Run) -> dict[str, Any]:
    """Empty if the teacher cannot be scored, as when it has a target that the data lacks."""
    try:
        return teacher.evaluate(find_samples(str(student.path), EvalOptions(), teacher)).metrics
    except InputError as error:
        log.warning(f"The teacher is not scored. {first_line(error)}")
        return {}


def _row(name: str, predictor: Predictor[Any], score: float | None) -> list[str]:
    height, width = predictor.model.preprocessing.shape
    size = sum(tensor.nbytes for tensor in predictor.model.module.state_dict().values())
    latency = 1000 * one_image_latency(predictor)
    shown = "-" if score is None else number(score)
    return [name, f"{height}x{width}", shown, f"{size / 1e6:,.1f}", f"{latency:,.1f}"]
