"""The settings of the commands that use a trained model."""

from pydantic import JsonValue, NonNegativeInt, PositiveFloat, PositiveInt

from foveal.data.config import Interpolation
from foveal.engine.config import Precision
from foveal.settings import Settings


class InferenceOptions(Settings):
    """The model."""

    weights: str | None = None
    """With a model's name: pretrained, a file, a folder or hf:ORG/NAME."""

    model: str | None = None
    """Your own architecture, named again as package.module:factory."""

    model_args: dict[str, JsonValue] = {}  # noqa: RUF012
    """Arguments of the architecture, for weights that don't record them."""

    image_size: PositiveInt | None = None
    """Another size than the model was stored with."""

    crop_ratio: PositiveFloat | None = None
    """Another crop ratio than the model was stored with."""

    interpolation: Interpolation | None = None
    """Another filter than the model was stored with."""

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
    """The data; a run's own validation data if open."""

    split: str | None = None
    """The split; val, else test, else every sample if open."""

    devices: PositiveInt = 1
    """The number of processes to start on this machine."""


class EvalOptions(ScoringConfig, InferenceOptions):
    pass
