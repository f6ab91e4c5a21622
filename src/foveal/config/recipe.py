"""Every setting of a run. Each part's own config contributes its fields."""

from functools import cache
from typing import Any, Literal, Self, TypeVar

from pydantic import (
    Field,
    JsonValue,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    create_model,
    model_validator,
)

from foveal.config.labels import LabelConfig
from foveal.config.options import TASK_HELP
from foveal.data.config import (
    AugmentConfig,
    CropRatio,
    DataConfig,
    Decoding,
    Fit,
    ImageSize,
    Interpolation,
    Means,
    Stds,
)
from foveal.engine.config import EngineConfig
from foveal.errors import InputError, listing, require_type
from foveal.optim.config import OptimConfig
from foveal.registry import BUILTIN, DEFAULT_TASK, builtin_specs, get_spec
from foveal.reporting.config import TrackConfig
from foveal.settings import Location, Settings
from foveal.spec import TaskSpec

Part = TypeVar("Part", bound=Settings)

# Shared fields and options that only some tasks honour, by naming them in their spec's `uses`.
# The list is closed: a task's new fields go in its own section.
_OPTIONAL = {
    *(LabelConfig.model_fields.keys() - {"loss"}),
    *("probe", "views", "unfreeze", "head_rows", "channels_last", "cache", "backbone_multiplier"),
    *("augment.erase", "augment.scales"),
    *("multi_label", "label_separator", "label_pattern", "categories", "exclude_categories"),
    *("classes", "top_k", "mask_ratio", "normalize_targets", "calibrate", "interval"),
}


class FolderConfig(Settings):
    """The run folder."""

    out: Location | None = None
    """The run folder. Default: runs/<name>."""

    extend: bool = False
    """Train an existing run for longer. Give the new total with --epochs or --steps."""

    dry_run: bool = False
    """Print the plan and every setting, and stop."""


class InputConfig(Settings):
    """The data and the model."""

    task: str = Field(default=DEFAULT_TASK, description=TASK_HELP)

    data: Location | None = None
    """The images: a folder, a table or an archive. Default: built-in data."""

    val_data: Location | None = None
    """Validation data, if it is not part of --data."""

    val_share: float | None = Field(default=None, gt=0, lt=1)
    """How much of the data to hold out for validation. Only for data with no validation split."""

    folds: int | None = Field(default=None, ge=2, le=1000)
    """Divide the training data into this many folds, for cross-validation."""

    fold: PositiveInt | None = None
    """The fold to validate on, counted from 1. A sweep takes each in turn."""

    val_by_group: bool | None = None
    """Hold out whole groups, such as patients. Default: whether the data has a group column."""

    exclude: Location | None = None
    """A table or a list of images to leave out, such as `foveal check --deep --out` writes."""

    calibrate: bool | None = None
    """Calibrate the best model's confidences, or its intervals, on the validation data.
    Default: on."""

    model: Location | None = None
    """A timm name such as resnet18, hf:ORG/NAME, or a run. Also one of foveal's models, or
    package.module:factory for your own."""

    model_args: dict[str, JsonValue] = {}  # noqa: RUF012
    """Arguments of the architecture, such as drop_path_rate=0.1."""

    weights: Location | None = None
    """Start from: pretrained, none, a path or hf:ORG/NAME."""

    weights_key: str | None = None
    """The entry to load from a checkpoint that holds several sets of weights, as in model_ema."""

    probe: Literal["none", "linear", "attentive", "fused"] = "none"
    """Freeze the backbone and train only this kind of head on its features. fused reads several
    layers; none trains the whole model."""

    views: int | None = Field(default=None, ge=2)
    """Train a probe on this many stored versions of each image: one plain, the others augmented."""

    unfreeze: bool | None = None
    """Fine-tune the backbone too, starting from the trained fused probe given to --weights."""

    budget: PositiveFloat | None = None
    """Find the best model that this much time allows. The image size, the method and the length
    are chosen so that the whole command fits."""

    head_rows: Location | None = None
    """Keep some rows of the starting weights' classifier: a file with the row number for each
    class, such as a map from ImageNet-22k to 1k."""

    devices: PositiveInt | None = None
    """The number of GPUs, or of CPU processes, to use. They are all on this machine."""

    @model_validator(mode="after")
    def _check_inputs(self) -> Self:
        self.refuse_both("val_data", "val_share")
        self.refuse_both("val_data", "folds")
        self.refuse_both("val_share", "folds")
        if self.folds is None:
            self.refuse_unused("without folds", "fold")
        elif self.fold is None or self.fold > self.folds:
            raise ValueError(
                f"fold must say which of the {self.folds} folds to validate on, from 1 to "
                f"{self.folds}. `foveal sweep --folds {self.folds}` takes each in turn"
            )
        if "num_classes" in self.model_args:
            raise ValueError("num_classes comes from the data, not from model_args")
        if None in self.model_args.values():
            raise ValueError("model_args cannot hold None, which a recipe has no way to store")
        return self


class ImageConfig(Decoding):
    """How the model sees images."""

    image_size: ImageSize | None = None
    """The input size: one number for a square, or HxW."""

    crop_ratio: CropRatio | None = None
    """Evaluation resizes to image_size / crop_ratio and keeps the centre."""

    fit: Fit | None = None
    """Fit the image by cropping it (center), stretching it (squash) or adding black (pad)."""

    interpolation: Interpolation | None = None
    """The filter for resizing."""

    mean: Means | None = None
    """The mean to subtract from red, green and blue, on a scale of 0 to 1."""

    std: Stds | None = None
    """The standard deviation to divide red, green and blue by, after subtracting the mean."""

    channels_last: bool | None = None
    """Use the channels-last memory format, in which convolutions are fastest."""

    cache: NonNegativeFloat = 0
    """Disk space for decoded images, to load them faster. Later runs use them too; 0 for none."""
    augment: AugmentConfig = AugmentConfig()


