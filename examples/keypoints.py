"""A task of your own: find a point in each image, from a table of image, x and y in pixels.

foveal train --task examples.keypoints:SPEC --data points.csv --out runs/points
foveal predict runs/points photos/ --task examples.keypoints:SPEC --out found.csv
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn

import foveal
from foveal import plugin
from foveal.plugin import Samples, View

Batch = Mapping[str, Tensor]


class PointReader(plugin.Reader[Samples]):
    def read(self, path: Path, problems: plugin.Problems) -> tuple[str, dict[str, Samples]]:
        names = {"x": "x", "y": "y"} | self.config.columns  # --columns x=NAME y=NAME
        columns = plugin.Columns(
            ("image", "x", "y"), ("split",), names, encoding=self.config.encoding
        )
        tables, splits = plugin.find_tables(path), {}
        for split, entries in plugin.read_entries(tables, columns, problems).items():
            root, points = path, {}
            for entry in entries:
                try:
                    xy = [float(entry.row.text(axis)) for axis in "xy"]
                except ValueError:
                    xy = [math.nan]
                if np.isfinite(xy).all():
                    root, points[entry.files["image"]] = entry.table.parent, xy
                else:
                    problems.note(entry.table, f"{entry.place} has no numbers for x and y")
            images = plugin.ImageFiles.of(root, points)
            splits[split] = Samples(images, np.array([*points.values()]))
        return "a table", splits


def target_in_view(points: np.ndarray, index: int, view: View) -> np.ndarray:
    """The point after this view's crop and flip, from -0.5 to 0.5 across the model's input."""
    return (view.points(points[index]) / view.output - 0.5).astype(np.float32)


@dataclass
class FindPoint(foveal.Task):
    normalize: plugin.Normalizer
    user_loss: Callable[[Any, Tensor], Mapping[str, Tensor]] | None = None

    monitor = "distance"

    def loss(self, model: nn.Module, batch: Batch) -> Tensor | Mapping[str, Tensor]:
        output, target = model(self.normalize(batch["image"])), batch["label"]
        if self.user_loss:
            return self.user_loss(output, target)
        is_shown = (target.abs() <= 0.5).all(1)  # A random crop can cut the point off.
        return ((output.float() - target).abs().mean(1) * is_shown).mean()

    def score(self, model: nn.Module, batch: Batch) -> dict[str, Tensor]:
        """One row for each image. foveal averages them."""
        error = model(self.normalize(batch["image"])).float() - batch["label"]
        return {"loss": error.abs().mean(1), "distance": 100 * error.norm(dim=1)}


class PointBuilder(plugin.PooledBuilder[Samples]):
    @property
    def outputs(self) -> tuple[str, ...]:
        return ("x", "y")

    def choose(self) -> None:
        self.fill({"fit": "squash", "crop_ratio": 1.0})  # A centre crop could hide the point.
        super().choose()

    def datasets(self) -> tuple[plugin.BatchDataset, plugin.BatchDataset]:
        # Loader processes pickle the targets, which a lambda would not survive.
        train, val = (partial(target_in_view, each.targets) for each in (self.train, self.val))
        return self.image_datasets(train, val)

    def task(self, model: nn.Module) -> FindPoint:
        return FindPoint(self.normalize, self.user_loss)


@dataclass(frozen=True)
class Point(plugin.Prediction):
    x: float | None = None
    y: float | None = None


class PointPredictor(plugin.PooledPredictor[Samples]):
    number_format = ".2f"

    def evaluate(self, samples: Samples) -> plugin.Evaluation:
        dataset = self.dataset(samples.images, partial(target_in_view, samples.targets))
        return plugin.Evaluation(self.run_evaluation(FindPoint(self.normalize), dataset).metrics)

    def predict(self, inputs: plugin.PredictInputs) -> Iterator[Point]:
        for index, output, error in self.outputs(inputs.images):
            path = inputs.images.name(index)
            if error is not None:
                yield Point(path, error=error)
                continue
            view = plugin.draw_view(inputs.images.open(index).size, self.model.preprocessing)
            x, y = view.inverse_points((output + 0.5) * view.output).tolist()
            yield Point(path, x=x, y=y)

    def record(self, prediction: plugin.Prediction) -> dict[str, Any]:
        return {name: getattr(prediction, name) for name in ("path", "x", "y", "error")}

    def export_spec(self) -> plugin.ExportSpec:
        metadata = {"point": "x and y, as fractions of the input's width and height"}
        return plugin.ExportSpec(lambda module, images: module(images) + 0.5, ("point",), metadata)


SPEC = plugin.TaskSpec(
    name="keypoints",
    title="keypoints",
    reader=PointReader,
    builder=PointBuilder,
    predictor=PointPredictor,
    metrics=(
        plugin.Metric(
            "distance",
            "Validation distance, % of the image",
            "The point is off by {value:.1f}% of the image's size, on {count:,} images.",
            maximize=False,
        ),
    ),
    uses=frozenset({"cache", "channels_last", "augment.scales"}),
)
