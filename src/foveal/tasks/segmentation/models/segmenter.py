"""Any backbone under a decoder."""

import math
from functools import cached_property
from typing import Any, Self

from torch import Tensor, nn

from foveal.data.config import ImageSize, as_shape
from foveal.errors import InputError
from foveal.models.backbone import Backbone, all_maps
from foveal.models.fused_probe import normalized
from foveal.models.probe import backbone_tensors
from foveal.optim.groups import layer_numbers
from foveal.tasks.segmentation.config import GRID
from foveal.tasks.segmentation.models import light, upernet
from foveal.tasks.segmentation.models.layers import resize


class Segmenter(nn.Module):
    """Returns logits at a fraction of the input's size. Subclasses add the `decode_head`."""

    decode_head: nn.Module

    def __init__(self, backbone: Backbone, image_size: ImageSize) -> None:
        super().__init__()
        self.backbone: Any = backbone.body
        self.channels, self._indices, self.is_frozen = backbone.channels, backbone.indices, False
        # Patches of 14 pixels see a slightly smaller image, so that each stands for 16.
        self.strides = [2 ** math.ceil(math.log2(stride)) for stride in backbone.strides]
        self._zoom = backbone.strides[-1] / self.strides[-1]
        if self._zoom != 1 and hasattr(self.backbone, "set_input_size"):
            self.backbone.set_input_size(img_size=self._zoomed(as_shape(image_size)))

    def features(self, images: Tensor) -> list[Tensor]:
        """The decoder's inputs, each exactly the image's size divided by its stride."""
        shape = images.shape[2:]
        maps = all_maps(self.backbone, resize(images, self._zoomed(shape)))
        return [
            resize(maps[index], [-(-side // stride) for side in shape])
            for index, stride in zip(self._indices, self.strides, strict=True)
        ]

    def freeze_backbone(self) -> None:
        self.is_frozen = True
        self.backbone.eval().requires_grad_(False)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.backbone.train(mode and not self.is_frozen)
        return self

    def no_weight_decay(self) -> set[str]:
        return {f"backbone.{rule}" for rule in getattr(self.backbone, "no_weight_decay", set)()}

    def layer_number(self, name: str) -> int:
        return self._layers.get(name, max(self._layers.values()) + 1)

    def adapt_weights(self, stored: dict[str, Tensor]) -> dict[str, Tensor]:
        own = getattr(self.backbone, "adapt_weights", dict)(backbone_tensors(stored))
        others = {key: each for key, each in stored.items() if not key.startswith("backbone.")}
        return others | {f"backbone.{key}": each for key, each in own.items()}

    @cached_property
    def _layers(self) -> dict[str, int]:
        return {f"backbone.{name}": layer for name, layer in layer_numbers(self.backbone).items()}

    def _zoomed(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(round(side * self._zoom) for side in shape)


class LightSegmenter(Segmenter):
    decode_head: light.LightDecoder

    def __init__(
        self, backbone: Backbone, image_size: ImageSize, num_classes: int, width: int | None
    ) -> None:
        super().__init__(backbone, image_size)
        if max(self.strides) > GRID:
            raise InputError(
                f"The light decoder takes maps with strides up to {GRID}, and this backbone's is "
                f"{max(self.strides)}. Give --segmentation.head upernet."
            )
        width = width or light.WIDTH
        self.decode_head = light.LightDecoder(self.channels, self.strides, num_classes, width)

    def forward(self, images: Tensor, features: list[Tensor] | None = None) -> Tensor:
        return self.decode_head(features or self.features(images), images)  # type: ignore[no-any-return]

    def features(self, images: Tensor) -> list[Tensor]:
        return [normalized(each.permute(0, 2, 3, 1)) for each in super().features(images)]

    def get_classifier(self) -> list[nn.Module]:
        return [self.decode_head.conv_seg, self.decode_head.conv_edges]


class UperNet(Segmenter):
    """In training it returns a dictionary of "logits" and "auxiliary"."""

    decode_head: upernet.UperHead

    def __init__(
        self, backbone: Backbone, image_size: ImageSize, num_classes: int, width: int | None
    ) -> None:
        super().__init__(backbone, image_size)
        channels = self.channels
        if len(channels) < upernet.LEVELS:
            raise InputError(
                f"UperNet needs {upernet.LEVELS} feature maps, and this backbone gives "
                f"{len(channels)}. Give --segmentation.head light."
            )
        width = width or min(upernet.WIDEST, channels[-1])
        is_flat = len(set(self.strides)) == 1
        self.neck = upernet.PyramidNeck(channels[0]) if is_flat else nn.Identity()
        self.decode_head = upernet.UperHead(channels, num_classes, width)
        self.auxiliary_head = upernet.AuxiliaryHead(channels, num_classes, width)

    def forward(self, images: Tensor) -> Tensor | dict[str, Tensor]:
        maps = self.neck(self.features(images))
        logits: Tensor = self.decode_head(maps)
        return (
            {"logits": logits, "auxiliary": self.auxiliary_head(maps)} if self.training else logits
        )

    def get_classifier(self) -> list[nn.Module]:
        return [self.decode_head.conv_seg, self.auxiliary_head.conv_seg]
