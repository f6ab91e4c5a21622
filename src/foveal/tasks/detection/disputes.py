"""The boxes that the model contradicts most firmly."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torchvision.ops import box_iou

from foveal.tasks.detection.data.samples import CLASS
from foveal.tasks.detection.matching import CONFIDENCE
from foveal.tasks.detection.pictures import GREEN, MAGENTA, ORANGE, Mark, draw_boxes
from foveal.training.dense.review import Dispute, Disputes

_SAME_PLACE, _BOXES_COUNTED = 0.3, 3


@dataclass
class BoxDisputes(Disputes):
    """A box counts by how far the model's confidence lies on the wrong side of its threshold.

    Only an image's worst few are summed, or crowded images would always come first.
    """

    classes: Sequence[str] = field(kw_only=True)

    legend = (
        "Magenta: sure of an object that has no such label. Orange: a label that it does not see."
    )

    def disputes(
        self, model: Any, batch: Mapping[str, Tensor], stored: Mapping[str, list[Tensor]]
    ) -> Iterator[Dispute]:
        detections = model.select(model(self.normalize(batch["image"]), **stored)).cpu()
        threshold = model.threshold.item()
        for image, found, rows in zip(
            batch["image"], detections, batch["boxes"].cpu(), strict=True
        ):
            objects, confidences = rows[rows[:, CLASS] >= 0], found[:, CONFIDENCE]
            agree = box_iou(found[:, :4], objects[:, :4]) >= _SAME_PLACE
            agree &= found[:, CLASS, None] == objects[:, CLASS]
            unlabelled = (confidences - threshold).clamp(min=0) * ~agree.any(1)
            no_match = torch.zeros(1, len(objects))  # Gives a maximum where nothing was found.
            support = torch.cat([confidences[:, None] * agree, no_match]).amax(0)
            unseen = (threshold - support).clamp(min=0)
            worst = sorted([*unlabelled.tolist(), *unseen.tolist()])[-_BOXES_COUNTED:]
            yield Dispute(
                sum(worst), partial(self._draw, image, found[unlabelled > 0], objects, unseen)
            )

    def caption(self, score: float) -> str:
        return f"disagreement {score:.2f}"

    def _draw(self, image: Tensor, extra: Tensor, objects: Tensor, unseen: Tensor) -> Image.Image:
        marks = [
            Mark(row[:4], MAGENTA, f"{self.classes[int(row[CLASS])]} {row[CONFIDENCE]:.2f}")
            for row in extra.tolist()
        ]
        missed = objects[unseen > 0].tolist()
        marks += (Mark(row[:4], ORANGE, self.classes[int(row[CLASS])]) for row in missed)
        marks += (Mark(row[:4], GREEN) for row in objects[unseen == 0].tolist())
        return draw_boxes(Image.fromarray(image.cpu().numpy()), marks)
