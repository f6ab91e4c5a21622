"""The masks that the model contradicts most firmly."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from PIL import Image
from torch import Tensor

from foveal.models.dense import resize
from foveal.reporting.pictures import side_by_side
from foveal.tasks.segmentation.data.legend import IGNORE, Legend
from foveal.tasks.segmentation.pictures import overlay
from foveal.training.dense.review import Dispute, Disputes

_RULED_OUT = 0.1


@dataclass
class MaskDisputes(Disputes):
    """The score is the share of the pixels whose label the model all but rules out."""

    classes: Legend = field(kw_only=True)

    legend = "The label, then the model's answer."

    def disputes(
        self, model: Any, batch: Mapping[str, Tensor], stored: Mapping[str, list[Tensor]]
    ) -> Iterator[Dispute]:
        images, masks = batch["image"][..., :3], batch["image"][..., 3]
        outputs = model(self.normalize(images), **stored).float()
        for image, mask, output in zip(images, masks, outputs, strict=True):
            logits, is_labelled = resize(output[None], mask.shape)[0], mask != IGNORE
            own = logits.softmax(0).gather(0, (mask * is_labelled).long()[None])[0]
            share = ((own < _RULED_OUT) & is_labelled).float().mean().item()
            answer = logits.argmax(0).byte().masked_fill(~is_labelled, IGNORE)
            yield Dispute(share, partial(self._draw, image, mask, answer))

    def caption(self, score: float) -> str:
        return f"{score:.1%} of the pixels are disputed"

    def _draw(self, image: Tensor, *masks: Tensor) -> Image.Image:
        pixels = image.cpu().numpy()
        return side_by_side(*(overlay(pixels, mask.cpu().numpy(), self.classes) for mask in masks))
