"""Loads a regression model, scores it and predicts, all in the user's units."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from foveal.data.reader import Reader
from foveal.errors import InputError
from foveal.heads import main_output
from foveal.inference.inputs import PredictInputs
from foveal.inference.pooled import Explanation, PooledPredictor
from foveal.inference.predictor import Evaluation, ExportSpec, Prediction, StandIn
from foveal.inference.responses import Response
from foveal.inference.writers import write_records
from foveal.reporting.cell_html import Caption
from foveal.reporting.text import number
from foveal.tasks.regression.data import RegressionReader
from foveal.tasks.regression.intervals import Intervals
from foveal.tasks.regression.report import score_table
from foveal.tasks.regression.samples import RegressionSamples
from foveal.tasks.regression.scaling import Scaling
from foveal.tasks.regression.task import Regressor

_MOST_WITH_INTERVALS = 4


@dataclass(frozen=True)
class RegressionPrediction(Prediction):
    values: dict[str, float] = field(default_factory=dict, hash=False)
    """Each target's number, by name."""
    intervals: dict[str, tuple[float, float]] = field(
        default_factory=dict, compare=False, repr=False
    )
    """The ends between which each true number lies nine times in ten, if the model has them."""

    def _captions(self, colours: object) -> list[Caption]:
        lines = []
        for name, value in self.values.items():
            lines.append(Caption(f"{name}: {number(value)}"))
            if len(self.values) <= _MOST_WITH_INTERVALS and (ends := self.intervals.get(name)):
                lines.append(Caption(f"90%: {' to '.join(map(number, ends))}", is_faint=True))
        return lines


class RegressionResponse(Response):
    values: dict[str, float]
    """Each target's number."""
    intervals: dict[str, tuple[float, float]]
    """The ends between which each true number lies nine times in ten, if the model has them."""


class RegressionPredictor(PooledPredictor[RegressionSamples]):
    number_format = ".12g"

    @cached_property
    def _scaling(self) -> Scaling:
        return Scaling.stored(self.model.task_args, len(self.model.classes))

    @cached_property
    def _intervals(self) -> Intervals | None:
        return Intervals.stored(self.model.calibration, len(self.model.classes))

    def adapt(self, reader: Reader[RegressionSamples]) -> Reader[RegressionSamples]:
        assert isinstance(reader, RegressionReader)
        return reader.wanting(self.model.classes)

    def evaluate(self, samples: RegressionSamples) -> Evaluation:
        names, task = self.model.classes, Regressor(self.normalize, self._scaling)
        targets = self._scaling.standardize(samples.matched_to(names).targets)
        scores = self.run_evaluation(task, self.dataset(samples.images, targets))
        by_name = dict(zip(names, task.scores_by_target(scores.rows), strict=True))
        count = scores.metrics["count"]
        details = [{"name": name, "images": count, **own} for name, own in by_name.items()]
        notes = []
        if self._intervals is not None:
            predicted = self._scaling.predictions(scores.rows["output"].numpy())
            true = samples.matched_to(names).targets[scores.rows["index"].numpy()]
            for own, covered in zip(
                details, self._intervals.coverage(predicted - true), strict=True
            ):
                own["coverage"] = covered.item()
                notes.append(
                    f"{own['name']} lies within its interval in {covered:.1f}% of the images"
                )
        return Evaluation(scores.metrics, {"per_class": details}, score_table(by_name), notes)

    def predict(self, inputs: PredictInputs) -> Iterator[Prediction]:
        for index, row, error in self.outputs(inputs.images):
            path, names = inputs.images.name(index), self.model.classes
            if error is not None:
                yield RegressionPrediction(path, error=error)
                continue
            values, intervals = self._scaling.predictions(row), {}
            if self._intervals is not None:
                ends = values + np.outer([-1, 1], self._intervals.margins)
                lows, highs = ends.clip(*self._scaling.limits).tolist()
                intervals = dict(zip(names, zip(lows, highs, strict=True), strict=True))
            named = dict(zip(names, values.tolist(), strict=True))
            yield RegressionPrediction(path, values=named, intervals=intervals)

    def response(self, prediction: Prediction) -> Response:
        assert isinstance(prediction, RegressionPrediction)
        return RegressionResponse(values=prediction.values, intervals=prediction.intervals)

    def write(
        self, predictions: Iterable[Prediction], inputs: PredictInputs, out: Path | None
    ) -> Path | None:
        if inputs.interval and self._intervals is None:
            raise InputError(
                "This model has no interval. One is fitted when a new run finishes, unless it has "
                "--no-calibrate or under ten validation images."
            )

        def ends(each: Prediction) -> dict[str, float | None]:
            assert isinstance(each, RegressionPrediction)
            return {
                f"{name}_{end}": value
                for name in self.model.classes * inputs.interval
                for end, value in zip(
                    ("low", "high"), each.intervals.get(name, (None, None)), strict=True
                )
            }

        records = (self.record(p) | ends(p) | inputs.flag_of(p.unfamiliar) for p in predictions)
        return write_records(records, out, self.number_format)

    def record(self, prediction: Prediction) -> dict[str, Any]:
        assert isinstance(prediction, RegressionPrediction)
        values = {name: prediction.values.get(name) for name in self.model.classes}
        return {"path": prediction.path, **values, "error": prediction.error}

    def explanation(self, outputs: Tensor, column: int | None) -> Explanation:
        value = self._scaling.predictions(outputs.numpy())[column or 0]
        caption = f"{self.model.classes[column or 0]} {value:.4g}"
        return super().explanation(outputs, column)._replace(caption=caption)

    def export_spec(self) -> ExportSpec:
        rows = [self._scaling.scale, self._scaling.center, *self._scaling.limits.tolist()]

        def forward(module: nn.Module, images: Tensor) -> Tensor:
            outputs: Tensor = main_output(module(images))
            scale, center, low, high = map(outputs.new_tensor, rows)
            return (outputs * scale + center).maximum(low).minimum(high)

        def standardized(values: Tensor) -> Tensor:
            return torch.from_numpy(self._scaling.standardize(values.double().numpy()))

        metadata = {"targets": json.dumps(self.model.classes)}
        if self._intervals is not None:
            metadata["interval"] = self._intervals.model_dump_json()
        return ExportSpec(
            forward,
            ("values",),
            metadata,
            script=Path(__file__).with_name("standalone.py"),
            stand_in=lambda file: StandIn(lambda images: standardized(file(images)[0])),
            points={"r2": 100},
        )
