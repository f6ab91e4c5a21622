"""Object detection: a box, a class and a confidence for each object."""

from pathlib import Path
from typing import Any

from foveal.spec import Metric, TaskSpec
from foveal.tasks.detection.config import BoxConfig, DetectionConfig, PredictConfig


def _validate(recipe: Any) -> None:
    augment = recipe.augment
    if recipe.crop_ratio not in (None, 1) or recipe.fit == "center":
        raise ValueError(
            "detection sees all of an image, so crop_ratio is 1 and fit is pad or squash"
        )
    if augment.crop in ("simple", "shift") or augment.shift is not None:
        raise ValueError("detection takes augment.crop resized or none")
    if augment.policy not in ("none", "three"):
        raise ValueError(
            f"the policy '{augment.policy}' rotates and shears images, and the boxes would not "
            "follow; use augment.policy three or augment.color_jitter"
        )
    if recipe.probe not in ("none", "fused"):
        raise ValueError("detection takes probe fused, which freezes the backbone, or none")
    recipe.distill.refuse_unused("on a teacher's boxes", "kind", "temperature")


SPEC = TaskSpec(
    name="detection",
    title="object detection",
    reader=f"{__name__}.data.reader:DetectionReader",
    builder=f"{__name__}.build:DetectionBuilder",
    predictor=f"{__name__}.predict:DetectionPredictor",
    metrics=(
        Metric(
            "map",
            "Validation mAP, %",
            "The mean average precision is {value:.1f}% on {count:,} validation images.",
        ),
        Metric(
            "map50",
            "Validation mAP at an IoU of 0.5, %",
            "It is {value:.1f}% if a box need only have an IoU of 0.5 with its object's.",
        ),
        Metric("map75"),
    ),
    config=DetectionConfig,
    data_config=BoxConfig,
    predict_config=PredictConfig,
    ladder=f"{__name__}.ladder:DetectionLadder",
    uses=frozenset({"probe", "views", "categories", "exclude_categories", "distill"}),
    validate=_validate,
    datasets={"builtin:boxes": f"{__name__}.builtin:read_boxes"},
    teaches_labelled=False,
    hub_heads=("ForObjectDetection",),
    hub_tag="object-detection",
    presets=Path(__file__).with_name("presets"),
    demo=Path(__file__).with_name("presets") / "demo-detection.toml",
)
