"""A small dense head that takes meaning from a backbone's maps, and edges from the image."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from foveal.data.config import ImageSize
from foveal.errors import InputError
from foveal.models.backbone import Backbone
from foveal.models.dense import ConvBlock, DenseModel, Projection
from foveal.tasks.detection.models.dense_loss import STRIDES, dense_loss
from foveal.tasks.detection.models.detector import Detector, surest
from foveal.tasks.detection.models.edges import snap_to_edges
from foveal.tasks.detection.models.suppression import suppress

WIDTH = 128
_CANDIDATES = 1000
_PRIOR, _USUAL_REACH, _DOUBT = 0.01, 2, -2
"""At the start: a class's probability, a side's distance in cells, and the logit of an edge."""
_LOG_FARTHEST = 6


class DenseHead(nn.Module):
    """Gives class logits and the distances to a box's four sides, at each of STRIDES.

    All of it is local, so it can train on small crops of stored maps.
    """

    def __init__(
        self, channels: Sequence[int], strides: Sequence[int], num_classes: int, width: int
    ) -> None:
        super().__init__()
        widths = {4: width // 4, 8: width // 2, 16: width, 32: width}
        self._strides = [max(4, stride) for stride in strides]
        self.projections = nn.ModuleList(
            map(Projection, channels, [widths[n] for n in self._strides])
        )
        self.stem = ConvBlock(3, widths[4], 5, stride=4)
        self.down = nn.ModuleList(ConvBlock(widths[n], widths[2 * n], 3, 2) for n in (4, 8, 16))
        self.blocks = nn.ModuleList(ConvBlock(widths[n], widths[n], 3) for n in (16, 32, 16, 8))
        # A token knows what lies in each corner of its patch, so it is unfolded, not blurred.
        self.unfold = nn.Sequential(nn.Conv2d(width, 4 * widths[8], 1), nn.PixelShuffle(2))
        self.classes = nn.ModuleList(_output(widths[n], num_classes, _PRIOR) for n in STRIDES)
        self.sides = nn.ModuleList(_output(widths[n], 4, _USUAL_REACH) for n in STRIDES)
        self.edges = _output(widths[STRIDES[0]], 8, 1)
        nn.init.constant_(self.edges.get_parameter("bias")[4:], _DOUBT)

    def forward(self, maps: Sequence[Tensor], images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each cell's logits, its box, and its rough box before that was moved to the edges.

        The maps are NHWC and layer-normalised.
        """

        def joined(x: Tensor, stride: int) -> Tensor:
            for own, project, features in zip(self._strides, self.projections, maps, strict=True):
                if own == stride:
                    part = project(features)
                    x = x + functional.avg_pool2d(part, part.shape[2] // x.shape[2])
            return x.contiguous(memory_format=torch.channels_last)

        def refined(x: Tensor, block: int) -> Tensor:
            return x + self.blocks[block](x)  # type: ignore[no-any-return]

        fine = joined(self.down[0](joined(self.stem(images), 4)), 8)
        middle = refined(joined(self.down[1](fine), 16), 0)
        coarse = refined(joined(self.down[2](middle), 32), 1)
        middle = refined(middle + functional.interpolate(coarse, scale_factor=2.0), 2)
        levels = refined(fine + self.unfold(middle), 3), middle, coarse
        logits = [_rows(layer(x)) for layer, x in zip(self.classes, levels, strict=True)]
        sides = [layer(x) for layer, x in zip(self.sides, levels, strict=True)]
        rough = torch.cat([*map(_boxes, sides, STRIDES)], 1)
        return torch.cat(logits, 1), snap_to_edges(rough, self.edges(levels[0]), STRIDES[0]), rough


class LightDetector(DenseModel, Detector):
    def __init__(
        self, backbone: Backbone, image_size: ImageSize, num_classes: int, width: int | None
    ) -> None:
        super().__init__(backbone, image_size)
        if max(self.strides) > STRIDES[-1]:
            raise InputError(
                f"The light head takes maps with strides up to {STRIDES[-1]}, and this backbone's "
                f"is {max(self.strides)}. Choose another --model."
            )
        self.head = DenseHead(self.channels, self.strides, num_classes, width or WIDTH)

    def forward(
        self,
        images: Tensor,
        targets: Tensor | None = None,
        usual_count: float = 1,
        features: list[Tensor] | None = None,
    ) -> dict[str, Tensor]:
        logits, boxes, rough = self.head(features or self.tokens(images), images)
        output = {"logits": logits, "boxes": boxes}
        if targets is not None:
            losses = dense_loss(logits, boxes, rough, targets, images.shape[2:])
            output["losses"] = losses / usual_count
        return output

    def select(self, output: Mapping[str, Tensor]) -> Tensor:
        return suppress(surest(output["boxes"], output["logits"].sigmoid(), _CANDIDATES))

    def get_classifier(self) -> list[nn.Module]:
        return [*self.head.classes]


def _output(inputs: int, outputs: int, start: float) -> nn.Conv2d:
    """Its outputs start near the logarithm of `start`."""
    layer = nn.Conv2d(inputs, outputs, 1)
    nn.init.normal_(layer.weight, std=0.01)
    nn.init.constant_(layer.get_parameter("bias"), math.log(start))
    return layer


def _rows(x: Tensor) -> Tensor:
    return x.flatten(2).mT.float()


def _boxes(sides: Tensor, stride: int) -> Tensor:
    rows, columns = (torch.arange(count, device=sides.device) for count in sides.shape[2:])
    centres = torch.stack(torch.meshgrid(columns, rows, indexing="xy"), 2).flatten(0, 1) + 0.5
    before, after = _rows(sides).clamp(max=_LOG_FARTHEST).exp().chunk(2, 2)
    return stride * torch.cat([centres - before, centres + after], 2)
