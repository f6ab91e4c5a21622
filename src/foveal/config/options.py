"""The settings of the commands that use a trained model."""

from typing import Literal, Self

from pydantic import (
    Field,
    JsonValue,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveInt,
    model_validator,
)

from foveal.data.config import (
    CropRatio,
    DataConfig,
    Decoding,
    Encoding,
    ImageSize,
    Interpolation,
    Means,
    Stds,
)
from foveal.engine.config import Precision
from foveal.registry import BUILTIN
from foveal.settings import Location, Settings

TASK_HELP = (
    f"What to learn, if the data leaves it open. One of {', '.join(BUILTIN)}, an installed task, "
    "or package.module:SPEC for your own."
)


class ModelOptions(Decoding):
    """The model."""

    task: str | None = None
    """For a model of a task of your own: that task, as package.module:SPEC."""

    weights: str | None = None
    """Only after an architecture's name: pretrained, a file, a folder or hf:ORG/NAME."""

    weights_key: str | None = None
    """The entry to load from a checkpoint that holds several sets of weights, as in model_ema."""

    model: str | None = None
    """For a model of your own architecture: its code, as package.module:factory."""

    model_args: dict[str, JsonValue] = {}  # noqa: RUF012
    """Arguments of the architecture, for weights that don't record them."""

    image_size: ImageSize | None = None
    """The input size: one number, or HxW. Default: the model's own."""

    crop_ratio: CropRatio | None = None
    """Resize to image_size / crop_ratio and keep the centre. Default: the model's own."""

    interpolation: Interpolation | None = None
    """The filter for resizing. Default: the model's own."""

    mean: Means | None = None
    """For weights that don't record it: the mean to subtract from red, green and blue."""
    std: Stds | None = None
    """For weights that don't record it: the standard deviation to divide them by."""
    mask_ratio: float | None = Field(default=None, gt=0, lt=1)
    """For an autoencoder: the fraction of patches to hide. Default: the model's own."""

    normalize_targets: bool | None = None
    """For an autoencoder whose weights don't say: whether it predicts normalised patches."""


class InferenceOptions(ModelOptions):
    """How to run it."""

    device: str | None = None
    """cpu, cuda, cuda:N or mps. Default: a GPU if there is one."""

    precision: Precision = "fp32"
    """The precision to compute in. Scores can differ a little from those in fp32."""

    batch_size: PositiveInt | None = None
    """The number of images in one forward pass."""

    workers: NonNegativeInt | None = None
    """The number of processes that load images."""


class ScoringConfig(Settings):
    """What to score."""

    data: str | None = None
    """A folder, a table or an archive. Default: the run's own validation data."""

    split: str | None = None
    """The split to score, such as test. Default: val, else test, else every sample."""

    classes: Location | None = None
    """Choose among these classes only: 'data' for the data's, or a file with one on each line."""

    devices: PositiveInt = 1
    """The number of processes to start on this machine."""


class EvalOptions(ScoringConfig, DataConfig, InferenceOptions):
    pass


class CheckOptions(DataConfig, Decoding):
    """What to check the data for."""

    task: str | None = Field(default=None, description=TASK_HELP)


class AnswerConfig(Settings):
    """The inputs and the answers."""

    columns: dict[str, str] = {}  # noqa: RUF012
    """A table's own names for its image and text columns, as in image=file."""
    encoding: Encoding | None = None
    """A table's encoding, such as gbk. Default: detected."""
    top_k: PositiveInt = 1
    """How many of the likeliest labels to give."""
    unfamiliar: bool = False
    """Add a column that is 1 for an image unlike those that the model was trained on."""
    interval: bool = False
    """For regression: add the two ends of a 90% prediction interval."""


class PredictOptions(AnswerConfig, InferenceOptions):
    pass


class ExportConfig(Settings):
    """The file."""

    format: Literal["onnx", "pt2"] | None = None
    """ONNX, or a torch.export program. Default: what --out ends in, else onnx."""
    quantize: Literal["int8"] | None = None
    """Make an ONNX file a quarter of the size, and score it before and after."""
    max_loss: NonNegativeFloat = 1.0
    """The most points of the validation score that quantising may cost."""
    data: Location | None = None
    """The data to calibrate and score the quantised file on. Default: the run's own."""
    columns: dict[str, str] = {}  # noqa: RUF012
    """The column names of a table in --data, as in label=breed."""

    @model_validator(mode="after")
    def _check_use(self) -> Self:
        if self.quantize is None:
            self.refuse_unused("without quantize", "max_loss", "data")
        if self.data is None:
            self.refuse_unused("without data", "columns")
        return self


class ExportOptions(ExportConfig, ModelOptions):
    pass


class ThroughputOptions(Settings):
    """What to time."""

    task: str | None = None
    """For a model of a task of your own: that task, as package.module:SPEC."""

    model_args: dict[str, JsonValue] = {}  # noqa: RUF012
    """Arguments of the architecture."""

    image_size: ImageSize | None = None
    """The input size: one number, or HxW. Default: the model's own."""

    batch_size: PositiveInt = 16
    """The number of images in one pass."""

    device: str | None = None
    """cpu, cuda, cuda:N or mps. Default: a GPU if there is one."""

    precision: Precision = "fp32"
    """The precision of both inference and training."""

    compile: bool = False
    """Run through torch.compile."""

    passes: PositiveInt = 10
    """How many passes to take the median of."""
