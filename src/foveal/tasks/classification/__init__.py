"""One label for each image, or several."""

from pathlib import Path

from foveal.spec import Metric, TaskSpec

SPEC = TaskSpec(
    name="classification",
    title="classification",
    reader=f"{__name__}.data:ClassificationReader",
    builder=f"{__name__}.build:ClassificationBuilder",
    predictor=f"{__name__}.predict:ClassificationPredictor",
    metrics=(
        Metric(
            "top1",
            "Validation accuracy, %",
            "The model gets {value:.1f}% of {count:,} validation images right.",
        ),
        Metric(
            "map",
            "Validation mAP, %",
            "The mean average precision is {value:.1f}% on {count:,} validation images.",
        ),
    ),
    ladder="foveal.training.search.pooled:PooledLadder",
    uses=frozenset(
        {"label_smoothing", "cosub", "class_weights", "balance", "mix", "distill", "head_rows"}
        | {
            "probe",
            "views",
            "unfreeze",
            "channels_last",
            "cache",
            "augment.erase",
            "augment.scales",
        }
        | {"multi_label", "label_separator", "label_pattern", "classes", "top_k", "calibrate"}
    ),
    losses=("ce", "bce"),
    datasets={
        "builtin:digits": "foveal.data.layouts.digits:read_digits",
        "builtin:figures": f"{__name__}.builtin:read_figures",
    },
    hub_tag="image-classification",
    presets=Path(__file__).with_name("presets"),
    model_format=1,
    student={"distill.temperature": 2.0},
)
