"""Two heads on several layers of a backbone: a linear one, and a small network on the tokens.

Reading a frozen backbone at several depths recovers most of what fine-tuning gains on unusual
images, with no backward pass through it (Tang et al., 2024, arXiv 2402.04009).
"""

import math
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from foveal.data.config import ImageSize
from foveal.errors import InputError
from foveal.models.backbone import choose_maps
from foveal.models.blank import trial_images
from foveal.models.layers import Mlp, resize_grid
from foveal.models.probe import Probe

MIXES = {"both": (0.5, 0.5), "linear": (1.0, 0.0), "side": (0.0, 1.0)}
"""The shares of the linear head and the side network in the output."""

_WIDTH, _HEADS, _QUERIES, _POSITIONS = 128, 4, 4, 12


class Standardizer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.mean, self.std = nn.Buffer(torch.zeros(width)), nn.Buffer(torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean) / self.std

    def fit(self, rows: Tensor) -> None:
        self.mean.copy_(rows.mean(0))
        self.std.copy_(rows.std(0, correction=0) + 1e-3)

    def then(self, linear: nn.Linear, x: Tensor) -> Tensor:
        """`linear(self(x))`. Standardising the weights instead spares two passes over the batch."""
        weight = linear.weight / self.std
        return functional.linear(x, weight, linear.bias - (weight * self.mean).sum(1))


class SideNetwork(nn.Module):
    """A projection, a depthwise convolution, one transformer layer, and pooling by queries."""

    def __init__(self, channels: int, grid: tuple[int, int], num_classes: int) -> None:
        super().__init__()
        self.grid = grid
        self.standardize = Standardizer(channels)
        self.project = nn.Linear(channels, _WIDTH)
        self.positions = nn.Parameter(0.5 * torch.randn(1, _POSITIONS**2, _WIDTH))
        self.conv = nn.Conv2d(_WIDTH, _WIDTH, 3, padding=1, groups=_WIDTH)
        self.norm1, self.norm2, self.norm3 = (nn.LayerNorm(_WIDTH) for _ in range(3))
        self.qkv, self.proj = nn.Linear(_WIDTH, 3 * _WIDTH), nn.Linear(_WIDTH, _WIDTH)
        self.mlp = Mlp(_WIDTH, 2 * _WIDTH)
        self.queries = nn.Linear(_WIDTH, _QUERIES, bias=False)
        self.dropout = nn.Dropout(0.1)
        self.output = nn.Linear(_QUERIES * _WIDTH, num_classes)
        nn.init.zeros_(self.output.weight)
        nn.init.zeros_(self.output.bias)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.standardize.then(self.project, tokens) + resize_grid(self.positions, self.grid)
        x = x + functional.gelu(self.conv(x.mT.unflatten(2, self.grid))).flatten(2).mT
        q, k, v = self.qkv(self.norm1(x)).unflatten(2, (3, _HEADS, -1)).permute(2, 0, 3, 1, 4)
        # On a CPU, the fused kernel's backward pass takes as long as all the rest of a step.
        attention = (q / math.sqrt(q.shape[-1]) @ k.mT).softmax(-1)
        x = x + self.proj((attention @ v).transpose(1, 2).flatten(2))
        x = self.norm3(x + self.mlp(self.norm2(x)))
        pooled = self.queries(x).softmax(1).mT @ x
        return self.output(self.dropout(pooled.flatten(1)))  # type: ignore[no-any-return]


