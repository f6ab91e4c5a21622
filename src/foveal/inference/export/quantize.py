"""Replaces an ONNX file by its int8 form, if that scores nearly as well."""

import logging
import math
import tempfile
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from foveal.config.options import EvalOptions, ExportOptions
from foveal.config.run_folder import RunFolder
from foveal.data.loading.dataset import Request
from foveal.data.reader import open_reader
from foveal.data.samples import Samples
from foveal.data.splits import split_to_score
from foveal.errors import InputError, RunError, counted
from foveal.inference.evaluate import find_samples
from foveal.inference.export import onnx_file
from foveal.inference.export.deployed import Deployed, Feed, Run
from foveal.inference.export.scoring import agreement, score_file
from foveal.inference.latency import median_seconds
from foveal.inference.predictor import Predictor

log = logging.getLogger(__name__)

_CALIBRATION_IMAGES, _COMPARED_IMAGES = 128, 1000
_METHODS = {
    "weights and activations": True,
    "only the weights, which is as small but no faster": False,
}


class Measures(NamedTuple):
    metrics: dict[str, float]
    """The count of validation images, and the task's scores on them or the "agreement"."""
    size: int
    latency: float


class Quantization:
    def __init__(
        self, source: str, options: ExportOptions, predictor: Predictor[Any], module: Deployed
    ) -> None:
        self._predictor, self._module, self._limit = predictor, module, options.max_loss
        if module.spec.difference and not module.spec.stand_in:
            raise InputError("This task cannot score an exported file, so it is not quantised.")
        self._train, self._val = _find_data(source, options, predictor)
        self._images = counted(len(self._val), "validation image")

    def replace(self, path: Path) -> tuple[Measures, Measures]:
        """Returns the measures before and after, or raises if every method loses too much."""
        from foveal.inference.export import int8

        if len([*path.parent.iterdir()]) > 1:
            raise InputError("This model is too large for one ONNX file, so it is not quantised.")
        original, size, losses = onnx_file.load(path), path.stat().st_size, []
        log.info(f"Scoring the fp32 file on {self._images}.")
        before = score_file(self._predictor, self._module, original, self._val)
        key, points = self._judged_by(before)
        if key == "agreement":
            before[key] = 100.0
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            draft = Path(scratch, "int8.onnx")
            feeds = partial(self._feeds, self._train, _CALIBRATION_IMAGES)
            for what, with_activations in _METHODS.items():
                log.info(f"Quantising {what}.")
                int8.write(path, draft, feeds, with_activations)
                run = onnx_file.load(draft)
                after = self._scores(run, original, key)
                losses.append(points * (before[key] - after[key]))
                if losses[-1] <= self._limit + 1e-9:
                    break
                log.info(f"That takes {key} from {before[key]:.4g} to {after[key]:.4g}.")
            else:
                raise RunError(
                    f"In int8 the model loses {np.fmin.reduce(losses):.2f} points of {key} on "
                    f"{self._images}, and the limit is {self._limit:g}, so "
                    "no file is written. Raise --max-loss, or export without --quantize."
                )
            feed = self._module.feed(1)
            slow, fast = median_seconds(lambda: original(feed), lambda: run(feed))
            draft.replace(path)
        return Measures(before, size, slow), Measures(after, path.stat().st_size, fast)

    def _judged_by(self, scores: dict[str, float]) -> tuple[str, float]:
        """The score that the limit applies to, and the points in one unit of it."""
        own = (m for m in self._predictor.spec.metrics if m.is_percent)
        choices = {m.key: 1.0 if m.maximize else -1.0 for m in own} | {**self._module.spec.points}
        usable = (each for each in choices.items() if math.isfinite(scores.get(each[0], math.nan)))
        return next(usable, ("agreement", 1))

    def _scores(self, run: Run, original: Run, key: str) -> dict[str, float]:
        scores = score_file(self._predictor, self._module, run, self._val)
        if key == "agreement":
            scores[key] = agreement(run, original, self._feeds(self._val, _COMPARED_IMAGES))
        return scores

    def _feeds(self, samples: Samples, most: int) -> Iterator[Feed]:
        """The file's inputs for a fixed random choice of readable samples, one at a time."""
        spec = self._module.spec
        dataset = spec.dataset(samples) if spec.dataset else self._predictor.dataset(samples.images)
        examples = self._module.feed(1)
        order = np.random.default_rng(0).permutation(len(dataset))[:, None]
        loaded = (dataset.load(Request(index, index.astype(np.uint64))) for index in order)
        batch = None
        for batch in islice((each.batch for each in loaded if not each.unreadable), most):
            image = batch["image"].expand(-1, -1, -1, 3).permute(0, 3, 1, 2) / 255
            if missing := examples.keys() - batch.keys():
                raise InputError(f"The task's data gives no {min(missing)} to quantise with.")
            yield {name: (batch | {"image": image})[name].contiguous().numpy() for name in examples}
        if batch is None:
            raise InputError(f"No image can be read, such as {dataset.name(0)}.")


def _find_data(
    source: str, options: ExportOptions, predictor: Predictor[Any]
) -> tuple[Samples, Samples]:
    """The images to calibrate on, and others to score on."""
    if options.data is None:
        path = Path(source).expanduser()
        if not any(RunFolder(folder).holds_run for folder in (path, path.parent)):
            raise InputError(
                f"int8 is calibrated and scored on data, and {source} is not a run that has its "
                "own. Give --data."
            )
        train, val = (
            find_samples(source, EvalOptions(split=name), predictor) for name in ("train", "val")
        )
        return train, val
    reader = open_reader(predictor.spec, {"columns": options.columns} if options.columns else {})
    splits = predictor.adapt(reader).splits(options.data)
    val = split_to_score(splits)
    if splits.get("train") and splits["train"] is not val:
        return splits["train"], val
    if len(val) < 2:
        raise InputError(
            f"{options.data} has one image, and calibrating and scoring need one each."
        )
    order = np.random.default_rng(0).permutation(len(val))
    first, rest = np.split(order, [min(_CALIBRATION_IMAGES, len(val) // 2)])
    return val.take(np.sort(first)), val.take(np.sort(rest))
