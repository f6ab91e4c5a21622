"""Decides from small labelled images, with no training, whether a mirror image keeps its class."""

import torch
from torch import Tensor
from torch.nn import functional

from foveal.data.config import Preprocessing
from foveal.data.samples import LabelledSamples
from foveal.training.probing import plain_batch

_FEWEST_IMAGES, _MOST_IMAGES, _SIDE = 500, 5000, 14
# About half of them change sides, and the sign test below needs ten to find harm.
_FEWEST_OF_A_CLASS = 30
_SHARE_RECOGNISED, _SAME_IMAGE = 2 / 3, 0.9999
# In standard deviations of a sign test. One class among many needs more, or chance would decide.
_HARM_TO_ALL, _HARM_TO_A_CLASS = 2, 3


def are_flips_safe(samples: LabelledSamples, preprocessing: Preprocessing) -> bool:
    """False also where the images, or those of any class, are too few to tell."""
    if samples.is_multi_label or len(samples) < _FEWEST_IMAGES:
        return False
    generator = torch.Generator().manual_seed(0)
    rows = torch.randperm(len(samples), generator=generator)[:_MOST_IMAGES].sort().values.numpy()
    labels = torch.tensor(samples.labels)
    if labels[rows].bincount(minlength=len(samples.classes))[labels].min() < _FEWEST_OF_A_CLASS:
        return False
    thumbnails = [
        functional.adaptive_avg_pool2d(plain_batch(samples.images, preprocessing, part), _SIDE)
        for part in (rows[start : start + 100] for start in range(0, len(rows), 100))
    ]
    return mirrors_keep_labels(torch.cat(thumbnails), labels[rows])


def mirrors_keep_labels(images: Tensor, labels: Tensor) -> bool:
    """Labels each image by its nearest neighbour among the others, and among their mirror images.

    The mirror images alone must get most of what the others get right, as those of characters do
    not. And beside the others they must harm no class, as a left arrow's would harm a right one's.
    """
    plain, mirrored = (_unit_rows(each) for each in (images, images.flip(-1)))
    # No mirror image is nearer than a copy, so copies would hide all harm.
    is_same = (plain @ plain.T > _SAME_IMAGE).fill_diagonal_(True)
    (near, index), (mirror_near, mirror_index) = (
        (plain @ gallery.T).masked_fill_(is_same, -2).max(1) for gallery in (plain, mirrored)
    )
    is_right, is_mirror_right = labels[index] == labels, labels[mirror_index] == labels
    if not is_mirror_right.sum() >= _SHARE_RECOGNISED * is_right.sum() > 0:
        return False
    is_changed = (mirror_near > near) & (is_right != is_mirror_right)
    changes, lost = (labels.bincount(each.float()) for each in (is_changed, is_changed & is_right))
    harm = 2 * lost - changes
    return bool(
        harm.sum() <= _HARM_TO_ALL * changes.sum().sqrt()
        and (harm <= _HARM_TO_A_CLASS * changes.sqrt()).all()
    )


def _unit_rows(images: Tensor) -> Tensor:
    rows = images.flatten(1)
    return functional.normalize(rows - rows.mean(1, keepdim=True))
