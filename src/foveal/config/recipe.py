"""Every setting of a run. Each part's own config contributes its fields."""

from typing import Any, Literal, Self, TypeVar

from pydantic import Field, JsonValue, NonNegativeFloat, PositiveInt, model_validator

from foveal.config.labels import LabelConfig
from foveal.data.config import (
    AugmentConfig,
    CropRatio,
    DataConfig,
    Fit,
    Interpolation,
    Means,
    Stds,
    TaskName,
)
from foveal.engine.config import EngineConfig
from foveal.optim.config import OptimConfig
from foveal.reporting.config import TrackConfig
from foveal.settings import Location, Settings
from foveal.tasks.mae.config import MaeConfig
from foveal.tasks.referring.config import ReferringConfig

Part = TypeVar("Part", bound=Settings)


class FolderConfig(Settings):
    """The run folder."""

    out: Location | None = None
    """Where the run is kept; runs/<name> if open."""

    extend: bool = False
    """Let a run go on to a greater number of epochs or steps than it began with."""

    dry_run: bool = False
    """Print the choices and stop."""


class InputConfig(Settings):
    """The data and the model."""

    task: TaskName = "classification"
    """Learn labels, pre-train as a masked autoencoder, or draw the mask that a sentence means."""

    data: Location | None = None
    """A folder, a table or an archive, whose layout is found; built-in data if open."""

    val_data: Location | None = None
    """Validation data, if it lies elsewhere."""

    val_share: float | None = Field(default=None, gt=0, lt=1)
    """The share of the training data to hold out if there is no validation data."""

    model: Location | None = None
    """One of foveal's models, a timm name, hf:ORG/NAME, package.module:factory, or a folder."""

    model_args: dict[str, JsonValue] = {}  # noqa: RUF012
    """Arguments of the architecture, such as drop_path_rate=0.1."""

    weights: Location | None = None
    """pretrained, none, a file, a folder or hf:ORG/NAME."""

    probe: Literal["none", "linear", "attentive"] = "none"
    """Freeze the model and train only such a head on its features."""

    head_rows: Location | None = None
    """A file with the stored head's row for each class, as in a map from ImageNet-22k to 1k."""

    devices: PositiveInt | None = None
    """The number of processes to start on this machine."""

    @model_validator(mode="after")
    def _check_inputs(self) -> Self:
        self.refuse_both("val_data", "val_share")
        if "num_classes" in self.model_args:
            raise ValueError("num_classes comes from the data, not from model_args")
        if None in self.model_args.values():
            raise ValueError("model_args cannot hold None, which a recipe has no way to store")
        return self


class ImageConfig(Settings):
    """How the model sees images."""

    image_size: PositiveInt | None = None
    """The side of the model's input, in pixels."""

    crop_ratio: CropRatio | None = None
    """Evaluation resizes to image_size / crop_ratio and keeps the centre."""

    fit: Fit | None = None
    """Whether that resizing keeps the aspect ratio (center) or not (squash)."""

    interpolation: Interpolation | None = None
    """The filter for resizing."""

    mean: Means | None = None
    """Subtracted from red, green and blue, on a scale of 0 to 1."""

    std: Stds | None = None
    """Divides them after that."""

    channels_last: bool | None = None
    """The memory format that convolutions are fastest in."""

    cache: NonNegativeFloat = 0
    """The GiB of disk in which to keep decoded images for later epochs and runs; 0 for none."""
    augment: AugmentConfig = AugmentConfig()


class RunSettings(FolderConfig, EngineConfig, OptimConfig):
    """The settings of any run, whatever it trains."""

    track: TrackConfig = TrackConfig()

    def part(self, kind: type[Part]) -> Part:
        """The small config that one part of the run receives."""
        return kind.model_validate({name: getattr(self, name) for name in kind.model_fields})


class Recipe(InputConfig, DataConfig, RunSettings, ImageConfig, LabelConfig):
    """The fields of `foveal train`. Those left open are chosen from the data and the hardware.

    Nested fields take a dictionary: `Recipe(data="photos", augment={"flip": 0})`.
    """

    mae: MaeConfig = MaeConfig()
    referring: ReferringConfig = ReferringConfig()

    @model_validator(mode="after")
    def _check_task(self) -> Self:
        if self.task != "classification":
            others = (*LabelConfig.model_fields, "probe", "head_rows", "channels_last")
            others += ("multi_label", "label_separator")
            where = "masked pre-training" if self.task == "mae" else "referring segmentation"
            self.refuse_unused(f"in {where}", *others)
        if self.task != "mae":
            self.refuse_unused("unless task is mae", "mae")
        elif self.augment.erase or self.augment.scales:
            raise ValueError("masked pre-training takes neither augment.erase nor augment.scales")
        if self.task == "referring":
            self._check_referring()
        else:
            own = ("referring", "categories", "exclude_categories")
            self.refuse_unused("unless task is referring", *own, "backbone_multiplier")
        if self.probe != "none":
            self.refuse_unused(
                "on a probe",
                "head_rows",
                "layer_decay",
                "attention_only",
                "activation_checkpointing",
            )
            if self.parallel.strategy == "fsdp":
                raise ValueError("a probe trains too little to shard; use ddp")
        return self

    def _check_referring(self) -> None:
        harmless = {"flip", "scales", "repeats"} | (
            {"crop"} if self.augment.crop == "none" else set()
        )
        for name in self.augment.model_dump(exclude_defaults=True, exclude=harmless):
            raise ValueError(
                f"augment.{name} could contradict a sentence; referring segmentation takes "
                "only augment.flip, augment.scales and augment.repeats"
            )
        self.refuse_unused("in referring segmentation", "cache")
        if self.crop_ratio not in (None, 1) or self.fit == "center":
            raise ValueError("referring segmentation sees whole images: crop_ratio 1, fit squash")

    def __init__(self, /, **fields: Any) -> None:
        with type(self).plain_errors():
            super().__init__(**fields)
