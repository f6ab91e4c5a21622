"""What a budget needs to know of masks."""

from foveal.config.fields import Fields
from foveal.tasks.segmentation.data.samples import SegmentationSamples
from foveal.tasks.segmentation.defaults import MaskStatistics
from foveal.tasks.segmentation.stored import CROP
from foveal.training.dense.ladder import DenseLadder

_OVERLAPPING = 1.6
"""How often tiles show each pixel."""


class SegmentationLadder(DenseLadder[SegmentationSamples]):
    summary = "a light decoder on a frozen DINOv2"
    chooses = frozenset({"head", "head_width", "tiles", "scale", "shorter_side", "overlap"})
    crop = CROP

    def measure(self) -> MaskStatistics:
        return MaskStatistics.of(self.train)

    def scored_pixels(self, settings: Fields) -> float:
        tile = super().scored_pixels(settings)
        if not settings.get("segmentation.tiles"):
            return tile
        side, sizes = settings.get("segmentation.shorter_side"), self.val.sizes
        scales = side / sizes.min(1) if side else settings["segmentation.scale"]
        return max(tile, float(_OVERLAPPING * (sizes.prod(1) * scales**2).mean()))

    def describe_size(self, fields: Fields) -> str:
        scale = fields.get("segmentation.scale")
        return super().describe_size(fields) + (f" in tiles, scaled by {scale:g}" if scale else "")
