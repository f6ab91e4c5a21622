"""Runs an opened model over images: to score it, to predict, or to embed them."""

import logging
import math
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from foveal.data.image_source import ImageSource
from foveal.data.images import PathLike, Pixels
from foveal.data.layouts.folders import find_images
from foveal.data.loader import load_batches
from foveal.data.normalize import Normalizer
from foveal.data.samples import ImageFiles, Images, Indices, Samples
from foveal.data.source import Request
from foveal.data.splits import match_classes
from foveal.engine.evaluation import Evaluator
from foveal.engine.joining import Place, find_device
from foveal.engine.parallel import Whole
from foveal.engine.precision import autocast
from foveal.errors import InputError, listing
from foveal.group import Group
from foveal.models.features import embed
from foveal.models.mae.autoencoder import MaskedAutoencoder
from foveal.protocols import Task
from foveal.recipes.choices import choose_workers, samples_in_a_pass
from foveal.recipes.class_subset import choose_columns
from foveal.recipes.opening import Opened, open_model
from foveal.recipes.options import InferenceOptions
from foveal.tasks.classification.task import Classifier
from foveal.tasks.mae.config import MaeConfig
from foveal.tasks.mae.task import MaskedModelling

log = logging.getLogger(__name__)

Paths: TypeAlias = PathLike | Iterable[PathLike]


@dataclass(frozen=True)
class Prediction:
    """An image that cannot be read has an `error`, and nothing else."""

    path: str
    label: str | None = None
    confidence: float | None = None
    error: str | None = None
    picture: Pixels | None = field(default=None, repr=False, compare=False)
    """What a model draws where a classifier would give a label."""


class Runner(ABC):
    def __init__(self, opened: Opened, options: InferenceOptions, group: Group) -> None:
        self.opened = opened
        self._group = group
        self._normalize = Normalizer(opened.preprocessing, opened.channels_last)
        self._batch_size = options.batch_size or samples_in_a_pass(opened.preprocessing.image_size)
        self._workers = choose_workers(group) if options.workers is None else options.workers
        self._precision = options.precision
        opened.module.to(group.device).eval()

    @abstractmethod
    def score(self, samples: Samples, subset: str | None) -> dict[str, float]: ...

    @abstractmethod
    def predictions(self, paths: Paths) -> Iterator[Prediction]: ...

    def embeddings(self, paths: Paths) -> dict[str, NDArray[np.float32]]:
        found = {}
        for path, features, error in self._each(
            paths, lambda batch: embed(self.opened.module, self._normalize(batch["image"])).float()
        ):
            if error is None:
                found[path] = features
            else:
                log.warning(f"{path} cannot be read and is left out: {error}.")
        return found

    def _evaluate(self, task: Task, images: Images, labels: Indices) -> dict[str, float]:
        source = ImageSource(images, labels, self.opened.preprocessing)
        evaluator = Evaluator(
            task, source, self._batch_size, self._workers, precision=self._precision
        )
        metrics, unreadable = evaluator(Whole(self.opened.module, self._group))
        for name, reason in unreadable.items():
            log.warning(f"{name} cannot be read and is skipped: {reason}.")
        return metrics

    def _each(
        self, paths: Paths, work: Callable[[Mapping[str, Tensor]], Tensor]
    ) -> Iterator[tuple[str, Any, str | None]]:
        """Each image's path, its row of what `work` makes of its batch, and its error if any."""
        images, device = ImageFiles.of(Path(), _image_paths(paths)), self._group.device
        source = ImageSource(images, np.arange(len(images)), self.opened.preprocessing)
        requests = [
            Request(indices, indices.astype(np.uint64))
            for start in range(0, len(images), self._batch_size)
            for indices in [np.arange(start, min(start + self._batch_size, len(images)))]
        ]
        with closing(load_batches(source, requests, self._workers, device)) as batches:
            for request, (batch, unreadable) in zip(requests, batches, strict=True):
                with torch.no_grad(), autocast(device, self._precision):
                    rows = work(batch).cpu().numpy()
                for index, row in zip(request.indices.tolist(), rows, strict=True):
                    yield images.name(index), row, unreadable.get(index)


class Labeller(Runner):
    def score(self, samples: Samples, subset: str | None) -> dict[str, float]:
        if subset is None:
            matched, columns = (
                match_classes(samples, self.opened.classes_for(samples.classes)),
                None,
            )
        else:
            chosen = choose_columns(subset, self.opened, samples.classes)
            matched = match_classes(samples, tuple(chosen))
            columns = torch.tensor([*chosen.values()], device=self._group.device)
        metrics = self._evaluate(
            Classifier(self._normalize, columns), matched.images, matched.labels
        )
        return metrics | {"skipped": metrics["skipped"] + len(samples) - len(matched)}

    def predictions(self, paths: Paths) -> Iterator[Prediction]:
        task = Classifier(self._normalize)
        for path, logits, error in self._each(
            paths, lambda batch: task.logits(self.opened.module, batch["image"])
        ):
            confidence = torch.from_numpy(logits).softmax(0).max().item()
            if error is not None or math.isnan(confidence):
                yield Prediction(path, error=error or "the model gives NaN")
            else:
                yield Prediction(path, self.opened.title(int(logits.argmax())), confidence)


class Reconstructor(Runner):
    def score(self, samples: Samples, subset: str | None) -> dict[str, float]:
        if subset is not None:
            raise InputError(
                "classes has no effect on a model that was pre-trained without labels."
            )
        return self._evaluate(self._task(), samples.images, np.arange(len(samples)))

    def predictions(self, paths: Paths) -> Iterator[Prediction]:
        task = self._task()
        if task.config.normalize_targets:
            log.info(
                "This model predicts patches without their brightness and contrast. The pictures "
                "guess those from the visible patches nearby, and use nothing that was hidden."
            )
        for path, picture, error in self._each(
            paths, lambda batch: task.draw(self.opened.module, batch)
        ):
            yield Prediction(path, error=error, picture=None if error else picture)

    def _task(self) -> MaskedModelling:
        module = self.opened.module
        if not isinstance(module, MaskedAutoencoder):
            raise InputError(
                "These weights have no decoder and no classifier, so there is nothing to draw or "
                "score. They can be fine-tuned, probed, or asked for --features."
            )
        config = MaeConfig.parse(self.opened.task_args)
        return MaskedModelling(self._normalize, config, module.patch_count)


def open_runner(source: str, options: InferenceOptions, group: Group | None = None) -> Runner:
    group = group or Group(find_device(options.device, Place()))
    opened = open_model(source, options)
    return (Labeller if opened.classes else Reconstructor)(opened, options, group)


def _image_paths(paths: Paths) -> list[str]:
    given = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
    found: list[str] = []
    for path in (Path(path).expanduser() for path in given):
        if not os.path.lexists(path):
            raise InputError(f"{path} does not exist. Give image files, or folders that hold some.")
        found += map(str, find_images(path) if path.is_dir() else [path])
    if given and not found:
        raise InputError(f"There are no images in {listing(given)}.")
    return found
