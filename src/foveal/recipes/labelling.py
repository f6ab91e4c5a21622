"""Runs an opened classifier over images, to score it or to label them."""

import logging
import math
import os
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from foveal.data.image_source import ImageSource
from foveal.data.images import PathLike
from foveal.data.layouts.folders import find_images
from foveal.data.loader import load_batches
from foveal.data.normalize import Normalizer
from foveal.data.samples import ImageFiles, Samples
from foveal.data.source import Request
from foveal.data.splits import match_classes
from foveal.engine.evaluation import Evaluator
from foveal.engine.joining import Place, find_device
from foveal.engine.parallel import Whole
from foveal.engine.precision import autocast
from foveal.errors import InputError, listing
from foveal.group import Group
from foveal.recipes.choices import choose_workers
from foveal.recipes.class_subset import choose_columns
from foveal.recipes.classification import samples_in_a_pass
from foveal.recipes.opening import Opened, open_model
from foveal.recipes.options import InferenceOptions
from foveal.tasks.classification.task import Classifier

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Prediction:
    """An image that cannot be read has an `error`, and no label."""

    path: str
    label: str | None
    confidence: float | None
    error: str | None = None


class Labeller:
    def __init__(self, opened: Opened, options: InferenceOptions, group: Group) -> None:
        self.opened = opened
        self._group = group
        self._task = Classifier(Normalizer(opened.preprocessing, opened.channels_last))
        self._batch_size = options.batch_size or samples_in_a_pass(opened.preprocessing.image_size)
        self._workers = choose_workers(group) if options.workers is None else options.workers
        self._precision = options.precision
        opened.module.to(group.device).eval()

    def score(self, samples: Samples, subset: str | None) -> dict[str, float]:
        if subset is None:
            task, matched = (
                self._task,
                match_classes(samples, self.opened.classes_for(samples.classes)),
            )
        else:
            columns = choose_columns(subset, self.opened, samples.classes)
            matched = match_classes(samples, tuple(columns))
            task = Classifier(
                self._task.normalize, torch.tensor([*columns.values()], device=self._group.device)
            )
        source = ImageSource(matched.images, matched.labels, self.opened.preprocessing)
        evaluator = Evaluator(
            task, source, self._batch_size, self._workers, precision=self._precision
        )
        metrics, unreadable = evaluator(Whole(self.opened.module, self._group))
        for name, reason in unreadable.items():
            log.warning(f"{name} cannot be read and is skipped: {reason}.")
        return metrics | {"skipped": metrics["skipped"] + len(samples) - len(matched)}

    def predictions(self, paths: PathLike | Iterable[PathLike]) -> Iterator[Prediction]:
        images = ImageFiles.of(Path(), _image_paths(paths))
        source = ImageSource(images, np.zeros(len(images), np.int64), self.opened.preprocessing)
        requests = [
            Request(indices, indices.astype(np.uint64))
            for start in range(0, len(images), self._batch_size)
            for indices in [np.arange(start, min(start + self._batch_size, len(images)))]
        ]
        device = self._group.device
        with closing(load_batches(source, requests, self._workers, device)) as batches:
            for request, (batch, unreadable) in zip(requests, batches, strict=True):
                with torch.no_grad(), autocast(device, self._precision):
                    labels, confidences = self._task.predict(self.opened.module, batch["image"])
                rows = zip(
                    request.indices.tolist(), labels.tolist(), confidences.tolist(), strict=True
                )
                for index, label, confidence in rows:
                    if index in unreadable:
                        yield Prediction(images.name(index), None, None, unreadable[index])
                    elif math.isnan(confidence):
                        yield Prediction(images.name(index), None, None, "the model gives NaN")
                    else:
                        yield Prediction(images.name(index), self.opened.title(label), confidence)


def open_labeller(source: str, options: InferenceOptions, group: Group | None = None) -> Labeller:
    group = group or Group(find_device(options.device, Place()))
    return Labeller(open_model(source, options), options, group)


def _image_paths(paths: PathLike | Iterable[PathLike]) -> list[str]:
    given = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
    found: list[str] = []
    for path in (Path(path).expanduser() for path in given):
        if not os.path.lexists(path):
            raise InputError(f"{path} does not exist. Give image files, or folders that hold some.")
        found += map(str, find_images(path) if path.is_dir() else [path])
    if given and not found:
        raise InputError(f"There are no images in {listing(given)}.")
    return found
