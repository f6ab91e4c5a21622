"""The part of a task that loads a trained model and runs it."""

import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from foveal.config.options import InferenceOptions, ModelOptions
from foveal.data.config import ImageSize, Preprocessing
from foveal.data.images.codes import Colour
from foveal.data.images.decode import Pixels
from foveal.data.images.masks import Bitmap
from foveal.data.loading.dataset import BatchDataset, in_order
from foveal.data.loading.image_dataset import ImageDataset
from foveal.data.loading.loader import load_batches
from foveal.data.reader import Reader, S
from foveal.data.stores.base import Images
from foveal.data.transforms.normalize import Normalizer
from foveal.distributed import DistContext
from foveal.engine.evaluation import Evaluator, Scores
from foveal.engine.parallel import SingleDevice
from foveal.engine.precision import autocast
from foveal.errors import InputError, RunError, listing
from foveal.inference.display import Displayed
from foveal.inference.familiarity import Familiarity
from foveal.inference.inputs import PredictInputs
from foveal.inference.resources import choose_workers, eval_batch_size, scoring_batch_size
from foveal.inference.responses import RecordResponse, Response, png_uri
from foveal.inference.writers import write_records
from foveal.models.dense import DenseModel
from foveal.models.embedding import embed
from foveal.models.ref import ModelRef, count_outputs
from foveal.protocols import Task
from foveal.rng import derive, fork_rng, seed_generators
from foveal.spec import TaskSpec

log = logging.getLogger(__name__)

T = TypeVar("T")


@dataclass(frozen=True)
class Prediction(Displayed):
    """The answer for one image. One that cannot be read has an `error`, and no answer."""

    path: str
    label: str | None = None
    confidence: float | None = None
    error: str | None = None
    picture: Pixels | None = field(default=None, repr=False, compare=False)
    """A reconstruction, or a mask drawn over its image."""
    text: str | None = None
    mask: Bitmap | Pixels | None = field(default=None, repr=False, compare=False)
    """At the image's own size: what `text` refers to, or each pixel's place in `Model.classes`."""
    top: tuple[tuple[str, float], ...] = field(default=(), repr=False)
    """The likeliest labels, each with its probability."""
    unfamiliar: bool | None = field(default=None, repr=False, compare=False, kw_only=True)
    """Whether the image is unlike the training data. None if the model cannot tell."""


@dataclass(frozen=True)
class LoadedModel:
    module: nn.Module
    preprocessing: Preprocessing
    channels_last: bool = True
    classes: tuple[str, ...] = ()
    """The names of its outputs."""
    task_args: dict[str, Any] = field(default_factory=dict)
    calibration: dict[str, Any] = field(default_factory=dict, kw_only=True)


class Evaluation(NamedTuple):
    metrics: dict[str, float]
    details: Mapping[str, Any] = {}
    """What `eval --json --details` adds."""
    table: Sequence[Sequence[str]] = ()
    """A header and its rows, for the terminal."""
    notes: Sequence[str] = ()


class StandIn(nn.Module):
    """An exported file in the model's place."""

    def __init__(self, forward: Callable[..., Any]) -> None:
        super().__init__()
        self.forward = forward


class ExportSpec(NamedTuple):
    forward: Callable[..., Any]
    """Takes the module, normalised images and any extra inputs, and returns the outputs."""
    output_names: tuple[str, ...]
    metadata: Mapping[str, str] = {}
    extra_inputs: Callable[[int], dict[str, Tensor]] = lambda count: {}
    """Examples of the other inputs, for a batch of one to three."""
    difference: Callable[[Sequence[NDArray[Any]], Sequence[NDArray[Any]]], float] | None = None
    """Between the file's outputs and the model's, if these cannot be compared number by number."""
    script: Path | None = None
    """The task's part of the script beside the file. Without one, the script prints the outputs."""
    stand_in: Callable[[Callable[..., list[Tensor]]], nn.Module] | None = None
    """Wraps the file, a function from `forward`'s inputs to a list of its outputs, as a module
    that `evaluate` can score. Without it, int8 is judged by how the outputs agree."""
    dataset: Callable[[Any], BatchDataset] | None = None
    """Batches of the file's inputs by name for these samples, if not just their plain images."""
    points: Mapping[str, float] = {}
    """For a task with no metric in percent: one to limit int8's loss by, and the points in 1."""


