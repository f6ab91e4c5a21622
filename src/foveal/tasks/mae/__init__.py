"""Masked pre-training: predicting the hidden patches of unlabelled images."""

from pathlib import Path

from pydantic import Field

from foveal.settings import Settings
from foveal.spec import TaskSpec


class MaeConfig(Settings):
    """Masked pre-training, with --task mae."""

    mask_ratio: float = Field(default=0.75, gt=0, lt=1)
    """The fraction of each image's patches that is hidden."""
    normalize_targets: bool = False
    """Normalise each patch to be predicted by its own mean and standard deviation."""


SPEC = TaskSpec(
    name="mae",
    title="masked pre-training",
    reader=f"{__name__}.data:MaeReader",
    builder=f"{__name__}.build:MaeBuilder",
    predictor=f"{__name__}.predict:MaePredictor",
    config=MaeConfig,
    uses=frozenset({"cache", "mask_ratio", "normalize_targets"}),
    is_square=True,
    datasets={
        "builtin:digits": "foveal.data.layouts.digits:read_digits",
        "builtin:scenes": f"{__name__}.builtin:read_scenes",
    },
    hub_tag="image-feature-extraction",
    presets=Path(__file__).with_name("presets"),
    demo=Path(__file__).with_name("presets") / "demo-mae.toml",
    model_format=1,
)
