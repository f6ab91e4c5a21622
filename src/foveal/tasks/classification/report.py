"""A classifier's scores by class, its mistakes and its likely label errors."""

from collections import Counter
from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from foveal.data.images.decode import as_image
from foveal.data.samples import LabelledSamples
from foveal.data.transforms.normalize import Normalizer
from foveal.reporting.pictures import as_data_uri
from foveal.reporting.report_data import (
    TRAINING_BATCH,
    Confusion,
    Figure,
    Gallery,
    ReportData,
    Suspect,
)
from foveal.tasks.classification.task import class_scores
from foveal.tasks.classification.training import ClassifierTraining

Rows = Mapping[str, Tensor]

_PICTURES, _SUSPECTS = 12, 20


def label_report(
    task: ClassifierTraining, batch: Any, val: LabelledSamples, rows: Rows
) -> ReportData:
    indices = rows["index"].numpy()
    labels = val.labels[indices]
    if val.is_multi_label:
        # Each image's worst label stands for it.
        logits = rows["logits"]
        sure, worst = torch.where(rows["labels"], -logits, logits).sigmoid().max(1)
        answers, confidence = worst.numpy(), sure.numpy()
        is_wrong, usual, confusion = confidence > 0.5, np.full(len(val.classes), 0.95), None
        denies = labels[np.arange(len(labels)), answers]
    else:
        answers, confidence = rows["answer"].numpy(), rows["confidence"].numpy()
        is_wrong, denies = answers != labels, np.zeros(len(labels), np.bool_)
        # Confident learning (Northcutt et al., 2021): as sure as it usually is when it is right.
        counts, sums = (
            np.bincount(labels[~is_wrong], weights, len(val.classes))
            for weights in (None, confidence[~is_wrong])
        )
        overall = sums.sum() / counts.sum() if counts.any() else np.inf
        usual = np.maximum(0.5, np.where(counts > 0, sums / np.maximum(counts, 1), overall))
        confusion = Confusion.of(
            val.classes, Counter(zip(labels.tolist(), answers.tolist(), strict=True))
        )
    wrong = [row for row in np.argsort(-confidence, kind="stable") if is_wrong[row]]

    @cache
    def picture(row: int) -> str:
        return as_data_uri(val.images.open(indices[row]))

    def describe(row: int) -> Suspect:
        answer = f"{'not ' if denies[row] else ''}{val.classes[answers[row]]}"
        label = val.label_of(indices[row]) or "nothing"
        name = val.images.name(indices[row])
        return Suspect(name, label, answer, float(confidence[row]), picture(row))

    mistakes = [
        Figure(
            picture(row),
            f"{each.answer} ({each.confidence:.0%})",
            f"labelled {each.label}",
            each.name,
        )
        for row in wrong[:_PICTURES]
        for each in [describe(row)]
    ]
    suspects = [row for row in wrong if confidence[row] >= usual[answers[row]]]
    return ReportData(
        per_class=class_scores(val, rows),
        confusion=confusion,
        suspects=[describe(row) for row in suspects[:_SUSPECTS]],
        suspect_count=len(suspects),
        galleries=[Gallery("The most confident mistakes", mistakes)],
        batch=_label_batch(task, batch, val.classes),
    )


def _label_batch(task: ClassifierTraining, batch: Any, classes: tuple[str, ...]) -> Gallery:
    images, targets = task.prepare(batch)
    assert isinstance(task.normalize, Normalizer)
    figures = []
    for image, target in zip(task.normalize.invert(images).numpy(), targets, strict=True):
        present = (target > target.min()).nonzero()[:, 0].tolist()
        names = [classes[number] for number in sorted(present, key=lambda n: -target[n])]
        figures.append(Figure(as_data_uri(as_image(image)), " + ".join(names)))
    return Gallery(TRAINING_BATCH, figures)
