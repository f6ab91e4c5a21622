"""A Transformers semantic segmentation model, under its own head."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from foveal.data.config import ImageSize, as_shape
from foveal.errors import InputError, first_line
from foveal.models.backbone import unused_parameters
from foveal.models.dense import resize
from foveal.models.hub_backbone import changed_config
from foveal.models.resizing import deterministic_resizing
from foveal.models.transformers_parts import instantiate
from foveal.tasks.segmentation.config import GRID


def has_own_head(config: Mapping[str, Any]) -> bool:
    return any(name.endswith("Segmentation") for name in config.get("architectures") or ())


class HubSegmenter(nn.Module):
    """`origin` is where its weights are, or None for fresh ones. `changes` edit the config."""

    def __init__(
        self,
        origin: str | None,
        image_size: ImageSize,
        num_classes: int,
        /,
        config: Mapping[str, Any],
        **changes: Any,
    ) -> None:
        from transformers import MODEL_FOR_SEMANTIC_SEGMENTATION_MAPPING

        super().__init__()
        own = changed_config(config, changes)
        own.num_labels = num_classes
        if hasattr(own, "use_auxiliary_head"):  # Its logits never leave the library's own loss.
            own.use_auxiliary_head = False
        if (kind := MODEL_FOR_SEMANTIC_SEGMENTATION_MAPPING.get(type(own), None)) is None:
            raise InputError(
                f"Transformers has no head that gives logits for each pixel for a model of type "
                f"'{own.model_type}'. Choose one such as SegFormer, UperNet, DPT or BEiT."
            )
        self.network = instantiate(kind, own, origin, ignore_mismatched_sizes=True)
        height, width = as_shape(image_size)
        try:
            with torch.enable_grad():
                logits = self.eval()(torch.zeros(1, 3, height, width))
        except (RuntimeError, ValueError) as error:
            raise InputError(
                f"This model cannot take {height}x{width} images: {first_line(error)}"
            ) from error
        for parameter in unused_parameters(self, [logits]):  # DDP would wait for them.
            parameter.requires_grad_(False)
        self.train()

    def forward(self, images: Tensor) -> Tensor:
        with deterministic_resizing():
            logits: Tensor = self.network(images).logits
        # Tiles are blended on a grid whose stride divides their corners.
        stride = min(GRID, 1 << max(1, images.shape[2] // logits.shape[2]).bit_length() - 1)
        return resize(logits, [side // stride for side in images.shape[2:]])

    def get_classifier(self) -> list[nn.Module]:
        count = self.network.config.num_labels
        layers = [m for m in self.modules() if isinstance(m, nn.Conv2d) and m.out_channels == count]
        return [*layers[-1:]]
