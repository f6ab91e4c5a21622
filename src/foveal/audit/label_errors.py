"""Finds the labels that a linear model of all the other images contradicts."""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from foveal.data.stores.base import Indices
from foveal.models.ridge import logit_scaling

_PENALTIES = (0.03, 0.1, 0.3, 1.0, 3.0, 10.0)
_MOST_COMPONENTS, _ROWS_AT_ONCE = 1024, 2048
_FEWEST_IMAGES, _FEWEST_IN_CLASS = 10, 3
_LEAST_ODDS, _LEAST_DEVIATIONS = 5, 4


class Doubts(NamedTuple):
    """The most suspicious first."""

    rows: Indices
    suggested: NDArray[Any]
    scores: NDArray[np.float32]


def doubt_labels(embeddings: NDArray[np.floating], targets: NDArray[Any]) -> Doubts:
    """Judge class numbers, rows of flags or rows of numbers, by standardised embeddings.

    A class's score is the probability that it is wrong, and a number's is its error in deviations.
    """
    if len(targets) < _FEWEST_IMAGES:
        return Doubts(np.zeros(0, np.int64), targets[:0], np.zeros(0, np.float32))
    is_numbers = targets.dtype.kind == "f"
    judge = _numbers if is_numbers else _classes if targets.ndim == 1 else _flags
    is_doubted, suggested, scores = judge(torch.from_numpy(embeddings), torch.tensor(targets))
    rows = scores.argsort(descending=True, stable=True)
    rows = rows[is_doubted[rows]]
    return Doubts(rows.numpy(), suggested[rows].numpy(), scores[rows].float().numpy())


def leave_one_out(embeddings: Tensor, targets: Tensor) -> Tensor:
    """Each row's prediction by a ridge regression on all the others, in closed form."""
    variances, basis = _principal_components(embeddings)
    centred = targets - targets.mean(0)
    projected = basis.T @ centred

    def residuals(penalty: float) -> Tensor:
        kept = variances / (variances + penalty)
        leverage = torch.cat([part.square() @ kept for part in basis.split(_ROWS_AT_ONCE)])
        fitted = basis @ (projected * kept[:, None])
        return (centred - fitted) / (1 - leverage[:, None]).clamp(min=1e-4)

    return targets - min(map(residuals, _PENALTIES), key=lambda each: each.square().mean().item())


def _principal_components(embeddings: Tensor) -> tuple[Tensor, Tensor]:
    """The squared singular values and the left singular vectors, from the smaller Gram matrix."""
    count, width = embeddings.shape

    def inputs(rows: Tensor) -> Tensor:  # The column of ones is the bias.
        return functional.pad(rows.float() / width**0.5, (0, 1), value=1)

    if count <= width:
        values, vectors = torch.linalg.eigh(inputs(embeddings) @ inputs(embeddings).T)
        return values.clamp(min=0), vectors
    gram = torch.zeros(width + 1, width + 1)
    for part in map(inputs, embeddings.split(_ROWS_AT_ONCE)):
        gram.addmm_(part.T, part)
    values, vectors = (each[..., -_MOST_COMPONENTS:] for each in torch.linalg.eigh(gram))
    vectors = vectors / values.clamp(min=1e-3).sqrt()
    basis = torch.cat([inputs(part) @ vectors for part in embeddings.split(_ROWS_AT_ONCE)])
    return values.clamp(min=0), basis


def _classes(embeddings: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    outputs = leave_one_out(embeddings, torch.eye(int(labels.max()) + 1)[labels])
    probabilities = (logit_scaling(outputs, labels)[0] * outputs).softmax(1)
    own, (highest, suggested) = probabilities.gather(1, labels[:, None])[:, 0], probabilities.max(1)
    # With too few others of its class, no image could be recognised.
    is_doubted = (highest > _LEAST_ODDS * own) & (labels.bincount()[labels] >= _FEWEST_IN_CLASS)
    return is_doubted, suggested, 1 - own.double()


def _flags(embeddings: Tensor, flags: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    outputs = leave_one_out(embeddings, flags.float())
    scale, shift = logit_scaling(outputs, flags)
    present = (scale * (outputs + shift)).sigmoid()
    wrong = torch.where(flags, 1 - present, present) * (flags.sum(0) >= _FEWEST_IN_CLASS)
    is_doubted = wrong > _LEAST_ODDS * (1 - wrong)
    return is_doubted.any(1), flags ^ is_doubted, wrong.amax(1)


def _numbers(embeddings: Tensor, values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    # Clipped, so that a slip of several digits does not bend the fit for all others.
    low, high = torch.from_numpy(np.quantile(values, [0.01, 0.99], 0, method="nearest"))
    center, spread = values.clamp(low, high).mean(0), torch.where(high > low, high - low, 1)
    standardized = ((values.clamp(low, high) - center) / spread).float()
    predicted = leave_one_out(embeddings, standardized)
    # For normal errors, their mean size is four fifths of a standard deviation.
    deviation = 1.25 * (predicted - standardized).abs().mean(0).clamp(min=1e-6) * spread
    suggested = (predicted * spread + center).clamp(low, high)
    scores = ((suggested - values).abs() / deviation).amax(1)
    digits = 2 - deviation.log10().floor()
    return scores > _LEAST_DEVIATIONS, (suggested * 10**digits).round() / 10**digits, scores
