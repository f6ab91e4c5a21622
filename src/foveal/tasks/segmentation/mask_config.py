"""The settings that say how masks are read."""

from typing import Annotated, Self

from pydantic import BeforeValidator, Field, model_validator

from foveal.settings import Settings

CITYSCAPES = "cityscapes"


def _as_texts(items: object) -> object:
    """TOML and Python give numbers as numbers, and may give one item without a list."""
    listed = items if isinstance(items, list | tuple) else [items]
    return [str(item) if type(item) is int else item for item in listed]


Texts = Annotated[tuple[str, ...], BeforeValidator(_as_texts)]


class MaskConfig(Settings):
    """Segmentation: how to read the masks."""

    ignore: Texts = ()
    """Values, colours such as #9B9B9B, or class names to neither learn nor score."""
    classes: Texts = ()
    """The classes, as in 0=sky 7=road 8=road '#FF0000=car', or cityscapes. The rest is ignored."""
    mask_suffix: str | None = Field(default=None, min_length=1)
    """What follows the image's name in its mask's, where an image has several kinds of mask."""
    mask_folder: str | None = Field(default=None, min_length=1)
    """The name of the folders that hold the masks. Default: detected."""

    @model_validator(mode="after")
    def _check_classes(self) -> Self:
        for item in () if self.classes == (CITYSCAPES,) else self.classes:
            value, _, name = item.partition("=")
            if not (value.strip() and name.strip()):
                raise ValueError(
                    f"classes takes VALUE=NAME pairs such as 7=road, or {CITYSCAPES}, not '{item}'"
                )
        return self
