"""Losses on logits and dense targets.

Each is a plain mean over the batch, so that micro-batches add up to the whole. With class
weights that differs from torch's, which divides by the weights that happen to be in the batch.
"""

from torch import Tensor
from torch.nn import functional


def binary_cross_entropy(logits: Tensor, targets: Tensor, class_weights: Tensor | None) -> Tensor:
    """The weights multiply each class's positive term."""
    return functional.binary_cross_entropy_with_logits(logits, targets, pos_weight=class_weights)


def cosub(logits: Tensor, targets: Tensor, class_weights: Tensor | None) -> Tensor:
    """Co-training submodels (Touvron et al., 2023). The batch's halves hold the same images."""
    other_half = logits.detach().roll(len(logits) // 2, dims=0).sigmoid()
    from_labels = binary_cross_entropy(logits, targets, class_weights)
    return (from_labels + binary_cross_entropy(logits, other_half, None)) / 2
