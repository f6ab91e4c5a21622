"""A Transformers detector, such as DETR, RT-DETR or D-FINE, under its own head and loss."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.ops import box_convert

from foveal.data.config import ImageSize, as_shape
from foveal.errors import InputError, first_line
from foveal.models.backbone import unused_parameters
from foveal.models.hub_backbone import changed_config
from foveal.models.transformers_parts import instantiate
from foveal.tasks.detection.models.detector import MOST_BOXES, Detector, surest


class HubDetector(Detector):
    """`origin` is where its weights are, or None for fresh ones. `changes` edit the config."""

    _has_no_object = False
    """Whether the last logit stands for no object, as in DETR. Otherwise each has a sigmoid."""

    def __init__(
        self,
        origin: str | None,
        image_size: ImageSize,
        num_classes: int,
        /,
        config: Mapping[str, Any],
        **changes: Any,
    ) -> None:
        from transformers import MODEL_FOR_OBJECT_DETECTION_MAPPING

        super().__init__()
        own = changed_config(config, changes)
        own.num_labels = num_classes
        if (kind := MODEL_FOR_OBJECT_DETECTION_MAPPING.get(type(own), None)) is None:
            raise InputError(
                f"Transformers has no detector of the type '{own.model_type}'. Choose one such as "
                "D-FINE, RT-DETR or DETR."
            )
        self.network = instantiate(kind, own, origin, ignore_mismatched_sizes=True)
        self._num_classes = num_classes
        self._freeze_unused(*as_shape(image_size))

    def forward(
        self, images: Tensor, targets: Tensor | None = None, usual_count: float = 1
    ) -> dict[str, Tensor]:
        height, width = images.shape[2:]
        sides = images.new_tensor([width, height] * 2)
        labels = None if targets is None else [_as_labels(rows, sides) for rows in targets]
        # Such a loss has two divisors, which only a single image keeps apart from the others'.
        is_apart = self._has_no_object and not self.network.config.auxiliary_loss
        found = self.network(images, labels=None if is_apart else labels)
        logits, centred = found.logits.float(), found.pred_boxes.float()
        output = {"logits": logits, "boxes": box_convert(centred, "cxcywh", "xyxy") * sides}
        if labels is None:
            return output
        if not is_apart:
            count = max(1, sum(len(each["boxes"]) for each in labels))
            # Without any object, the embedding of noisy queries would get no gradient for DDP.
            idle = sum(0 * layer.get_parameter("weight").sum() for layer in self.get_classifier())
            mean = found.loss * count / usual_count / len(images) + idle
            return output | {"losses": mean.repeat(len(images))}
        own = zip(logits.split(1), labels, centred.split(1), strict=True)
        loss, config = self.network.loss_function, self.network.config
        losses = [
            loss(scores, [truth], images.device, boxes, config)[0] for scores, truth, boxes in own
        ]
        return output | {"losses": torch.stack(losses)}

    def select(self, output: Mapping[str, Tensor]) -> Tensor:
        logits = output["logits"]
        if not self._has_no_object:
            return surest(output["boxes"], logits.sigmoid(), MOST_BOXES)
        chances = logits.softmax(2)[..., :-1]  # Each query answers with its likeliest class.
        likeliest = chances * (chances == chances.amax(2, keepdim=True))
        return surest(output["boxes"], likeliest, logits.shape[1])

    def get_classifier(self) -> list[nn.Module]:
        """The layers that have a row for each class."""
        counts = (self._num_classes, self._num_classes + 1)
        return [
            layer
            for name, layer in self.named_modules()
            if isinstance(layer, nn.Linear | nn.Embedding)
            and len(layer.weight) in counts
            and ("class" in name or "score" in name)
        ]

    def _freeze_unused(self, height: int, width: int) -> None:
        """DDP would wait for the gradients of what the loss never reaches."""
        images, buffers = torch.zeros(2, 3, height, width), [b.clone() for b in self.buffers()]
        try:
            with torch.no_grad():
                self._has_no_object = self.eval()(images[:1])["logits"].shape[2] > self._num_classes
            with torch.enable_grad():
                targets = torch.tensor([0.0, 0, 8, 8, 0]).expand(2, 1, 5)
                losses = self.train()(images, targets)["losses"]
        except (RuntimeError, ValueError) as error:
            raise InputError(
                f"This model cannot take {height}x{width} images: {first_line(error)}"
            ) from error
        for parameter in unused_parameters(self, [losses]):
            parameter.requires_grad_(False)
        for buffer, before in zip(self.buffers(), buffers, strict=True):
            buffer.copy_(before)


def _as_labels(rows: Tensor, sides: Tensor) -> dict[str, Tensor]:
    rows = rows[rows[:, 4] >= 0]
    boxes = box_convert(rows[:, :4] / sides, "xyxy", "cxcywh")
    return {"class_labels": rows[:, 4].long(), "boxes": boxes}
