"""The section [segmentation] of a recipe."""

from typing import Any, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from foveal.settings import PositiveShare, Settings, Share
from foveal.tasks.segmentation.mask_config import MaskConfig

Head = Literal["light", "upernet", "own"]

GRID = 32
"""The coarsest stride of a backbone. Tiles have sides and corners that are multiples of it."""
OVERLAP = 0.25


class TileConfig(Settings):
    """Segmentation: how large images are cut into tiles."""

    tiles: bool | None = None
    """Work on overlapping tiles of image_size. If off, the whole image is resized to that size."""
    scale: float | None = Field(default=None, gt=0, le=16)
    """Resize each image by this factor before it is cut into tiles."""
    shorter_side: int | None = Field(default=None, ge=GRID, le=2**14)
    """Resize each image's shorter side to this before it is cut into tiles."""
    overlap: float | None = Field(default=None, ge=0, le=0.75)
    """The least fraction of a tile that it shares with the next."""

    @model_validator(mode="after")
    def _check_tiles(self) -> Self:
        self.refuse_both("scale", "shorter_side")
        if self.tiles is False:
            self.refuse_unused("without tiles", "scale", "shorter_side", "overlap")
        return self

    def changed_by(self, options: "TileConfig") -> "TileConfig":
        given = options.model_dump(include={*TileConfig.model_fields}, exclude_none=True)
        if given.get("tiles") is False:
            return TileConfig(tiles=False)
        sizes = {"scale", "shorter_side"}
        return TileConfig.parse(
            self.model_dump(exclude=sizes if sizes & {*given} else None) | given
        )


class SegmentationConfig(MaskConfig, TileConfig):
    """Semantic segmentation."""

    head: Head | None = None
    """A light decoder, UperNet, or a Transformers segmentation model's own."""
    head_width: PositiveInt | None = None
    """The channels of the light decoder or of UperNet."""
    rare_crops: Share = 0.5
    """The fraction of crops that are placed on a class drawn evenly from the image's classes."""
    max_class_share: PositiveShare = 1.0
    """Draw a crop again, up to ten times, if one class covers more of it than this."""

    @model_validator(mode="after")
    def _check_head(self) -> Self:
        if self.head == "own":
            self.refuse_unused("on a model's own head", "head_width")
        return self


class ModelFacts(Settings):
    """What a model folder's config.json holds under task_args."""

    head: Head
    head_width: PositiveInt | None
    tiling: TileConfig
    usual_scale: PositiveFloat
    """The factor by which a typical training image was resized."""
    legend: dict[str, Any]

    def tiling_with(self, options: TileConfig) -> TileConfig:
        """If they turn tiles on, images keep the scale that they had in training."""
        is_unset = all(getattr(options, name) is None for name in TileConfig.model_fields)
        if self.tiling.tiles or is_unset:
            return self.tiling.changed_by(options)
        return TileConfig(tiles=True, scale=self.usual_scale, overlap=OVERLAP).changed_by(options)