class FusedProbe(nn.Module):
    """Takes images, or the flat features that `features` gave for them: a summary, then tokens.

    The linear head is fitted in closed form, and only the side network trains, until `unfreeze`.
    """

    def __init__(self, backbone: Any, image_size: ImageSize, num_classes: int) -> None:
        super().__init__()
        if not hasattr(backbone, "forward_intermediates"):
            raise InputError("A fused probe needs a model with timm's forward_intermediates.")
        self.backbone, self.is_frozen = backbone.eval().requires_grad_(False), True
        classes, maps = self._layers(trial_images(backbone, image_size))
        self._chosen = choose_maps(maps)
        self.grid: tuple[int, int] = maps[self._chosen[-2:][0]].shape[2:]  # type: ignore[assignment]
        summaries, tokens = self._parts(classes, maps)
        self.summary_widths = [summary.shape[1] for summary in summaries]
        """Of each layer, from the shallowest."""
        width = sum(self.summary_widths)
        self.feature_shape = (width + tokens.shape[1:].numel(),)
        self.standardize = Standardizer(width)
        self.linear = nn.Linear(width, num_classes).requires_grad_(False)
        self.side = SideNetwork(tokens.shape[2], self.grid, num_classes)
        self.mix = nn.Buffer(torch.tensor(MIXES["both"]))
        nn.init.zeros_(self.linear.weight)
        nn.init.zeros_(self.linear.bias)

    def forward(self, inputs: Tensor) -> Tensor:
        summary, tokens = self.split(self.features(inputs) if inputs.ndim == 4 else inputs)
        side = self.side(tokens.to(compute_dtype(tokens)))
        if self.training and self.is_frozen:
            return side  # type: ignore[no-any-return]
        linear = self.linear(self.standardize(summary.float()))
        return self.mix[0] * linear + self.mix[1] * side  # type: ignore[no-any-return]

    def features(self, images: Tensor) -> Tensor:
        summaries, tokens = self._parts(*self._layers(images))
        return torch.cat([*summaries, tokens.flatten(1)], 1)

    def split(self, features: Tensor) -> tuple[Tensor, Tensor]:
        width = sum(self.summary_widths)
        return features[:, :width], features[:, width:].unflatten(1, (math.prod(self.grid), -1))

    def use(self, mix: str) -> None:
        self.mix.copy_(torch.tensor(MIXES[mix]))

    def unfreeze(self) -> None:
        self.is_frozen = False
        self.backbone.requires_grad_(True)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.backbone.train(mode and not self.is_frozen)
        return self

    def get_classifier(self) -> nn.Module:
        return self.linear

    def no_weight_decay(self) -> set[str]:
        return {"side.positions", "*_token", "*_tokens", "*position_embedding*", "*pos_embed"}

    def layer_number(self, name: str) -> int:
        """The heads count as the backbone's last layer."""
        number = getattr(self.backbone, "layer_number", lambda own: int(own == "head"))
        return int(
            number(name.removeprefix("backbone.") if name.startswith("backbone.") else "head")
        )

    def _parts(self, classes: list[Tensor], maps: list[Tensor]) -> tuple[list[Tensor], Tensor]:
        """Each chosen layer's class token and mean, and all their tokens side by side."""
        summaries, tokens = [], []
        for index in self._chosen:
            own = maps[index]
            if own.shape[2:] != self.grid:
                own = functional.interpolate(own, self.grid, mode="bilinear")
            tokens.append(normalized(own.flatten(2).mT))
            parts = [normalized(classes[index])] if classes else []
            summaries.append(torch.cat([*parts, tokens[-1].mean(1)], 1))
        return summaries, torch.cat(tokens, 2)

    def _layers(self, images: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        if hasattr(self.backbone, "layers_of"):
            return self.backbone.layers_of(images)  # type: ignore[no-any-return]
        return [], self.backbone.forward_intermediates(images, norm=True, intermediates_only=True)


AnyProbe = Probe | FusedProbe


def build_probe(backbone: nn.Module, kind: Any, image_size: ImageSize, count: int) -> AnyProbe:
    if kind == "fused":
        return FusedProbe(backbone, image_size, count)
    return Probe(backbone, kind, image_size, count)


def normalized(tokens: Tensor) -> Tensor:
    """Inner layers have outliers that would overflow fp16."""
    return functional.layer_norm(tokens.float(), tokens.shape[-1:])


def compute_dtype(tensor: Tensor) -> torch.dtype:
    kind = tensor.device.type
    is_mixed = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if is_mixed else torch.float32
