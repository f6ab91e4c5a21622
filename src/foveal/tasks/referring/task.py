"""The loss on masks, and their scores at each image's own size."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from foveal.data.transforms.normalize import Normalizer
from foveal.protocols import Task
from foveal.user_loss import UserLoss

PRECISIONS = (50, 60, 70, 80, 90)
_GROUP_WEIGHTS = (0.001, 0.01, 0.1)
_TRAINING_THRESHOLD = 0.35


class Referring(Task):
    monitor = "oiou"
    maximize = True
    unsummed = ("miou",)

    def __init__(self, normalize: Normalizer, user_loss: UserLoss | None = None) -> None:
        self.normalize = normalize
        self.user_loss = user_loss

    def segment(self, model: nn.Module, batch: Mapping[str, Any]) -> tuple[Tensor, list[Tensor]]:
        images = self.normalize(batch["image"])
        return model(images, batch["token_ids"], batch["attention_mask"])  # type: ignore[no-any-return]

    def loss(self, model: nn.Module, batch: Mapping[str, Any]) -> dict[str, Tensor]:
        """The IoU here is a cheap one, at the model's size and at CGFormer's lower threshold."""
        logits, groups = output = self.segment(model, batch)
        found, truth = logits.detach().sigmoid() >= _TRAINING_THRESHOLD, batch["mask"]
        iou = (found & truth).sum((1, 2)) / ((found | truth).sum((1, 2)) + 1e-6)
        metrics = {"iou": 100 * iou.mean(), "prec@50": 100 * (iou > 0.5).float().mean()}
        if self.user_loss is not None:
            return self.user_loss(output, truth) | metrics
        return {"loss": mask_losses(logits, groups, truth).mean(), **metrics}

    def score(self, model: nn.Module, batch: Mapping[str, Any]) -> dict[str, Tensor]:
        logits, groups = self.segment(model, batch)
        counts = [
            torch.stack([(found & truth).sum(), (found | truth).sum()])
            for own, truth in zip(logits, batch["truth"], strict=True)
            for found in [mask_at(own, truth.shape)]
        ]
        home = logits.device if logits.is_cuda else torch.device("cpu")  # MPS has no float64.
        shared, covered = torch.stack(counts).to(home).double().unbind(1)
        iou = shared / (covered + 1e-6)
        return {
            "loss": mask_losses(logits, groups, batch["mask"]),
            "miou": iou,
            "intersection": shared,
            "union": covered,
            **{f"prec@{percent}": iou > percent / 100 for percent in PRECISIONS},
        }

    def summarize(self, totals: Mapping[str, Tensor], count: int) -> dict[str, float]:
        sums = {name: total.sum().item() for name, total in totals.items()}
        return {
            "loss": sums["loss"] / count,
            "miou": 100 * sums["miou"] / count,
            "oiou": 100 * sums["intersection"] / max(sums["union"], 1),
            **{f"prec@{p}": 100 * sums[f"prec@{p}"] / count for p in PRECISIONS},
        }


def mask_at(logits: Tensor, size: Sequence[int]) -> Tensor:
    """One image's mask at (height, width). As in the paper, the probability is resized."""
    probs = logits.sigmoid()[None, None]
    return functional.interpolate(probs, size, mode="bicubic", align_corners=True)[0, 0] > 0.5


def mask_losses(logits: Tensor, groups: Sequence[Tensor], masks: Tensor) -> Tensor:
    """For each sample: Dice and cross-entropy on the mask, and Dice on each step's groups."""
    target = masks.float()
    entropy = functional.binary_cross_entropy_with_logits(logits, target, reduction="none")
    total = _dice(logits, target) + entropy.mean((1, 2))
    for weight, group in zip(_GROUP_WEIGHTS, groups, strict=True):
        coarse = functional.interpolate(target[:, None], group.shape[1:])[:, 0]
        total = total + weight * _dice(group, coarse)
    return total


def _dice(logits: Tensor, target: Tensor) -> Tensor:
    probs = logits.sigmoid()
    return 1 - (2 * (probs * target).sum((1, 2)) + 1) / ((probs + target).sum((1, 2)) + 1)
