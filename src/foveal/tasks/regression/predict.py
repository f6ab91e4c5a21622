"""Loads a regression model, scores it and predicts, all in the user's units."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from torch import Tensor, nn

from foveal.data.reader import Reader
from foveal.heads import main_output
from foveal.inference.inputs import PredictInputs
from foveal.inference.pooled import PooledPredictor
from foveal.inference.predictor import Evaluation, ExportSpec, Prediction
from foveal.tasks.regression.data import RegressionReader
from foveal.tasks.regression.report import score_table
from foveal.tasks.regression.samples import RegressionSamples
from foveal.tasks.regression.scaling import Scaling
from foveal.tasks.regression.task import Regressor


@dataclass(frozen=True)
class RegressionPrediction(Prediction):
    values: dict[str, float] = field(default_factory=dict, hash=False)
    """Each target's number, by name."""


class RegressionPredictor(PooledPredictor[RegressionSamples]):
    number_format = ".12g"

    @cached_property
    def _scaling(self) -> Scaling:
        return Scaling.stored(self.model.task_args, len(self.model.classes))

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
        return Evaluation(scores.metrics, {"per_class": details}, score_table(by_name))

    def predict(self, inputs: PredictInputs) -> Iterator[Prediction]:
        for index, row, error in self.outputs(inputs.images):
            values = zip(self.model.classes, self._scaling.predictions(row).tolist(), strict=True)
            path = inputs.images.name(index)
            yield RegressionPrediction(path, error=error, values={} if error else dict(values))

    def record(self, prediction: Prediction) -> dict[str, Any]:
        assert isinstance(prediction, RegressionPrediction)
        values = {name: prediction.values.get(name) for name in self.model.classes}
        return {"path": prediction.path, **values, "error": prediction.error}

    def export_spec(self) -> ExportSpec:
        rows = [self._scaling.scale, self._scaling.center, *self._scaling.limits.tolist()]

        def forward(module: nn.Module, images: Tensor) -> Tensor:
            outputs: Tensor = main_output(module(images))
            scale, center, low, high = map(outputs.new_tensor, rows)
            return (outputs * scale + center).maximum(low).minimum(high)

        return ExportSpec(forward, ("values",), {"targets": json.dumps(self.model.classes)})
