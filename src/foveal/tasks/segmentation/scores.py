"""Scores in percent from a confusion matrix of pixels, with a row for each true class.

A class that is in neither the truth nor the answers has NaN, and is left out of the means.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor


def class_union(confusion: Tensor) -> Tensor:
    return confusion.sum(0) + confusion.sum(1) - confusion.diagonal()


def class_iou(confusion: Tensor) -> Tensor:
    return 100 * confusion.diagonal() / class_union(confusion)


def class_dice(confusion: Tensor) -> Tensor:
    return 200 * confusion.diagonal() / (confusion.sum(0) + confusion.sum(1))


def mean_scores(confusion: Tensor, unscored: Sequence[int] = ()) -> dict[str, float]:
    rows = [row for row in range(len(confusion)) if row not in unscored]
    return {
        "miou": class_iou(confusion)[rows].nanmean().item(),
        "pixel_accuracy": (100 * confusion.trace() / confusion.sum()).item(),
        "dice": class_dice(confusion)[rows].nanmean().item(),
    }


def per_class(confusion: Tensor, names: Sequence[str]) -> list[dict[str, Any]]:
    """A score that has no pixels to go by is None."""
    scores = {
        "iou": class_iou(confusion),
        "dice": class_dice(confusion),
        "precision": 100 * confusion.diagonal() / confusion.sum(0),
        "recall": 100 * confusion.diagonal() / confusion.sum(1),
    }
    return [
        {"name": name, "pixels": int(confusion[row].sum())}
        | {key: None if each[row].isnan() else each[row].item() for key, each in scores.items()}
        for row, name in enumerate(names)
    ]


def class_table(classes: Sequence[dict[str, Any]]) -> list[list[str]]:
    total, keys = sum(each["pixels"] for each in classes), ("iou", "dice", "precision", "recall")
    return [
        ["class", "% of pixels", "IoU", "Dice", "precision", "recall"],
        *(
            [each["name"], f"{100 * each['pixels'] / total:.2f}"]
            + ["-" if each[key] is None else f"{each[key]:.1f}" for key in keys]
            for each in classes
        ),
    ]
