"""Linear and attentive probes: a small head trained on a frozen backbone."""

import math
from collections.abc import Sequence
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn

from foveal.data.config import ImageSize
from foveal.errors import InputError
from foveal.models.blank import trial_images
from foveal.models.layers import AttentionHead

ProbeKind = Literal["linear", "attentive"]

_EPSILON = 1e-6


class Probe(nn.Module):
    """Takes images, or the features that `features` gave for them.

    The backbone is a model built with no classes.
    """

    def __init__(
        self, backbone: Any, kind: ProbeKind, image_size: ImageSize, num_classes: int
    ) -> None:
        super().__init__()
        if kind == "attentive" and not hasattr(backbone, "forward_intermediates"):
            raise InputError("An attentive probe needs a model with timm's forward_intermediates.")
        self.kind = kind
        self.backbone = backbone.eval().requires_grad_(False)
        example = self.features(trial_images(backbone, image_size))
        self.feature_shape, width = example.shape[1:], example.shape[-1]
        self.head: nn.Module = (
            AttentionHead(width, math.gcd(width, max(1, width // 64)), num_classes)
            if kind == "attentive"
            else nn.Sequential(
                nn.BatchNorm1d(width, _EPSILON, affine=False), nn.Linear(width, num_classes)
            )
        )

    def forward(self, inputs: Tensor) -> Tensor:
        logits: Tensor = self.head(self.features(inputs) if inputs.ndim == 4 else inputs)
        return logits

    @torch.no_grad()
    def features(self, images: Tensor) -> Tensor:
        if self.kind == "linear":
            return self.backbone(images).float()  # type: ignore[no-any-return]
        (last,) = self.backbone.forward_intermediates(images, 1, norm=True, intermediates_only=True)
        return last.flatten(2).mT.float().contiguous()  # type: ignore[no-any-return]

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.backbone.eval()
        return self


def backbone_tensors(stored: dict[str, Tensor]) -> dict[str, Tensor]:
    return {k.removeprefix("backbone."): v for k, v in stored.items() if k.startswith("backbone.")}


def as_plain_head(stored: dict[str, Tensor], keys: Sequence[str]) -> dict[str, Tensor]:
    """Folds a linear probe's BatchNorm into its weight and bias, returned under `keys`."""
    if len(keys) != 2:
        return {}
    weight = stored["head.1.weight"] / (stored["head.0.running_var"] + _EPSILON).sqrt()
    bias = stored["head.1.bias"] - weight @ stored["head.0.running_mean"]
    return dict(zip(keys, (weight, bias), strict=True))
