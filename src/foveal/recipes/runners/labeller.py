"""Runs a classifier."""

import math
from collections.abc import Iterator

import torch

from foveal.data.image_source import ImageSource
from foveal.data.queries import Queries
from foveal.data.samples import Samples
from foveal.data.splits import match_classes
from foveal.recipes.class_subset import choose_columns
from foveal.recipes.runners.base import Prediction, Runner
from foveal.tasks.classification.task import Classifier


class Labeller(Runner):
    def score(self, samples: Samples, subset: str | None) -> dict[str, float]:
        columns = None
        if subset is None:
            classes = self.opened.classes_for(samples.classes)
        else:
            chosen = choose_columns(subset, self.opened, samples.classes)
            classes = tuple(chosen)
            columns = torch.tensor([*chosen.values()], device=self._group.device)
        matched = match_classes(samples, classes)
        source = ImageSource(matched.images, matched.labels, self.opened.preprocessing)
        metrics = self._evaluate(Classifier(self._normalize, columns), source)
        return metrics | {"skipped": metrics["skipped"] + len(samples) - len(matched)}

    def predictions(self, queries: Queries) -> Iterator[Prediction]:
        task = Classifier(self._normalize)
        for index, logits, error in self._each(
            self._plain(queries), lambda batch: task.logits(self.opened.module, batch["image"])
        ):
            path = queries.images.name(index)
            confidence = torch.from_numpy(logits).softmax(0).max().item()
            if error is not None or math.isnan(confidence):
                yield Prediction(path, error=error or "the model gives NaN")
            else:
                yield Prediction(path, self.opened.title(int(logits.argmax())), confidence)
