"""Any model as a list of feature maps, for tasks that predict masks or boxes."""

import math
import os
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from foveal.data.config import ImageSize, as_shape
from foveal.errors import InputError, first_line
from foveal.models.architectures import find_architecture
from foveal.models.blank import trial_images
from foveal.models.create import create_model

_MOST_MAPS = 4


class Backbone(nn.Module):
    """Returns up to four NCHW feature maps, from the shallowest to the deepest.

    They are the last stages of a hierarchical model, or evenly spaced blocks of a plain ViT, which
    all have one stride. `channels` and `strides` have an entry for each.
    """

    def __init__(self, body: Any, image_size: ImageSize) -> None:
        super().__init__()
        self.body = body.eval()  # So that the trial below leaves BatchNorm's statistics alone.
        height, width = as_shape(image_size)
        with torch.enable_grad():
            maps = all_maps(body, trial_images(body, image_size))
        self.indices = choose_maps(maps)
        info = getattr(body, "feature_info", ())
        self.channels: list[int] = [maps[index].shape[1] for index in self.indices]
        self.strides: list[int] = [
            info[index]["reduction"]
            if len(info) == len(maps)
            else 2 ** round(math.log2(max(height, width) / max(maps[index].shape[2:])))
            for index in self.indices
        ]
        _drop(body, unused_parameters(body, (maps[index] for index in self.indices)))
        self.train()

    def forward(self, images: Tensor) -> list[Tensor]:
        maps = all_maps(self.body, images)
        return [maps[index] for index in self.indices]


def all_maps(body: Any, images: Tensor) -> list[Tensor]:
    maps: list[Tensor] = (
        body.feature_maps(images)
        if hasattr(body, "feature_maps")
        else body.forward_intermediates(images, norm=True, intermediates_only=True)
    )
    return maps


def create_backbone(
    name: str, image_size: ImageSize, weights: str | os.PathLike[str] | None = None, **args: Any
) -> Backbone:
    """Builds a model without its classifier. `name`, `weights` and `args` are `create_model`'s."""
    body = create_model(name, weights, 0, **find_architecture(name).size_options(image_size) | args)
    return as_backbone(body, name, image_size)


def as_backbone(body: nn.Module, name: str, image_size: ImageSize) -> Backbone:
    if not hasattr(body, "forward_intermediates"):
        raise InputError(f"'{name}' gives no feature maps: it lacks timm's forward_intermediates.")
    try:
        return Backbone(body, image_size)
    except (RuntimeError, AssertionError, ValueError, TypeError, AttributeError) as error:
        height, width = as_shape(image_size)
        raise InputError(
            f"'{name}' gives no feature maps for {height}x{width} images: {first_line(error)}"
        ) from error


def choose_maps(maps: list[Tensor]) -> list[int]:
    """The last map of each of the last stages, or evenly spaced maps if all have one size."""
    last_of_each_size = {tuple(each.shape[2:]): index for index, each in enumerate(maps)}
    if len(last_of_each_size) > 1:
        return [*last_of_each_size.values()][-_MOST_MAPS:]
    count = min(len(maps), _MOST_MAPS)
    return [len(maps) * part // count - 1 for part in range(1, count + 1)]


def unused_parameters(model: nn.Module, outputs: Iterable[Tensor]) -> set[Tensor]:
    """Finds the trainable parameters that would get no gradient, without a backward pass."""
    pending, seen = [output.grad_fn for output in outputs], set[Any]()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [parent for parent, _ in node.next_functions]
    used = {node.variable for node in seen if hasattr(node, "variable")}
    return {p for p in model.parameters() if p.requires_grad and p not in used}


def _drop(module: nn.Module, unused: set[Tensor]) -> None:
    """Removes unused layers and freezes unused single parameters, on which DDP would fail."""
    for parameter in unused.intersection(module.parameters(recurse=False)):
        parameter.requires_grad_(False)
    for name, child in module.named_children():
        if (own := set(child.parameters())) and own <= unused:
            setattr(module, name, nn.Identity())
        else:
            _drop(child, unused)
