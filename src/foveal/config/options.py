"""The settings of the commands that use a trained model."""

from pydantic import Field, JsonValue, NonNegativeInt, PositiveInt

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
    f"{', '.join(BUILTIN)}, an installed task, or package.module:SPEC. "
    "If unset, the model or the data decides."
)


class ModelOptions(Decoding):
    """The model."""

    task: str | None = None
    """A task of your own, named again as package.module:SPEC."""

    weights: str | None = None
    """With a model's name: pretrained, a file, a folder or hf:ORG/NAME."""

    weights_key: str | None = None
    """The entry to load from a checkpoint that holds several sets of weights, as in model_ema."""

    model: str | None = None
    """Your own architecture, named again as package.module:factory."""

    model_args: dict[str, JsonValue] = {}  # noqa: RUF012
    """Arguments of the architecture, for weights that don't record them."""

    image_size: ImageSize | None = None
    """Another size than the model was stored with."""

    crop_ratio: CropRatio | None = None
    """Another crop ratio than the model was stored with."""

    interpolation: Interpolation | None = None
    """Another filter than the model was stored with."""

    mean: Means | None = None
    """For weights that don't record it: what is subtracted from red, green and blue."""
    std: Stds | None = None
    """For weights that don't record it: what divides them after that."""
    mask_ratio: float | None = Field(default=None, gt=0, lt=1)
    """For an autoencoder: another fraction of patches to hide than it was stored with."""

    normalize_targets: bool | None = None
    """For an autoencoder whose weights don't say: whether it predicts normalised patches."""


class InferenceOptions(ModelOptions):
    """How to run it."""

    device: str | None = None
    """cpu, cuda, cuda:N or mps."""

    precision: Precision = "fp32"
    """Scores in another precision can differ from the run's."""

    batch_size: PositiveInt | None = None
    """The images in one forward pass."""

    workers: NonNegativeInt | None = None
    """Loader processes."""


class ScoringConfig(Settings):
    """What to score."""

    data: str | None = None
    """The data. Default: the run's own validation data."""

    split: str | None = None
    """The split. Default: val, else test, else every sample."""

    classes: Location | None = None
    """Let only some classes compete: 'data' for the data's, or a file with one on each line."""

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
    """Add the ends of an interval that holds the true number nine times in ten."""


class PredictOptions(AnswerConfig, InferenceOptions):
    pass


class ThroughputOptions(Settings):
    """What to time."""

    task: str | None = None
    """A task of your own, named again as package.module:SPEC."""

    model_args: dict[str, JsonValue] = {}  # noqa: RUF012
    """Arguments of the architecture."""

    image_size: ImageSize | None = None
    """Default: the model's own."""

    batch_size: PositiveInt = 16
    """The images in one pass."""

    device: str | None = None
    """cpu, cuda, cuda:N or mps."""

    precision: Precision = "fp32"
    """The precision of both inference and training."""

    compile: bool = False
    """Run through torch.compile."""

    passes: PositiveInt = 10
    """How many passes to take the median of."""
