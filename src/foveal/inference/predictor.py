"""What the runners of all tasks share."""

import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from foveal.config.options import InferenceOptions
from foveal.data.images.decode import Pixels
from foveal.data.images.masks import Bitmap
from foveal.data.loading.dataset import BatchDataset, in_order
from foveal.data.loading.image_dataset import ImageDataset
from foveal.data.loading.loader import load_batches
from foveal.data.samples import Samples
from foveal.data.transforms.normalize import Normalizer
from foveal.distributed import DistContext
from foveal.engine.evaluation import Evaluator, Scores
from foveal.engine.parallel import SingleDevice
from foveal.engine.precision import autocast
from foveal.errors import RunError, listing
from foveal.inference.inputs import PredictInputs
from foveal.inference.load import LoadedModel
from foveal.models.embedding import embed
from foveal.protocols import Task
from foveal.reporting.class_scores import ClassScore
from foveal.rng import derive, fork_rng, seed_generators
from foveal.training.auto import choose_workers, eval_batch_size

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Prediction:
    """An image that cannot be read has an `error`, and no answer."""

    path: str
    label: str | None = None
    confidence: float | None = None
    error: str | None = None
    picture: Pixels | None = field(default=None, repr=False, compare=False)
    """What a model draws where a classifier would give a label."""
    text: str | None = None
    mask: Bitmap | None = field(default=None, repr=False, compare=False)
    """What `text` refers to, at the image's own size."""
    top: tuple[tuple[str, float], ...] = field(default=(), repr=False)
    """The likeliest labels, each with its probability."""


class Evaluation(NamedTuple):
    metrics: dict[str, float]
    per_class: Sequence[ClassScore] = ()


class Predictor(ABC):
    def __init__(self, opened: LoadedModel, options: InferenceOptions, group: DistContext) -> None:
        self.opened = opened
        self._group = group
        self._normalize = Normalizer(opened.preprocessing, opened.channels_last)
        self._batch_size = options.batch_size or self._in_a_pass()
        self._workers = choose_workers(group) if options.workers is None else options.workers
        self._precision = options.precision
        opened.module.to(group.device).eval()

    @abstractmethod
    def score(self, samples: Samples, subset: str | None) -> Evaluation: ...

    @abstractmethod
    def predictions(self, queries: PredictInputs) -> Iterator[Prediction]: ...

    def embeddings(self, queries: PredictInputs) -> dict[str, NDArray[np.float32]]:
        found = {}
        for index, features, error in self._each(
            self._plain(queries),
            lambda batch: embed(self.opened.module, self._normalize(batch["image"])).float(),
        ):
            path = queries.images.name(index)
            if error is not None:
                log.warning(f"{path} cannot be read and is left out: {error}.")
            elif np.isfinite(features).all():
                found[path] = features
            else:
                raise RunError(f"{path} has no embedding: {self._why_not_finite()}.")
        return found

    def _in_a_pass(self) -> int:
        return eval_batch_size(self.opened.preprocessing.image_size, self._group.device)

    def _plain(self, queries: PredictInputs) -> ImageDataset:
        images = queries.images
        return ImageDataset(images, np.arange(len(images)), self.opened.preprocessing)

    def _evaluate(self, task: Task, source: BatchDataset) -> Scores:
        evaluator = Evaluator(
            task, source, self._batch_size, self._workers, precision=self._precision
        )
        scores = evaluator(SingleDevice(self.opened.module, self._group))
        for name, reason in scores.unreadable.items():
            log.warning(f"{name} cannot be read and is skipped: {reason}.")
        if not math.isfinite(scores.metrics["loss"]):
            raise RunError(f"The model cannot be scored: {self._why_not_finite()}.")
        return scores

    def _why_not_finite(self) -> str:
        weights = self.opened.module.state_dict()
        if spoilt := [name for name, tensor in weights.items() if tensor.isnan().any()]:
            return f"its weights hold NaN in {listing(spoilt)}"
        cure = "" if self._precision == "fp32" else f" in {self._precision}; try --precision fp32"
        return f"its outputs are NaN or infinite{cure}"

    def _each(
        self, source: BatchDataset, work: Callable[[Mapping[str, Tensor]], Tensor]
    ) -> Iterator[tuple[int, Any, str | None]]:
        """Each sample's index, its row of what `work` makes of its batch, and its error if any."""
        device, starts = self._group.device, range(0, len(source), self._batch_size)
        requests = in_order(len(source), self._batch_size)
        with closing(load_batches(source, requests, self._workers, device)) as batches:
            for start, (batch, unreadable) in zip(starts, batches, strict=True):
                with torch.no_grad(), autocast(device, self._precision), fork_rng(device):
                    seed_generators(derive(0, "prediction", start), device)
                    rows = work(batch).cpu().numpy()
                for index, row in enumerate(rows, start):
                    yield index, row, unreadable.get(index)
