"""Batches to losses, scores and predictions."""

from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from foveal.data.samples import LabelledSamples
from foveal.heads import main_output
from foveal.protocols import Task
from foveal.reporting.class_scores import ClassScore, percent


class Classifier(Task):
    """Scores a model, with the plain cross-entropy as its loss."""

    monitor = "top1"
    maximize = True
    unsummed: tuple[str, ...] = ("answer", "confidence")

    def __init__(
        self, normalize: Callable[[Tensor], Tensor], columns: Tensor | None = None
    ) -> None:
        """With `columns`, only those of the model's classes compete."""
        self.normalize = normalize
        self.columns = columns

    def logits(self, model: nn.Module, images: Tensor) -> Tensor:
        logits: Tensor = main_output(model(self.normalize(images))).float()
        return logits if self.columns is None else logits.index_select(1, self.columns)

    def loss(self, model: nn.Module, batch: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        return {
            "loss": functional.cross_entropy(self.logits(model, batch["image"]), batch["label"])
        }

    def score(self, model: nn.Module, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        logits, labels = self.logits(model, batch["image"]), batch["label"]
        # argmax takes a NaN for the greatest value, and would sometimes be right by luck.
        is_sound = ~logits.isnan().any(1)
        rows = {
            "answer": logits.argmax(1),
            "confidence": logits.softmax(1).amax(1),
            "loss": functional.cross_entropy(logits, labels, reduction="none"),
            "top1": (logits.argmax(1) == labels) & is_sound,
        }
        if logits.shape[1] > 5:
            rows["top5"] = (logits.topk(5).indices == labels[:, None]).any(1) & is_sound
        return rows

    def summarize(self, totals: Mapping[str, Tensor], count: int) -> dict[str, float]:
        return {
            name: (1 if name == "loss" else 100) * total.item() / count
            for name, total in totals.items()
            if name not in self.unsummed
        }


class MultiLabelTask(Classifier):
    """Scores a model that gives each image any number of labels."""

    monitor = "map"
    unsummed: tuple[str, ...] = ("logits", "labels")

    def score(self, model: nn.Module, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        logits, labels = self.logits(model, batch["image"]), batch["label"]
        losses = functional.binary_cross_entropy_with_logits(
            logits, labels.float(), reduction="none"
        )
        return {"loss": losses.mean(1), "logits": logits, "labels": labels}

    def summarize(self, totals: Mapping[str, Tensor], count: int) -> dict[str, float]:
        logits, labels = totals["logits"], totals["labels"]
        found = logits > 0
        f1 = 2 * (found & labels).sum().item() / max(1, (found.sum() + labels.sum()).item())
        return {
            "loss": totals["loss"].item() / count,
            "map": 100 * average_precisions(logits, labels).nanmean().item(),
            "f1": 100 * f1,
        }


def average_precisions(logits: Tensor, labels: Tensor) -> Tensor:
    """For each class, the mean precision at its images' scores; NaN for a class with no image."""
    result = torch.full([logits.shape[1]], torch.nan, dtype=torch.float64)
    if not logits.isnan().any():
        for number, (scores, is_true) in enumerate(zip(logits.T, labels.T, strict=True)):
            own, every = scores[is_true].sort().values, scores.sort().values
            # Tied images are found together.
            hits, found = (len(pool) - torch.searchsorted(pool, own) for pool in (own, every))
            result[number] = (hits.double() / found).mean()
    return result


def class_scores(samples: LabelledSamples, rows: Mapping[str, Tensor]) -> list[ClassScore]:
    """For the classes that have images, or were given as an answer."""
    labels, count = samples.labels[rows["index"].numpy()], len(samples.classes)
    precisions: list[float | None] = [None] * count
    if samples.is_multi_label:
        answers = rows["logits"].numpy() > 0
        true, given, right = (flags.sum(0) for flags in (labels, answers, labels & answers))
        found = average_precisions(rows["logits"], rows["labels"])
        precisions = [None if value.isnan() else 100 * value.item() for value in found]
    else:
        answers = rows["answer"].numpy()
        true, given, right = (
            np.bincount(each, minlength=count)
            for each in (labels, answers, labels[labels == answers])
        )
    return [
        ClassScore(
            name,
            int(true[n]),
            percent(right[n], given[n]),
            percent(right[n], true[n]),
            precisions[n],
        )
        for n, name in enumerate(samples.classes)
        if true[n] or given[n]
    ]
