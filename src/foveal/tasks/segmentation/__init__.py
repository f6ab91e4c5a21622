"""Semantic segmentation: a class for each pixel."""

from pathlib import Path
from typing import Any

from foveal.spec import Metric, TaskSpec
from foveal.tasks.segmentation.config import SegmentationConfig, TileConfig
from foveal.tasks.segmentation.mask_config import MaskConfig


def _validate(recipe: Any) -> None:
    augment = recipe.augment
    if recipe.crop_ratio not in (None, 1) or recipe.fit not in (None, "squash"):
        raise ValueError(
            "segmentation sees all of an image, so crop_ratio is 1 and fit is squash; "
            "segmentation.tiles keeps the aspect ratio"
        )
    if augment.crop in ("simple", "shift") or augment.shift is not None:
        raise ValueError("segmentation takes augment.crop resized or none")
    if augment.policy not in ("none", "three"):
        raise ValueError(
            f"the policy '{augment.policy}' rotates and shears images, and the masks would not "
            "follow; use augment.policy three or augment.color_jitter"
        )
    if augment.crop == "none" and recipe.probe == "none":
        recipe.segmentation.refuse_unused("without crops", "rare_crops", "max_class_share")
    if recipe.probe not in ("none", "fused"):
        raise ValueError("segmentation takes probe fused, which freezes the backbone, or none")


SPEC = TaskSpec(
    name="segmentation",
    title="semantic segmentation",
    reader=f"{__name__}.data.reader:SegmentationReader",
    builder=f"{__name__}.build:SegmentationBuilder",
    predictor=f"{__name__}.predict:SegmentationPredictor",
    metrics=(
        Metric(
            "miou",
            "Validation mIoU, %",
            "The mean IoU over the classes is {value:.1f}% on {count:,} validation images.",
        ),
        Metric("pixel_accuracy", sentence="{value:.1f}% of the pixels get the right class."),
        Metric("dice"),
    ),
    config=SegmentationConfig,
    data_config=MaskConfig,
    predict_config=TileConfig,
    ladder=f"{__name__}.ladder:SegmentationLadder",
    uses=frozenset({"probe", "views", "class_weights", "distill"}),
    losses=("ce", "ce+dice"),
    validate=_validate,
    datasets={"builtin:masks": f"{__name__}.builtin:read_masks"},
    hub_tag="image-segmentation",
    presets=Path(__file__).with_name("presets"),
    demo=Path(__file__).with_name("presets") / "demo-segmentation.toml",
)
