"""Turns a dense head's many candidates for an object into one box."""

import torch
from torch import Tensor
from torchvision.ops import box_iou, nms

from foveal.tasks.detection.data.samples import CLASS
from foveal.tasks.detection.matching import CONFIDENCE
from foveal.tasks.detection.models.detector import MOST_BOXES, SAME_OBJECT

_VOTING = 0.6
_ROUNDS = 32


def suppress(candidates: Tensor) -> Tensor:
    """Non-maximum suppression, and then box voting (Gidaris and Komodakis, 2015).

    Rows that are left over have a confidence of 0.
    """
    boxes, labels, confidences = candidates[..., :4], *candidates[..., CLASS:].unbind(2)
    # A fixed shape, so that the model exports and a GPU need not wait for the count.
    best, places = (confidences * _survivors(candidates)).topk(min(MOST_BOXES, boxes.shape[1]))
    kept = candidates.gather(1, places[..., None].expand(-1, -1, CONFIDENCE))
    is_voter = (box_iou(kept[..., :4], boxes) > _VOTING) & (kept[..., CLASS:] == labels[:, None])
    weights = is_voter * confidences[:, None]
    voted = weights @ boxes / weights.sum(2, keepdim=True).clamp(min=1e-30)
    return torch.cat([voted, kept[..., CLASS:], best[..., None]], 2)


def _survivors(candidates: Tensor) -> Tensor:
    """1 for each candidate that no surer one of its class overlaps, and 0 for the rest."""
    boxes, labels, confidences = candidates[..., :4], *candidates[..., CLASS:].unbind(2)
    is_joint = torch.compiler.is_exporting()
    if is_joint and not torch.onnx.is_in_onnx_export():
        return _survivors_by_matrix(boxes, labels)
    # Moved apart, classes and images don't overlap. ONNX has no loop over a batch of any size.
    images = torch.arange(boxes.shape[0], device=boxes.device)[:, None] * is_joint
    shifts = torch.stack([labels, images + torch.zeros_like(labels)] * 2, 2)
    apart = boxes + shifts * (boxes.max() - boxes.min() + 1).ceil()

    def flags(own: Tensor, scores: Tensor) -> Tensor:
        return torch.zeros_like(scores).index_fill(0, nms(own, scores, SAME_OBJECT), 1)

    if is_joint:
        return flags(apart.flatten(0, 1), confidences.flatten()).view_as(confidences)
    return torch.stack([*map(flags, apart, confidences)])


def _survivors_by_matrix(boxes: Tensor, labels: Tensor) -> Tensor:
    """The same without torchvision's operator, for boxes that come the surest first.

    This is Cluster-NMS (Zheng et al., 2020). Each round settles one more link of a chain of boxes
    that each overlap the next, so it is exact unless such a chain is longer than _ROUNDS.
    """
    is_rival = (box_iou(boxes, boxes) > SAME_OBJECT) & (labels[:, None] == labels[..., None])
    removes, kept = is_rival.float().triu(1), torch.ones_like(labels)[:, None]
    for _ in range(_ROUNDS):
        kept = (kept @ removes == 0).float()
    return kept[:, 0]
