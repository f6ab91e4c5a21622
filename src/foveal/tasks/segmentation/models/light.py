"""A small decoder that takes meaning from a backbone's maps, and edges from the image."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from foveal.models.dense import ConvBlock, Projection, resize

WIDTH = 128
_STEM_STRIDES = (2, 4, 8)
_FULL_WIDTH_STRIDE, _LEAST_WIDTH = 16, 8


class LightDecoder(nn.Module):
    """Doubles the resolution stage by stage, up to half of the image's.

    Each stage adds the backbone's maps of its stride, and the last three a shallow CNN's. All of
    it is local, so it can train on small crops of stored maps.
    """

    def __init__(
        self, channels: Sequence[int], strides: Sequence[int], num_classes: int, width: int
    ) -> None:
        super().__init__()
        self._map_strides = strides
        coarsest = max(*strides, _STEM_STRIDES[-1])
        self._strides = [coarsest >> n for n in range(coarsest.bit_length() - 1)]

        def width_at(stride: int) -> int:
            return max(_LEAST_WIDTH, min(width, width * stride // _FULL_WIDTH_STRIDE))

        widths, stem = [*map(width_at, self._strides)], [3, *map(width_at, _STEM_STRIDES)]
        self.projections = nn.ModuleList(map(Projection, channels, map(width_at, strides)))
        self.stem = nn.ModuleList(ConvBlock(*pair, 3, stride=2) for pair in pairwise(stem))
        self.stages = nn.ModuleList(ConvBlock(each, each, 3) for each in widths)
        # A token knows what lies in each corner of its patch, so it is unfolded, not blurred.
        self.unfold = nn.Sequential(nn.Conv2d(widths[0], 4 * widths[1], 1), nn.PixelShuffle(2))
        self.reductions = nn.ModuleList(nn.Conv2d(*pair, 1) for pair in pairwise(widths[1:]))
        # The last stage is too narrow to tell many classes apart, and only has to move edges.
        self.conv_seg = nn.Conv2d(width_at(_STEM_STRIDES[-1]), num_classes, 1)
        self.conv_edges = nn.Conv2d(widths[-1], num_classes, 1)

    def forward(self, maps: Sequence[Tensor], images: Tensor) -> Tensor:
        """The maps are NHWC and layer-normalised."""
        inputs: dict[int, list[Tensor]] = {stride: [] for stride in self._strides}
        for stride, project, features in zip(
            self._map_strides, self.projections, maps, strict=True
        ):
            inputs[stride].append(project(features))
        for stride, block in zip(_STEM_STRIDES, self.stem, strict=True):
            inputs[stride].append(images := block(images))

        outputs: list[Tensor] = []
        for number, (stage, parts) in enumerate(zip(self.stages, inputs.values(), strict=True)):
            if number == 1:
                parts.append(self.unfold(outputs[0]))
            elif number:
                coarse = self.reductions[number - 2](outputs[-1])
                parts.append(resize(coarse, [2 * side for side in coarse.shape[2:]]))
            x = sum(parts[1:], parts[0]).contiguous(memory_format=torch.channels_last)
            outputs.append(x + stage(x))
        edges: Tensor = self.conv_edges(outputs[-1])
        return edges + resize(self.conv_seg(outputs[-len(_STEM_STRIDES)]), edges.shape[2:])
