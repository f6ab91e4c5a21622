"""UperNet (Xiao et al., 2018) and its auxiliary head, under mmsegmentation's key names."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from foveal.models.dense import ConvBlock, resize

LEVELS, WIDEST = 4, 512
_POOL_SCALES = (1, 2, 3, 6)
_DROPOUT, _WIDEST_AUXILIARY = 0.1, 256


class _AveragePool(nn.Module):
    """AdaptiveAvgPool2d as two matmuls: it has no deterministic gradient, and no ONNX operator."""

    def __init__(self, cells: int) -> None:
        super().__init__()
        self.cells = cells

    def forward(self, x: Tensor) -> Tensor:
        return self._matrix(x, x.shape[2]) @ x @ self._matrix(x, x.shape[3]).T

    def _matrix(self, x: Tensor, length: int) -> Tensor:
        cell = torch.arange(self.cells, device=x.device)[:, None]
        place = torch.arange(length, device=x.device)
        overlaps = ((place + 1) * self.cells > cell * length) & (
            place * self.cells < (cell + 1) * length
        )
        weights = overlaps.to(x.dtype)
        return weights / weights.sum(1, keepdim=True)


class UperHead(nn.Module):
    def __init__(self, channels: Sequence[int], num_classes: int, width: int) -> None:
        super().__init__()
        *finer, top = channels
        self.psp_modules = nn.ModuleList(
            nn.Sequential(_AveragePool(scale), ConvBlock(top, width, 1)) for scale in _POOL_SCALES
        )
        self.bottleneck = ConvBlock(top + len(_POOL_SCALES) * width, width, 3)
        self.lateral_convs = nn.ModuleList(ConvBlock(each, width, 1) for each in finer)
        self.fpn_convs = nn.ModuleList(ConvBlock(width, width, 3) for _ in finer)
        self.fpn_bottleneck = ConvBlock(len(channels) * width, width, 3)
        self.dropout, self.conv_seg = nn.Dropout2d(_DROPOUT), _classifier(width, num_classes)

    def forward(self, maps: Sequence[Tensor]) -> Tensor:
        *finer, top = maps
        pooled = [resize(pool(top), top.shape[2:]) for pool in self.psp_modules]
        x = self.bottleneck(torch.cat([top, *pooled], 1))
        levels = [x]
        for level in reversed(range(len(finer))):
            x = self.lateral_convs[level](finer[level]) + resize(x, finer[level].shape[2:])
            levels.insert(0, self.fpn_convs[level](x))
        fused = self.fpn_bottleneck(torch.cat([resize(each, x.shape[2:]) for each in levels], 1))
        return self.conv_seg(self.dropout(fused))  # type: ignore[no-any-return]


class AuxiliaryHead(nn.Module):
    """One convolution on the third map. It only trains the backbone."""

    def __init__(self, channels: Sequence[int], num_classes: int, head_width: int) -> None:
        super().__init__()
        width = min(_WIDEST_AUXILIARY, 2 * head_width)
        self.convs = nn.Sequential(ConvBlock(channels[2], width, 3))
        self.dropout, self.conv_seg = nn.Dropout2d(_DROPOUT), _classifier(width, num_classes)

    def forward(self, maps: Sequence[Tensor]) -> Tensor:
        return self.conv_seg(self.dropout(self.convs(maps[2])))  # type: ignore[no-any-return]


class PyramidNeck(nn.Module):
    """Turns four maps of one stride into a pyramid, as BEiT (Bao et al., 2022) and Vim do."""

    def __init__(self, width: int) -> None:
        super().__init__()

        def double() -> nn.Module:
            return nn.ConvTranspose2d(width, width, 2, stride=2)

        self.fpn1 = nn.Sequential(double(), nn.BatchNorm2d(width), nn.GELU(), double())
        self.fpn2, self.fpn3, self.fpn4 = nn.Sequential(double()), nn.Identity(), nn.MaxPool2d(2)

    def forward(self, maps: Sequence[Tensor]) -> list[Tensor]:
        return [layer(each) for layer, each in zip(self.children(), maps, strict=True)]


def _classifier(width: int, num_classes: int) -> nn.Conv2d:
    layer = nn.Conv2d(width, num_classes, 1)
    nn.init.normal_(layer.weight, std=0.01)
    nn.init.zeros_(layer.bias)  # type: ignore[arg-type]
    return layer
