"""Settings for reading data, preprocessing and augmentation."""

import re
import unicodedata
from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    SerializerFunctionWrapHandler,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_serializer,
    model_validator,
)

from foveal.errors import InputError, described, listing, suggestion
from foveal.settings import PositiveShare, Settings, Share

Interpolation = Literal["nearest", "bilinear", "bicubic", "lanczos"]
CropRatio = Annotated[float, Field(ge=0.25, le=1.5)]
Fit = Literal["center", "squash", "pad"]
EraseFill = Literal["noise", "colour", "mean"]
Bands = tuple[PositiveInt, ...]
Means = tuple[float, float, float]
Stds = tuple[PositiveFloat, PositiveFloat, PositiveFloat]


def _parse_size(size: object) -> object:
    """Reads "224" and "HxW". A square is one number, as the first release stored it."""
    if isinstance(size, str):
        if not re.fullmatch(r"[1-9]\d*([xX][1-9]\d*)?", size):
            raise ValueError(size)
        size = [int(side) for side in size.lower().split("x")]
    is_square = isinstance(size, list | tuple) and len(size) in (1, 2) and size[0] == size[-1]
    return size[0] if is_square else size  # type: ignore[index]


def _check_size(size: object, check: ValidatorFunctionWrapHandler) -> object:
    """One finding, where pydantic has one for a number and one for a pair."""
    try:
        return check(_parse_size(size))
    except ValueError:
        shown = repr(size) if isinstance(size, str | int | float | list) else described(size)
        raise ValueError(f"give it in pixels, as in 224 or 192x256, not {shown}") from None


def _check_encoding(name: str) -> str:
    try:
        "".encode(name)
    except LookupError:
        raise ValueError(f"'{name}' is no text encoding; give one such as gbk or cp1252") from None
    return name


Encoding = Annotated[str, AfterValidator(_check_encoding)]
ImageSize = Annotated[PositiveInt | tuple[PositiveInt, PositiveInt], WrapValidator(_check_size)]
"""A square's side, or a height and a width."""


def as_shape(size: ImageSize) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else size


class DataConfig(Settings):
    """How to read the data."""

    layout: str | None = Field(default=None, min_length=1)
    """For data that can be read in several ways: folders, all-folders, or a table's name."""
    columns: dict[str, str] = {}  # noqa: RUF012
    """A table's columns, as in image=file label=breed. The roles are image, label, target, split,
    group, text, mask and category."""
    encoding: Encoding | None = None
    """The encoding of tables and of the names in a zip, such as gbk. Default: detected."""
    label_pattern: str | None = None
    r"""A regular expression whose group finds the label in a file's name, as in '^(.+)_\d+'."""
    multi_label: bool | None = None
    """Whether an image can have several labels. Default: whether a cell lists several."""
    label_separator: str | None = Field(default=None, min_length=1)
    """The separator of labels in a table's cell, if it is not ; or |."""
    categories: tuple[str, ...] = ()
    """Keep only the objects of these categories."""
    exclude_categories: tuple[str, ...] = ()
    """Leave out the objects of these categories."""

    @model_validator(mode="after")
    def _check_labels(self) -> Self:
        if self.multi_label is False:
            self.refuse_unused("unless multi_label is on", "label_separator")
        self.refuse_both("label_pattern", "layout")
        try:
            if self.label_pattern is not None and not re.compile(self.label_pattern).groups:
                raise ValueError(r"label_pattern needs a group for the label, as in '^(.+)_\d+'")
        except re.error as error:
            raise ValueError(f"label_pattern is not a regular expression: {error}") from error
        return self

    def kept_categories(self, known: Iterable[str]) -> set[str]:
        wanted, unwanted = (
            {unicodedata.normalize("NFC", name) for name in names}
            for names in (self.categories, self.exclude_categories)
        )
        for name in sorted((wanted | unwanted) - (known := {*known})):
            hint = suggestion(name, known) or f" It has {listing(sorted(known))}."
            raise InputError(f"The data has no category '{name}'.{hint}")
        return (wanted or known) - unwanted


class Decoding(Settings):
    """How to read images that are not 8-bit pictures."""

    pixel_range: tuple[float, float] | None = None
    """Black and white in images of more than 8 bits. Default: measured on the training images."""

    bands: Bands | None = None
    """A TIFF's bands to read as red, green and blue, or one as grey, counted from 1."""

    @model_validator(mode="after")
    def _check_decoding(self) -> Self:
        if self.pixel_range and not self.pixel_range[0] < self.pixel_range[1]:
            raise ValueError("pixel_range takes the lower value first, as in 0 4095")
        if self.bands is not None and len(self.bands) not in (1, 3):
            raise ValueError("bands takes three numbers or one, as in 4 3 2")
        return self

    @property
    def decoding(self) -> "Decoding":
        """These two fields of a larger config."""
        return Decoding(pixel_range=self.pixel_range, bands=self.bands)

    @property
    def has_decoding(self) -> bool:
        """Without any, images are read as the first release's models were trained on them."""
        return bool(self.pixel_range or self.bands)


