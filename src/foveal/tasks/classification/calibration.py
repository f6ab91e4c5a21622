"""Makes a classifier's confidence mean what it says, by temperature scaling (Guo et al., 2017)."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import FiniteFloat, PositiveFloat
from torch import Tensor
from torch.nn import functional

from foveal.errors import InputError
from foveal.settings import Settings, Share

_LOG_TEMPERATURES, _BIASES = (-3, 3), (-10, 10)
_FEWEST_POSITIVES, _BINS = 5, 10


class Calibration(Settings):
    """config.json stores it. The defaults change nothing."""

    temperature: PositiveFloat = 1.0
    bias: FiniteFloat = 0.0
    thresholds: list[Share] = []  # noqa: RUF012
    """With several labels to an image: the probability above which each class is given."""

    @classmethod
    def stored(cls, entry: Mapping[str, Any], classes: int) -> Self:
        calibration = cls.parse(entry)
        if len(calibration.thresholds) not in (0, classes):
            raise InputError("The calibration in config.json needs a threshold for each class.")
        return calibration

    @classmethod
    def fit(cls, logits: Tensor, labels: Tensor) -> Self:
        """`labels` are class numbers, or rows of flags, which also get a bias and thresholds."""
        from scipy.optimize import minimize

        logits, is_multi_label = logits.double(), labels.ndim == 2
        # As Platt (1999) does, so that a few images without a mistake do not give certainty.
        doubt = 1 / (labels.numel() + 2)

        @torch.enable_grad()
        def loss(values: NDArray[np.float64]) -> tuple[float, NDArray[np.float64]]:
            given = torch.tensor(values, requires_grad=True)
            scaled = logits / given[0].exp() + given[1] * is_multi_label
            total = (
                functional.binary_cross_entropy_with_logits(scaled, (labels.double() - doubt).abs())
                if is_multi_label
                else functional.cross_entropy(scaled, labels, label_smoothing=doubt)
            )
            return total.item(), torch.autograd.grad(total, given)[0].numpy()

        best = minimize(loss, np.zeros(2), jac=True, bounds=[_LOG_TEMPERATURES, _BIASES]).x
        fitted = cls(temperature=round(np.exp(best[0]), 5), bias=round(best[1], 5) * is_multi_label)
        if not is_multi_label:
            return fitted
        columns = zip(fitted(logits).sigmoid().T, labels.T, strict=True)
        return fitted.model_copy(update={"thresholds": [_best_threshold(*c) for c in columns]})

    def __call__(self, logits: Tensor) -> Tensor:
        return logits / self.temperature + self.bias

    def undone(self, logits: Tensor) -> Tensor:
        return (logits - self.bias) * self.temperature


def calibration_error(confidences: Tensor, are_right: Tensor) -> float:
    """The mean gap between confidence and accuracy, over ten bins of equal width."""
    gaps = _bins(confidences).bincount(confidences.double() - are_right.double())
    return gaps.abs().sum().item() / len(confidences)


def reliability(confidences: Tensor, are_right: Tensor) -> list[tuple[float, float]]:
    """The mean confidence and the accuracy, in percent, of each bin that has a few answers."""
    members = (_bins(confidences) == number for number in range(_BINS))
    return [
        (
            round(100 * confidences[own].mean().item(), 1),
            round(100 * are_right[own].double().mean().item(), 1),
        )
        for own in members
        if own.sum() >= _FEWEST_POSITIVES
    ]


def _bins(confidences: Tensor) -> Tensor:
    return (confidences * _BINS).long().clamp(max=_BINS - 1)


def _best_threshold(probabilities: Tensor, is_present: Tensor) -> float:
    """That of the best F1, midway between two images. A rare class would only fit noise."""
    if is_present.sum() < _FEWEST_POSITIVES:
        return 0.5
    ordered, order = probabilities.sort(descending=True, stable=True)
    f1 = is_present[order].cumsum(0) / (torch.arange(1, len(order) + 1) + is_present.sum())
    below = functional.pad(ordered[1:], (0, 1))
    last = (f1 * (ordered > below)).argmax()
    return round((ordered[last] + below[last]).item() / 2, 6)
