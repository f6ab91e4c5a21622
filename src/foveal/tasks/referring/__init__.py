"""Referring segmentation: the mask of the object that a sentence refers to."""

from pathlib import Path
from typing import Any

from pydantic import Field

from foveal.settings import Settings
from foveal.spec import Metric, TaskSpec


class ReferringConfig(Settings):
    """Referring segmentation, with --task referring."""

    text_length: int = Field(default=20, ge=3, le=512)
    """The most tokens of a sentence. A longer one is cut, and keeps its end token."""


def _validate(recipe: Any) -> None:
    harmless = {"flip", "scales", "repeats", *["crop"] * (recipe.augment.crop == "none")}
    for name in recipe.augment.model_dump(exclude_defaults=True, exclude=harmless):
        raise ValueError(
            f"augment.{name} could contradict a sentence; referring segmentation takes "
            "only augment.flip, augment.scales and augment.repeats"
        )
    if recipe.crop_ratio not in (None, 1) or recipe.fit not in (None, "squash"):
        raise ValueError("referring segmentation sees whole images: crop_ratio 1, fit squash")


SPEC = TaskSpec(
    name="referring",
    title="referring segmentation",
    reader=f"{__name__}.data:ReferringReader",
    builder=f"{__name__}.build:ReferringBuilder",
    predictor=f"{__name__}.predict:ReferringPredictor",
    metrics=(
        Metric("oiou"),
        Metric(
            "miou",
            "Validation mIoU, %",
            "Masks overlap the truth by {value:.1f}% (mIoU) on {count:,} sentences.",
        ),
        Metric("prec@50", sentence="{value:.0f}% of the masks have an IoU above 0.5."),
    ),
    config=ReferringConfig,
    uses=frozenset(
        {"categories", "exclude_categories", "backbone_multiplier", "augment.scales", "text"}
    ),
    is_square=True,
    validate=_validate,
    datasets={"builtin:shapes": f"{__name__}.shapes:read_shapes"},
    models=("cgformer_*",),
    hub_tag="image-segmentation",
    presets=Path(__file__).with_name("presets"),
    demo=Path(__file__).with_name("presets") / "demo-referring.toml",
    model_format=1,
)
