"""The mask head, which holds three quarters of the model's arithmetic if computed as written."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from foveal.models.cgformer.upsampled_conv import upsampled_conv


def conv_norm_relu(narrow: int, wide: int, bias: bool = False) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(narrow, wide, 3, padding=1, bias=bias), nn.BatchNorm2d(wide), nn.ReLU(True)
    )


class MaskHead(nn.Module):
    """Upsamples the pixels twice, and scores each against the object's token."""

    def __init__(self, width: int, is_fast: bool) -> None:
        super().__init__()
        self.is_fast = is_fast
        double = partial(nn.Upsample, scale_factor=2, mode="bilinear")
        self.vis = nn.Sequential(
            *(double(), conv_norm_relu(width, width), double(), conv_norm_relu(width, width)),
            nn.Conv2d(width, width, 1),
        )
        self.txt = nn.Linear(width, width + 1)

    def forward(self, pixels: Tensor, token: Tensor) -> Tensor:
        """Returns logits with a one-pixel border, because the authors pad a 1 x 1 kernel."""
        query: Tensor = self.txt(token)
        vector, offset = query[:, :-1], query[:, -1, None, None, None]
        match = self._fast(pixels, vector) if self.is_fast else _match(vector, self.vis(pixels))
        return functional.pad(match, (1, 1, 1, 1)) + offset

    def _fast(self, pixels: Tensor, vector: Tensor) -> Tensor:
        _, first, _, second, last = self.vis
        assert isinstance(last, nn.Conv2d) and last.bias is not None  # noqa: PT018
        # The last convolution is linear, so it can act on one vector in place of every pixel.
        match = partial(_match, vector @ last.weight.flatten(1))
        pixels = _doubled(_doubled(pixels, first, nn.Identity()), second, match)
        return pixels + (vector * last.bias).sum(1)[:, None, None, None]


def _match(vector: Tensor, pixels: Tensor) -> Tensor:
    scores = pixels.flatten(2).mT @ vector[:, :, None]
    return torch.unflatten(scores.mT, 2, pixels.shape[2:])


def _doubled(pixels: Tensor, layers: nn.Module, then: Callable[[Tensor], Tensor]) -> Tensor:
    conv, norm, relu = layers.children()

    def finish(x: Tensor) -> Tensor:
        return then(relu(norm(x)))

    assert isinstance(conv, nn.Conv2d)
    size = [2 * side for side in pixels.shape[2:]]
    if norm.training:  # Its statistics need the whole map.
        return finish(upsampled_conv(pixels, conv.weight, size))
    return upsampled_conv(pixels, conv.weight, size, finish=finish)
