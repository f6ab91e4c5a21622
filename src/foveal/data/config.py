"""How images are fitted to a model, and how they are varied in training."""

from typing import Literal, Self

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from foveal.settings import PositiveShare, Settings, Share

Interpolation = Literal["nearest", "bilinear", "bicubic", "lanczos"]
Fit = Literal["center", "squash"]
Means = tuple[float, float, float]
Spreads = tuple[PositiveFloat, PositiveFloat, PositiveFloat]


class Preprocessing(Settings):
    """Stored with a model, so that it always sees images the way it was validated on them."""

    image_size: PositiveInt = 224
    crop_ratio: PositiveFloat = 0.875
    fit: Fit = "center"
    interpolation: Interpolation = "bicubic"
    mean: Means = (0.485, 0.456, 0.406)
    std: Spreads = (0.229, 0.224, 0.225)


class AugmentConfig(Settings):
    """Augmentation of each training image."""

    crop: Literal["resized", "shift", "none"] | None = None
    """A random resized crop; the evaluation view moved by a few pixels; or that view as it is."""

    min_area: PositiveShare | None = None
    """The least share of the image that a resized crop covers."""

    shift: NonNegativeInt | None = None
    """The most pixels by which a shift moves the image."""

    flip: Share | None = None
    """The chance of a horizontal flip."""

    @model_validator(mode="after")
    def _check_crop(self) -> Self:
        if self.crop not in (None, "resized"):
            self.refuse_unused(f"with crop '{self.crop}'", "min_area")
        if self.crop not in (None, "shift"):
            self.refuse_unused(f"with crop '{self.crop}'", "shift")
        return self
