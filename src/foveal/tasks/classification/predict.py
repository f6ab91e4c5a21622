"""Runs a classifier."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from foveal.data.loading.image_dataset import ImageDataset
from foveal.data.samples import Samples
from foveal.data.splits import like_model, match_classes
from foveal.inference.inputs import PredictInputs
from foveal.inference.predictor import Evaluation, Prediction, Predictor
from foveal.tasks.classification.class_subset import choose_columns
from foveal.tasks.classification.report import class_scores
from foveal.tasks.classification.task import Classifier, MultiLabelTask


class ClassificationPredictor(Predictor):
    def score(self, samples: Samples, subset: str | None) -> Evaluation:
        columns = None
        if subset is None:
            classes = self.opened.classes_for(samples.classes)
        else:
            chosen = choose_columns(subset, self.opened, samples.classes)
            classes = tuple(chosen)
            columns = torch.tensor([*chosen.values()], device=self._group.device)
        matched = match_classes(like_model(samples, self.opened.is_multi_label), classes)
        task = (MultiLabelTask if matched.is_multi_label else Classifier)(self._normalize, columns)
        source = ImageDataset(matched.images, matched.labels, self.opened.preprocessing)
        metrics, _, rows, *_ = self._evaluate(task, source)
        metrics["skipped"] += len(samples) - len(matched)
        return Evaluation(metrics, class_scores(matched, rows))

    def predictions(self, queries: PredictInputs) -> Iterator[Prediction]:
        task = Classifier(self._normalize)

        def chances(logits: Tensor) -> Tensor:
            return logits.sigmoid() if self.opened.is_multi_label else logits.softmax(1)

        for index, row, error in self._each(
            self._plain(queries), lambda b: chances(task.logits(self.opened.module, b["image"]))
        ):
            path = queries.images.name(index)
            if error is not None or np.isnan(row).any():
                yield Prediction(path, error=error or "the model gives NaN")
                continue
            order = np.argsort(-row, kind="stable")
            top = tuple((self.opened.title(n), float(row[n])) for n in order[: queries.top_k])
            label, confidence = top[0]
            if self.opened.is_multi_label:
                # The answer is as sure as its least sure yes or no.
                label = ";".join(self.opened.title(n) for n in order[row[order] > 0.5])
                confidence = float(np.maximum(row, 1 - row).min())
            yield Prediction(path, label, confidence, top=top)
