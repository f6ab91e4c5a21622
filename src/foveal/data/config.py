"""How images are fitted to a model, and how they are varied in training."""

from typing import Annotated, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from foveal.settings import PositiveShare, Settings, Share

TaskName = Literal["classification", "mae", "referring"]
Interpolation = Literal["nearest", "bilinear", "bicubic", "lanczos"]
CropRatio = Annotated[float, Field(ge=0.25, le=1.5)]
Fit = Literal["center", "squash"]
EraseFill = Literal["noise", "colour", "mean"]
Means = tuple[float, float, float]
Spreads = tuple[PositiveFloat, PositiveFloat, PositiveFloat]


class DataConfig(Settings):
    """How to read the data."""

    columns: dict[str, str] = {}  # noqa: RUF012
    """A table's own names for image, label, split, text, mask or category, as in label=species."""
    multi_label: bool | None = None
    """Whether an image can have several labels; if open, whether a cell lists several."""
    label_separator: str | None = Field(default=None, min_length=1)
    """What stands between the labels in a table's cell, if it is not ; or |."""
    categories: tuple[str, ...] = ()
    """In referring segmentation, keep only the objects of these categories."""
    exclude_categories: tuple[str, ...] = ()
    """In referring segmentation, leave out the objects of these categories."""

    @model_validator(mode="after")
    def _check_labels(self) -> Self:
        if self.multi_label is False:
            self.refuse_unused("unless multi_label is on", "label_separator")
        return self


class Preprocessing(Settings):
    """Stored with a model, so that it always sees images the way it was validated on them."""

    image_size: PositiveInt = 224
    crop_ratio: CropRatio = 0.875
    fit: Fit = "center"
    interpolation: Interpolation = "bicubic"
    mean: Means = (0.485, 0.456, 0.406)
    std: Spreads = (0.229, 0.224, 0.225)


class AugmentConfig(Settings):
    """Augmentation of each training image."""

    crop: Literal["resized", "simple", "shift", "none"] | None = None
    """A random resized crop; a random crop at full scale, after 4 pixels of reflection;
    the evaluation view moved by a few pixels; or that view as it is."""

    min_area: PositiveShare | None = None
    """The least share of the image that a resized crop covers."""

    shift: NonNegativeInt | None = None
    """The most pixels by which a shift moves the image."""

    interpolation: Interpolation | None = None
    """The filter of a resized or simple crop, if not that of evaluation."""

    scales: tuple[PositiveInt, ...] = ()
    """Image sizes to train at; each step draws one."""

    flip: Share | None = None
    """The chance of a horizontal flip."""

    policy: str = "none"
    """three for ThreeAugment, or one of timm's strings, such as rand-m9-mstd0.5-inc1."""

    color_jitter: NonNegativeFloat = 0.0
    """The strength of random brightness, contrast and saturation."""

    erase: Share = 0.0
    """The chance of erasing part of an image."""

    erase_count: PositiveInt = 1
    """The boxes that share the erased area."""

    erase_fill: EraseFill = "noise"
    """Noise in each pixel, one random colour, or the mean colour."""

    repeats: PositiveInt = 1
    """Show each image this many times in a row, so that an epoch holds fewer different ones."""

    @property
    def crops_at_random(self) -> bool:
        return self.crop in ("resized", "simple")

    def size_at(self, step_key: int, image_size: int) -> int:
        return self.scales[step_key % len(self.scales)] if self.scales else image_size

    @model_validator(mode="after")
    def _check_crop(self) -> Self:
        crop = f"with crop '{self.crop}'"
        if self.crop not in (None, "resized"):
            self.refuse_unused(crop, "min_area")
        if self.crop not in (None, "shift"):
            self.refuse_unused(crop, "shift")
        if self.crop is not None and not self.crops_at_random:
            self.refuse_unused(crop, "interpolation")
        if not self.erase:
            self.refuse_unused("without erase", "erase_count", "erase_fill")
        return self
