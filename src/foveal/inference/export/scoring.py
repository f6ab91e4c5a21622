"""Scores an exported file: by the task's own evaluation, or by how it agrees with another."""

from collections.abc import Iterable
from copy import copy
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from foveal.data.samples import Samples
from foveal.errors import InputError
from foveal.inference.export.deployed import Deployed, Feed, Run
from foveal.inference.predictor import Predictor


def score_file(
    predictor: Predictor[Any], module: Deployed, run: Run, samples: Samples
) -> dict[str, float]:
    """The task's metrics but for its loss, which may need what the file does not give."""
    if module.spec.stand_in is None:
        return {"count": len(samples)}
    names, shape = [*module.examples(1)], module.preprocessing.shape

    def outputs(images: Tensor, *others: Tensor) -> list[Tensor]:
        if images.shape[2:] != shape:
            raise InputError("This model takes images of any shape. Fix one with --image-size.")
        inputs = (images * module.pixel_std + module.pixel_mean, *others)
        # One at a time, as the script runs them: int8 scales may depend on the whole batch.
        rows = [
            run({name: x[None].contiguous().numpy() for name, x in zip(names, row, strict=True)})
            for row in zip(*inputs, strict=True)
        ]
        return [torch.from_numpy(np.concatenate(column)) for column in zip(*rows, strict=True)]

    twin = copy(predictor)
    twin.model = replace(predictor.model, module=module.spec.stand_in(outputs))
    metrics = twin.evaluate(samples).metrics
    return {name: value for name, value in metrics.items() if name not in ("loss", "skipped")}


def agreement(run: Run, original: Run, feeds: Iterable[Feed]) -> float:
    """The percentage of the original outputs' variance that `run` reproduces: their R²."""
    count, error, variance, mean = 0, 0.0, 0.0, np.zeros(())
    for count, feed in enumerate(feeds, 1):
        found, true = (np.concatenate(each(feed), None).astype(float) for each in (run, original))
        error += np.square(found - true).sum()
        offset = true - mean  # Welford's update.
        mean = mean + offset / count
        variance += offset @ (true - mean)
    # Outputs that never vary are judged by their size.
    return float(100 * (1 - error / (variance or count * (mean @ mean) or 1)))
