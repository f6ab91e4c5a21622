"""The section [detection] of a recipe, and what a model folder stores."""

from typing import Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from foveal.settings import Settings, Share

Head = Literal["light", "own"]


class ThresholdConfig(Settings):
    threshold: Share | None = None
    """The least confidence of a box that is shown. Default: that of the best F1 on validation."""


class BoxConfig(Settings):
    """Object detection."""

    box_format: Literal["xyxy", "xywh", "cxcywh"] | None = None
    """What a table's four numbers are: corners, or the sides after the top left or the centre."""


class DetectionConfig(BoxConfig, ThresholdConfig):
    """Object detection."""

    head: Head | None = None
    """A light dense head, or a Transformers detector's own."""
    head_width: int | None = Field(default=None, ge=8, multiple_of=4)
    """The channels of the light head."""

    @model_validator(mode="after")
    def _check_head(self) -> Self:
        if self.head == "own":
            self.refuse_unused("on a model's own head", "head_width")
        return self


class PredictConfig(ThresholdConfig):
    """Object detection."""

    tiles: bool = False
    """Cut a large image into overlapping tiles, in which objects keep the scale of training."""
    scale: float | None = Field(default=None, gt=0, le=16)
    """Resize each image by this factor before it is cut into tiles."""

    @model_validator(mode="after")
    def _check_tiles(self) -> Self:
        if not self.tiles:
            self.refuse_unused("without tiles", "scale")
        return self


class ModelFacts(Settings):
    """What a model folder's config.json holds under task_args."""

    head: Head
    head_width: PositiveInt | None
    ids: tuple[int, ...]
    """The data's own id for each class."""
    usual_scale: PositiveFloat
    """The factor by which a typical training image was resized."""