class Preprocessing(Decoding):
    """Stored with a model, so that it always sees images the way it was validated on them."""

    image_size: ImageSize = 224
    crop_ratio: CropRatio = 0.875
    fit: Fit = "center"
    interpolation: Interpolation = "bicubic"
    mean: Means = (0.485, 0.456, 0.406)
    std: Stds = (0.229, 0.224, 0.225)

    @property
    def shape(self) -> tuple[int, int]:
        """The input's height and width."""
        return as_shape(self.image_size)

    @model_serializer(mode="wrap")
    def _without_unset(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """The first release refuses fields that it does not know, and runs hash their teacher's."""
        return {name: value for name, value in dump(self).items() if value is not None}


class AugmentConfig(Settings):
    """Augmentation of each training image."""

    crop: Literal["resized", "simple", "shift", "none"] | None = None
    """A random resized crop; a random crop at full scale, after 4 pixels of reflection;
    the evaluation view moved by a few pixels; or that view as it is."""

    min_area: PositiveShare | None = None
    """The smallest fraction of the image that a resized crop covers."""

    shift: NonNegativeInt | None = None
    """The largest shift, in pixels."""

    interpolation: Interpolation | None = None
    """The filter of a resized or simple crop, if not that of evaluation."""

    scales: tuple[PositiveInt, ...] = ()
    """Image sizes to train at, as the shorter side; each step draws one."""

    flip: Share | None = None
    """The probability of a horizontal flip."""

    policy: str = "none"
    """three for ThreeAugment, or one of timm's strings, such as rand-m9-mstd0.5-inc1."""

    color_jitter: NonNegativeFloat = 0.0
    """The strength of random brightness, contrast and saturation."""

    erase: Share = 0.0
    """The probability of erasing part of an image."""

    erase_count: PositiveInt = 1
    """The number of boxes that the erased area is split into."""

    erase_fill: EraseFill = "noise"
    """Noise in each pixel, one random colour, or the mean colour."""

    repeats: PositiveInt = 1
    """Show each image this many times in a row, so that an epoch holds fewer different ones."""

    @property
    def crops_at_random(self) -> bool:
        return self.crop in ("resized", "simple")

    def size_at(self, step_key: int, image_size: ImageSize) -> ImageSize:
        """Returns a step's image size: one of `scales` as the shorter side, at the same aspect."""
        if not self.scales:
            return image_size
        scale = self.scales[step_key % len(self.scales)]
        height, width = as_shape(image_size)
        longer = round(scale * max(height, width) / min(height, width))
        return scale if longer == scale else (scale, longer) if height < width else (longer, scale)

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


class MixConfig(Settings):
    """Mixup and CutMix. Each micro-batch is mixed with itself in reverse order."""

    mixup: NonNegativeFloat = 0.0
    """Mixup's alpha; 0 for none."""

    cutmix: NonNegativeFloat = 0.0
    """CutMix's alpha; 0 for none."""

    cutmix_sides: tuple[Share, PositiveShare] | None = None
    """CutMix with each side of the box drawn between these fractions, in place of an alpha."""

    chance: PositiveShare = 1.0
    """The probability of mixing at all."""

    cutmix_chance: float = Field(default=0.5, gt=0, lt=1)
    """With both kinds on, the probability that it is CutMix."""

    mode: Literal["batch", "pair", "element"] = "batch"
    """One draw for the micro-batch, for each pair of partners, or for each image."""

    until: PositiveShare = 1.0
    """The fraction of the run after which mixing is switched off."""

    @property
    def cuts(self) -> bool:
        return bool(self.cutmix or self.cutmix_sides)

    @property
    def is_on(self) -> bool:
        return bool(self.mixup) or self.cuts

    @model_validator(mode="after")
    def _check_kinds(self) -> Self:
        if not self.is_on:
            self.refuse_unused("without mixup or cutmix", "chance", "mode", "until")
        if not (self.mixup and self.cuts):
            self.refuse_unused("unless both mixup and cutmix are on", "cutmix_chance")
        if self.cutmix_sides:
            self.refuse_unused("with cutmix_sides", "cutmix")
            if self.cutmix_sides[0] > self.cutmix_sides[1]:
                raise ValueError("cutmix_sides takes the smaller fraction first")
        return self
