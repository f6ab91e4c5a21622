"""Losses on pixels. Each is a mean over samples, so micro-batches add up to the batch's."""

import torch
from torch import Tensor

from foveal.models.dense import resize
from foveal.tasks.segmentation.data.legend import IGNORE


def pixel_loss(logits: Tensor, masks: Tensor, weights: Tensor, with_dice: bool) -> Tensor:
    """Cross-entropy, in which an ignored pixel counts as 0, and Dice on each sample's classes.

    Args:
        weights: Of each class, in both.
    """
    log_probs = resize(logits.float(), masks.shape[1:]).contiguous().flatten(2).log_softmax(1)
    is_labelled = masks.flatten(1) != IGNORE
    truth = (masks.flatten(1) * is_labelled).long()
    of_truth = log_probs.gather(1, truth[:, None])[:, 0]
    entropy = -(of_truth * weights[truth] * is_labelled).mean()
    if not with_dice:
        return entropy

    def by_class(values: Tensor) -> Tensor:
        return values.new_zeros(log_probs.shape[:2]).scatter_add(1, truth, values)

    shared, wanted = by_class(of_truth.exp() * is_labelled), by_class(is_labelled.float())
    found = (log_probs.exp() * is_labelled[:, None]).sum(2)
    counted = weights * (wanted > 0)
    errors = 1 - 2 * shared / (found + wanted).clamp(min=1)
    tiny = torch.finfo(errors.dtype).tiny
    return entropy + ((errors * counted).sum(1) / counted.sum(1).clamp(min=tiny)).mean()
