"""What the models that predict masks and boxes share."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from foveal.data.config import ImageSize, Preprocessing, as_shape
from foveal.models.backbone import Backbone, all_maps
from foveal.models.fused_probe import Standardizer, compute_dtype, normalized
from foveal.models.probe import backbone_tensors
from foveal.optim.groups import layer_numbers

SUMMARY_SIDE = 128


class DenseModel(nn.Module):
    """A backbone whose maps have strides that are powers of two. Subclasses add the head."""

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
        """The head's inputs, each exactly the image's size divided by its stride."""
        shape = images.shape[2:]
        maps = all_maps(self.backbone, resize(images, self._zoomed(shape)))
        return [
            resize(maps[index], [-(-side // stride) for side in shape])
            for index, stride in zip(self._indices, self.strides, strict=True)
        ]

    def tokens(self, images: Tensor) -> list[Tensor]:
        """The same in NHWC and layer-normalised, as a light head takes them."""
        return [normalized(each.permute(0, 2, 3, 1)) for each in self.features(images)]

    def summary(self, images: Tensor) -> Tensor:
        """The mean of each map, side by side: an embedding that no label has shaped directly."""
        return torch.cat([each.mean((1, 2)) for each in self.tokens(images)], 1)

    def summary_view(self, preprocessing: Preprocessing) -> Preprocessing:
        """How `summary` is shown an image: whole, and small unless the backbone's size is fixed."""
        is_fixed = hasattr(self.backbone, "set_input_size")
        size = preprocessing.image_size if is_fixed else min(SUMMARY_SIDE, *preprocessing.shape)
        return preprocessing.model_copy(update={"image_size": size, "fit": "squash"})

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


class Projection(nn.Module):
    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.standardize, self.linear = Standardizer(channels), nn.Linear(channels, width)

    def forward(self, features: Tensor) -> Tensor:
        """From NHWC to NCHW."""
        features = features.to(compute_dtype(features))
        return self.standardize.then(self.linear, features).permute(0, 3, 1, 2)


class ConvBlock(nn.Module):
    """A convolution, BatchNorm and ReLU, under mmsegmentation's names."""

    def __init__(self, inputs: int, outputs: int, kernel: int, stride: int = 1) -> None:
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
        self.bn = nn.BatchNorm2d(outputs)

    def forward(self, x: Tensor) -> Tensor:
        x, bn = self.conv(x), self.bn
        if self.training and x[:, 0].numel() == 1:  # One image, pooled whole, has no variance.
            x = functional.batch_norm(x, bn.running_mean, bn.running_var, bn.weight, bn.bias)
        else:
            x = bn(x)
        return functional.relu(x, inplace=True)


def resize(x: Tensor, size: Sequence[int]) -> Tensor:
    if tuple(x.shape[2:]) == tuple(size):
        return x
    resized: Tensor = functional.interpolate(x, tuple(size), mode="bilinear")
    return resized
