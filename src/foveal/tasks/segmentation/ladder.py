"""What a budget needs to know of masks."""

import math

from foveal.config.fields import Fields
from foveal.data.config import Preprocessing
from foveal.tasks.segmentation.config import OVERLAP, TileConfig
from foveal.tasks.segmentation.data.samples import SegmentationSamples
from foveal.tasks.segmentation.datasets import Tiles
from foveal.tasks.segmentation.defaults import MaskStatistics
from foveal.tasks.segmentation.stored import CROP
from foveal.tasks.segmentation.tiling import Tiling
from foveal.training.dense.ladder import DenseLadder


class SegmentationLadder(DenseLadder[SegmentationSamples]):
    summary = "a light decoder on a frozen DINOv2"
    chooses = frozenset({"head", "head_width", "tiles", "scale", "shorter_side", "overlap"})
    crop = CROP

    def measure(self) -> MaskStatistics:
        return MaskStatistics.of(self.train)

    def scored_pixels(self, settings: Fields) -> float:
        return _tiled_pixels(self.val, settings, OVERLAP) / len(self.val)

    def trained_pixels(self, settings: Fields) -> float:
        return _tiled_pixels(self.train, settings, 0)

    def describe_size(self, fields: Fields) -> str:
        scale = fields.get("segmentation.scale")
        return super().describe_size(fields) + (f" in tiles, scaled by {scale:g}" if scale else "")


def _tiled_pixels(samples: SegmentationSamples, settings: Fields, overlap: float) -> float:
    """Counted, since tiles may overhang the images by more than half."""
    own = {name: settings.get(f"segmentation.{name}") for name in TileConfig.model_fields}
    config = TileConfig.parse(own | ({"overlap": overlap} if own["tiles"] else {}))
    tiling = Tiling(Preprocessing(image_size=settings["image_size"]), config)
    return len(Tiles(samples, tiling)) * math.prod(tiling.tile)
