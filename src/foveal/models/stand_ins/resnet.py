"""timm's plain ResNets (He et al., 2016), under its names."""

from collections.abc import Iterator, Sequence

from torch import Tensor, nn
from torch.nn import functional

from foveal.models.layers import chosen_indices

_BASIC, _BOTTLENECK = (3, 3), (1, 3, 1)
RESNETS = {
    "resnet18": (_BASIC, (2, 2, 2, 2)),
    "resnet34": (_BASIC, (3, 4, 6, 3)),
    "resnet50": (_BOTTLENECK, (3, 4, 6, 3)),
    "resnet101": (_BOTTLENECK, (3, 4, 23, 3)),
    "resnet152": (_BOTTLENECK, (3, 8, 36, 3)),
}
"""The kernels of a block's convolutions, and the blocks in each stage."""


class ResNet(nn.Module):
    takes_empty_batch = True

    def __init__(self, kernels: Sequence[int], depths: Sequence[int], num_classes: int) -> None:
        super().__init__()
        channels, self._stages = 64, list[nn.Module]()
        self.conv1, self.bn1 = _conv(3, channels, 7, 2), nn.BatchNorm2d(channels)
        for index, depth in enumerate(depths):
            width, stage = 64 * 2**index, nn.Sequential()
            widths = (width, width) if kernels == _BASIC else (width, width, 4 * width)
            for stride in (2 if index else 1, *[1] * (depth - 1)):
                stage.append(_Block(channels, widths, kernels, stride))
                channels = widths[-1]
            self.add_module(f"layer{index + 1}", stage)
            self._stages.append(stage)
        self.fc = nn.Linear(channels, num_classes) if num_classes else nn.Identity()
        self.feature_info = [{"reduction": 2 ** (1 + n)} for n in range(1 + len(depths))]

    def forward(self, images: Tensor) -> Tensor:
        (last,) = self.forward_intermediates(images, 1)
        logits: Tensor = self.fc(functional.adaptive_avg_pool2d(last, 1).flatten(1))
        return logits

    def forward_intermediates(
        self, images: Tensor, indices: int | Sequence[int] | None = None, **_: object
    ) -> list[Tensor]:
        chosen = chosen_indices(indices, len(self.feature_info))
        maps = {index: each for index, each in enumerate(self._maps(images)) if index in chosen}
        return [maps[index] for index in chosen]

    def get_classifier(self) -> nn.Module:
        return self.fc

    def _maps(self, images: Tensor) -> Iterator[Tensor]:
        yield (x := self.bn1(self.conv1(images)).relu_())
        x = functional.max_pool2d(x, 3, 2, 1)
        for stage in self._stages:
            yield (x := stage(x))


class _Block(nn.Module):
    def __init__(
        self, inputs: int, widths: Sequence[int], kernels: Sequence[int], stride: int
    ) -> None:
        super().__init__()
        self._pairs = list[tuple[nn.Module, nn.Module]]()
        for index, (narrow, wide) in enumerate(zip((inputs, *widths), widths, strict=False)):
            own_stride = stride if index == kernels.index(3) else 1
            conv, norm = _conv(narrow, wide, kernels[index], own_stride), nn.BatchNorm2d(wide)
            self.add_module(f"conv{index + 1}", conv)
            self.add_module(f"bn{index + 1}", norm)
            self._pairs.append((conv, norm))
        self.downsample = (
            nn.Identity()
            if stride == 1 and inputs == widths[-1]
            else nn.Sequential(_conv(inputs, widths[-1], 1, stride), nn.BatchNorm2d(widths[-1]))
        )

    def forward(self, inputs: Tensor) -> Tensor:
        x = inputs
        for index, (conv, norm) in enumerate(self._pairs):
            x = norm(conv(x.relu_() if index else x))
        return x.add_(self.downsample(inputs)).relu_()


def _conv(inputs: int, outputs: int, kernel: int, stride: int) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
