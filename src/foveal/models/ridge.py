"""Ridge regression in closed form, with its penalty and its inputs chosen by leave-one-out."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

_PENALTIES = (0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0)
_SCALES = 2 ** torch.arange(0, 6, 0.25)


class Ridge(NamedTuple):
    weight: Tensor
    bias: Tensor
    error: float
    """The leave-one-out squared error, as a share of the targets' variance."""


def fit_ridge(inputs: Tensor, labels: Tensor, outputs: int, widths: Sequence[int]) -> Ridge:
    """Fit on the last of the layers, on the last two, and on all, and keep the best.

    Args:
        inputs: Standardised, with the layers side by side. They have these `widths`.
        labels: Class numbers, rows of flags, or rows of numbers. The first two give logits.
    """
    targets = (functional.one_hot(labels, outputs) if labels.ndim == 1 else labels).double()
    mean = targets.mean(0)
    centered, best = targets - mean, None
    for width in sorted({sum(widths[-count:]) for count in (1, 2, len(widths))}):
        own = inputs[:, -width:]
        # The added 1 stands for a bias, which each left-out image would have moved.
        values, vectors = torch.linalg.eigh((own @ own.T).double() / width + 1)
        projected = vectors.T @ centered
        for penalty in _PENALTIES:
            inverse = 1 / (values.clamp(min=0) + penalty)
            dual = vectors @ (projected * inverse[:, None])
            residuals = dual / (vectors.square() @ inverse)[:, None]
            error = residuals.square().mean().item()
            if best is None or error < best[0]:
                best = error, width, dual, residuals
    assert best is not None
    error, width, dual, residuals = best
    weight = torch.zeros(outputs, inputs.shape[1])
    weight[:, -width:] = dual.float().T @ inputs[:, -width:] / width
    scale, shift = logit_scaling(targets - residuals, labels)
    bias = scale * (mean + dual.sum(0) + shift)
    return Ridge(scale * weight, bias.float(), error / max(centered.square().mean().item(), 1e-12))


def logit_scaling(left_out: Tensor, labels: Tensor) -> tuple[float, float]:
    """The scale and the shift that give the left-out predictions the lowest cross-entropy."""
    if labels.is_floating_point():
        return 1.0, 0.0
    if labels.ndim == 1:
        losses = [functional.cross_entropy(scale * left_out, labels) for scale in _SCALES]
        return _SCALES[torch.stack(losses).argmin()].item(), 0.0
    loss = functional.binary_cross_entropy_with_logits
    losses = [loss(scale * (left_out - 0.5), labels.double()) for scale in _SCALES]
    return _SCALES[torch.stack(losses).argmin()].item(), -0.5