class RunSettings(FolderConfig, EngineConfig, OptimConfig):
    """The settings of any run, whatever it trains."""

    track: TrackConfig = TrackConfig()

    def part(self, kind: type[Part]) -> Part:
        """The small config that one part of the run receives."""
        return kind.model_validate({name: getattr(self, name) for name in kind.model_fields})


class Recipe(InputConfig, DataConfig, RunSettings, ImageConfig, LabelConfig):
    """The fields of `foveal train`. Those left unset are chosen from the data and the hardware.

    Nested fields take a dictionary: `Recipe(data="photos", augment={"flip": 0})`.
    """

    @model_validator(mode="after")
    def _check_task(self) -> Self:
        spec = get_spec(self.task)
        refuse_foreign_fields(self, spec)
        known = (*spec.losses, Recipe.model_fields["loss"].default)
        if self.loss not in known and ":" not in self.loss:
            own = listing([*spec.losses, "package.module:function"], 9)
            raise ValueError(f"the loss '{self.loss}' has no effect in {spec.title}; give {own}")
        if spec.validate is not None:
            spec.validate(self)
        if self.distill.teacher and not (spec.teaches_labelled or self.distill.unlabelled):
            raise ValueError(f"a teacher has no effect in {spec.title} without distill.unlabelled")
        if self.mix.is_on and self.micro_batch == 1:
            raise ValueError(
                "Mixup and CutMix blend images in pairs, so they need a micro_batch of 2 or more"
            )
        self.refuse_both("budget", "epochs")
        self.refuse_both("budget", "steps")
        if self.probe != "fused":
            self.refuse_unused("unless probe is fused", "unfreeze")
        is_per_step = (
            self.mix.is_on or self.distill.teacher or self.augment.erase or self.augment.scales
        )
        if self.probe == "none" or self.unfreeze or is_per_step:
            self.refuse_unused("unless a frozen probe sees only crops, flips and colours", "views")
        if self.probe != "none" and not self.unfreeze:
            unused = ("head_rows", "layer_decay", "attention_only", "activation_checkpointing")
            self.refuse_unused("on a probe", *unused)
            if self.parallel.strategy == "fsdp":
                raise ValueError("a probe trains only a head, too little to shard; use ddp")
        return self

    def __init__(self, /, **fields: Any) -> None:
        with type(self).plain_errors():
            super().__init__(**fields)


def recipe_class(task: str | None = None) -> type[Recipe]:
    """`Recipe` with a section for each built-in task, and for this one."""
    return _with_sections(Recipe, ("config",), _unless_builtin(task))


def with_data_sections(base: type[Part], task: str | None) -> type[Part]:
    """The options of a command that reads data, with the fields that each task reads it by."""
    return _with_sections(base, ("data_config",), _unless_builtin(task))


def data_options(spec: TaskSpec) -> type[DataConfig]:
    """The fields that one task reads its data by, whether or not the task is installed."""
    own: dict[str, Any] = {spec.name: (kind, kind())} if (kind := spec.data_config) else {}
    return create_model("DataOptions", __base__=DataConfig, **own)


def with_model_sections(base: type[Part], task: str | None) -> type[Part]:
    """The options of a command that runs a model, and reads data too if it is a `DataConfig`."""
    parts = ("predict_config", *["data_config"] * issubclass(base, DataConfig))
    return _with_sections(base, parts, _unless_builtin(task))


def foreign_fields(spec: TaskSpec) -> set[str]:
    """The fields and the sections that have no effect in this task."""
    return (_OPTIONAL - spec.uses) | (BUILTIN.keys() - {spec.name})


def refuse_foreign_fields(settings: Settings, spec: TaskSpec) -> None:
    changed = settings.model_dump(exclude_defaults=True)
    for name in sorted(foreign_fields(spec)):
        section, _, inner = name.partition(".")
        if section in changed and (not inner or inner in changed[section]):
            where = f"unless task is {name}" if name in BUILTIN else f"in {spec.title}"
            raise InputError(f"{name} has no effect {where}.")
    if spec.is_square and isinstance(changed.get("image_size"), tuple):
        raise InputError(f"image_size must be one number in {spec.title}, which takes squares.")


def _unless_builtin(task: str | None) -> str | None:
    require_type("task", task, str | None, "a task's name, or 'package.module:SPEC'")
    return None if task in BUILTIN else task


@cache
def _with_sections(base: type[Part], parts: tuple[str, ...], task: str | None) -> type[Part]:
    sections: dict[str, Any] = {}
    for spec in [*builtin_specs().values(), *([get_spec(task)] if task else [])]:
        if spec.name in base.model_fields:
            raise InputError(f"A task cannot be named '{spec.name}', as a field is. Rename it.")
        if configs := tuple(filter(None, (getattr(spec, part) for part in parts))):
            config = configs[0]
            if configs[1:]:
                config = create_model(spec.name, __base__=configs, __doc__=spec.config.__doc__)
            sections[spec.name] = (config, config())
    # The module is where pickle finds the public class again.
    return create_model(
        base.__name__, __base__=base, __doc__=base.__doc__, __module__="foveal", **sections
    )
