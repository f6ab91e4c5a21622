"""The table that ends `foveal distill`: score, size and latency of the teacher and the student."""

from pathlib import Path
from typing import Any

from foveal.config.options import EvalOptions, InferenceOptions
from foveal.config.recipe_files import read_recipe
from foveal.config.run_folder import FINGERPRINT, RECIPE, RunFolder
from foveal.files import read_json
from foveal.inference.evaluate import find_samples
from foveal.inference.latency import one_image_latency
from foveal.inference.load import load_predictor
from foveal.inference.predictor import Predictor
from foveal.reporting.text import number
from foveal.training.run import Run

_BESIDES_THE_DATA = ("teacher", "unlabelled")


def compare(teacher: Path, student: Run) -> list[list[str]]:
    """A header and two rows. Both scores are of the student's validation images."""
    options = InferenceOptions(task=student.settings["task"], device=student.settings["device"])
    # A model of the user's own is opened only if it is named again.
    own = options.model_copy(update={"model": student.settings["model"]})
    large, small = load_predictor(str(teacher), options), load_predictor(str(student.path), own)
    scores = _stored_scores(teacher, student)
    if scores is None:
        scores = large.evaluate(find_samples(str(student.path), EvalOptions(), large)).metrics
    key = next((each.key for each in small.spec.metrics if each.key in student.metrics), "loss")
    return [
        ["", "image size", key, "size, MB", f"ms per image, {small.dist.device.type.upper()}"],
        _row("teacher", large, scores[key]),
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


def _row(name: str, predictor: Predictor[Any], score: float) -> list[str]:
    height, width = predictor.model.preprocessing.shape
    size = sum(tensor.nbytes for tensor in predictor.model.module.state_dict().values())
    latency = 1000 * one_image_latency(predictor)
    return [name, f"{height}x{width}", number(score), f"{size / 1e6:,.1f}", f"{latency:,.1f}"]