class Predictor(ABC, Generic[S]):
    """`load`, `evaluate`, `predict` and `export_spec` are required."""

    number_format = ".6f"
    passes_whole_batches = True
    """False if the task cuts a batch into passes of its own, so that a larger one gains nothing."""
    familiarity: Callable[[], Familiarity] | None = None
    """Reads the training images' embeddings, if they are stored and the preprocessing is too."""

    def __init__(
        self, spec: TaskSpec, model: LoadedModel, options: InferenceOptions, dist: DistContext
    ) -> None:
        self.spec, self.model, self.dist = spec, model, dist
        self.normalize = Normalizer(model.preprocessing, model.channels_last)
        self._batch_size = options.batch_size or self.batch_size(model.preprocessing, dist.device)
        self._batch_may_grow = self.passes_whole_batches and not options.batch_size
        self._workers = choose_workers(dist) if options.workers is None else options.workers
        self._precision = options.precision
        model.module.to(dist.device).eval()

    @classmethod
    @abstractmethod
    def load(
        cls,
        ref: ModelRef,
        args: dict[str, Any],
        preprocessing: Preprocessing,
        options: ModelOptions,
    ) -> LoadedModel:
        """Build the architecture with these arguments, and load the weights."""

    @abstractmethod
    def evaluate(self, samples: S) -> Evaluation:
        """Score the samples, with `run_evaluation`."""

    @abstractmethod
    def predict(self, inputs: PredictInputs) -> Iterator[Prediction]:
        """Yield an answer for each input in order, with `run_batches`."""

    @abstractmethod
    def export_spec(self) -> ExportSpec: ...

    @classmethod
    def recognizes(cls, ref: ModelRef) -> bool:
        """Whether weights that store no task are this task's."""
        return False

    @classmethod
    def batch_size(cls, preprocessing: Preprocessing, device: torch.device) -> int:
        """The batch size of evaluation, in training too."""
        return eval_batch_size(preprocessing.shape, device)

    @classmethod
    def benchmark(
        cls, ref: ModelRef, args: dict[str, Any], size: ImageSize, count: int
    ) -> tuple[nn.Module, list[Tensor]]:
        """An untrained model for `foveal throughput`, and its inputs besides `count` images."""
        head = {"num_classes": len(ref.card.classes)} if ref.card and ref.card.classes else {}
        model = ref.architecture.build((ref.card.backbone_args if ref.card else {}) | args | head)
        count_outputs(model, ref.architecture.name, size)
        return model, []

    def adapt(self, reader: Reader[S]) -> Reader[S]:
        """Make the reader read data as this model needs it."""
        return reader

    def record(self, prediction: Prediction) -> dict[str, Any]:
        """A prediction as a row of a table. Every row needs the same keys, "path" first."""
        return {
            name: getattr(prediction, name) for name in ("path", "label", "confidence", "error")
        }

    def response(self, prediction: Prediction) -> Response:
        """A prediction without an error, as `foveal serve` sends it. Always of the same class."""
        pictures = {"mask": prediction.mask, "picture": prediction.picture}
        uris = {name: png_uri(pixels) for name, pixels in pictures.items() if pixels is not None}
        return RecordResponse.of(self.record(prediction) | uris)

    @property
    def serving_batch_size(self) -> int:
        """1 for a model whose answer depends on the image's place in its batch."""
        return self._batch_size

    def write(
        self, predictions: Iterable[Prediction], inputs: PredictInputs, out: Path | None
    ) -> Path | None:
        """Write each prediction as it comes, or print it without `out`. Returns what it wrote."""
        records = (self.record(each) | inputs.flag_of(each.unfamiliar) for each in predictions)
        return write_records(records, out, self.number_format)

    def colours(self) -> Sequence[Colour]:
        """Each class's, for a task that draws its answers."""
        return ()

    def overlay(self, image: Pixels, mask: Any) -> Pixels:
        """The image with a prediction's mask, of the same size, drawn over it."""
        return image

    def familiarity_if_any(self) -> Familiarity | None:
        """For work that can do without it, a damaged file is only a warning."""
        try:
            return self.familiarity() if self.familiarity else None
        except InputError as error:
            log.warning(str(error))
            self.familiarity = None
            return None

    def predict_and_embed(self, inputs: PredictInputs) -> Iterator[tuple[Prediction, Tensor]]:
        """Each answer, with the embedding that `familiarity` judges its image by."""
        module, images = self.model.module, inputs.images
        assert isinstance(module, DenseModel)
        view = module.summary_view(self.model.preprocessing)
        rows = self.run_dataset(
            ImageDataset(images, np.arange(len(images)), view),
            lambda batch: module.summary(self.normalize(batch["image"])).cpu(),
        )
        return zip(self.predict(inputs), (row for _, row, _ in rows), strict=True)

    def embed(self, inputs: PredictInputs) -> dict[str, NDArray[np.float32]]:
        found, module = {}, self.model.module
        for index, features, error in self.run_batches(
            inputs.images, lambda batch: embed(module, self.normalize(batch["image"])).float()
        ):
            path = inputs.images.name(index)
            if error is not None:
                log.warning(f"{path} cannot be read and is left out: {error}.")
            elif np.isfinite(features).all():
                found[path] = features
            else:
                raise RunError(f"{path} has no embedding: {self._why_not_finite()}.")
        return found

    def dataset(self, images: Images, targets: Any = None, ragged: bool = False) -> ImageDataset:
        """The images as validation saw them. Each one's "label" is its target, or its index."""
        targets = np.arange(len(images)) if targets is None else targets
        return ImageDataset(images, targets, self.model.preprocessing, ragged=ragged)

    def run_evaluation(self, task: Task, dataset: BatchDataset) -> Scores:
        size = self._batch_size
        if self._batch_may_grow:
            size = scoring_batch_size(size, len(dataset), self.dist)
        evaluator = Evaluator(task, dataset, size, self._workers, precision=self._precision)
        scores = evaluator(SingleDevice(self.model.module, self.dist))
        for name, reason in scores.unreadable.items():
            log.warning(f"{name} cannot be read and is skipped: {reason}.")
        if not math.isfinite(scores.metrics["loss"]):
            raise RunError(f"The model cannot be scored: {self._why_not_finite()}.")
        return scores

    def run_batches(
        self, images: Images, work: Callable[[Mapping[str, Tensor]], Tensor]
    ) -> Iterator[tuple[int, Any, str | None]]:
        """Yield each image's index, its row of `work(batch)` as an array, and its error if any."""
        return self.run_dataset(self.dataset(images), lambda batch: work(batch).cpu().numpy())

    def run_dataset(
        self, dataset: BatchDataset, work: Callable[[Any], Iterable[T]]
    ) -> Iterator[tuple[int, T, str | None]]:
        """The same for any batches, and any answer for each of their samples."""
        device, starts = self.dist.device, range(0, len(dataset), self._batch_size)
        requests = in_order(len(dataset), self._batch_size)
        with closing(load_batches(dataset, requests, self._workers, device)) as batches:
            for start, (batch, unreadable) in zip(starts, batches, strict=True):
                with torch.no_grad(), autocast(device, self._precision), fork_rng(device):
                    seed_generators(derive(0, "prediction", start), device)
                    rows = [*work(batch)]
                for index, row in enumerate(rows, start):
                    yield index, row, unreadable.get(index)

    def _why_not_finite(self) -> str:
        weights = self.model.module.state_dict()
        if spoilt := [name for name, tensor in weights.items() if tensor.isnan().any()]:
            return f"its weights hold NaN in {listing(spoilt)}"
        cure = "" if self._precision == "fp32" else f" in {self._precision}; try --precision fp32"
        return f"its outputs are NaN or infinite{cure}"
