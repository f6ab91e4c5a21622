"""Predicted against true, the error of always answering the median, and the worst images."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from torch import Tensor

from foveal.data.images.decode import as_image
from foveal.data.transforms.normalize import Normalizer
from foveal.errors import listing
from foveal.reporting.pictures import as_data_uri
from foveal.reporting.report_data import TRAINING_BATCH, Figure, Gallery, ReportData, Scatter, Table
from foveal.reporting.text import number
from foveal.tasks.regression.samples import RegressionSamples
from foveal.tasks.regression.task import Regressor

_PICTURES, _POINTS, _PLOTS = 12, 1000, 6
_TITLES = {"mae": "MAE", "rmse": "RMSE", "r2": "R²", "spearman": "Spearman"}


def score_table(scores: Mapping[str, Mapping[str, float]]) -> list[list[str]]:
    header = ["target", *(_TITLES.get(key, key) for key in next(iter(scores.values())))]
    return [header, *([name, *map(number, own.values())] for name, own in scores.items())]


def regression_report(
    task: Regressor,
    batch: Any,
    train: RegressionSamples,
    val: RegressionSamples,
    rows: Mapping[str, Tensor],
) -> ReportData:
    indices, names = rows["index"].numpy(), val.names
    predicted, true = task.scaling.predictions(rows["output"].numpy()), val.targets[indices]
    baselines = np.abs(true - np.median(train.targets, 0)).mean(0)
    scores = dict(zip(names, task.scores_by_target(rows), strict=True))
    each = listing(f"{name} {number(own)}" for name, own in zip(names, baselines, strict=True))
    verdict = "" if np.abs(predicted - true).mean() < baselines.mean() else ", which is no worse"
    remark = (
        "Always answering the training images' median would give a mean absolute error of "
        f"{number(baselines.mean())}{verdict}." + f" By target: {each}." * (len(names) > 1)
    )
    step = -(-len(true) // _POINTS)
    plots = [
        Scatter(
            f"{name}: predicted against true",
            [*zip(true[::step, at].tolist(), predicted[::step, at].tolist(), strict=True)],
        )
        for at, name in enumerate(names[:_PLOTS])
    ]
    errors = np.abs((predicted - true) / task.scaling.scale).mean(1)  # So that no unit dominates.
    worst = [
        Figure(
            as_data_uri(val.images.open(indices[row])),
            f"predicted {_listed(predicted[row])}",
            f"labelled {_listed(true[row])}",
            val.images.name(indices[row]),
        )
        for row in np.argsort(-errors, kind="stable")[:_PICTURES]
    ]
    return ReportData(
        remarks=[remark],
        tables=[Table("Scores by target", score_table(scores))],
        plots=plots,
        galleries=[Gallery("The largest errors", worst)],
        batch=_training_batch(task, batch),
    )


def _training_batch(task: Regressor, batch: Any) -> Gallery:
    images, targets = task.prepare(batch)
    assert isinstance(task.normalize, Normalizer)
    pixels, values = task.normalize.invert(images), task.scaling.restore(targets.numpy())
    # Standardising in float32 leaves a trace where the target was 0.
    values[np.abs(values) < 1e-6 * np.array(task.scaling.scale)] = 0
    figures = [
        Figure(as_data_uri(as_image(image)), _listed(row))
        for image, row in zip(pixels.numpy(), values, strict=True)
    ]
    return Gallery(TRAINING_BATCH, figures)


def _listed(values: Iterable[float]) -> str:
    return ", ".join(map(number, values))
