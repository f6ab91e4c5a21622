"""Assembles a run of object detection."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from torch import nn

from foveal.data.loading.dataset import BatchDataset
from foveal.data.transforms.normalize import Normalizer
from foveal.engine.evaluation import Evaluate
from foveal.engine.loop import TrainJob
from foveal.errors import counted
from foveal.inference.resources import eval_batch_size
from foveal.models.config import ModelConfig
from foveal.models.dense import DenseModel
from foveal.reporting.report_data import ReportData
from foveal.settings import resolved
from foveal.tasks.detection.choices import Choices
from foveal.tasks.detection.config import ModelFacts
from foveal.tasks.detection.data.samples import DetectionSamples
from foveal.tasks.detection.datasets import AugmentedImages, WholeImages
from foveal.tasks.detection.defaults import TOO_SMALL, scales_in, sides_in
from foveal.tasks.detection.disputes import BoxDisputes
from foveal.tasks.detection.models.create import HeadSpec, build_model, load_detector, take_weights
from foveal.tasks.detection.report import detection_report
from foveal.tasks.detection.scores import Ranking
from foveal.tasks.detection.stored import BoxCrops, ImageViews
from foveal.tasks.detection.task import Detection
from foveal.tasks.detection.teacher import BoxTeacher, random_view
from foveal.tasks.detection.views import Framing
from foveal.training.auto import TaskDefaults
from foveal.training.builder import Builder, Rows
from foveal.training.dense.review import review_dense
from foveal.training.dense.stored_maps import Extractor, ValidationMaps
from foveal.training.distillation.unlabelled import Crop
from foveal.training.review import Review

_HEADS = {"light": "a light dense head", "own": "the model's own head"}


class DetectionBuilder(Builder[DetectionSamples]):
    val_maps: ValidationMaps | None = None

    def choose(self) -> None:
        self.choices = Choices(self)
        self.choices.choose()

    def model_config(self) -> ModelConfig:
        facts = ModelFacts(
            head=self.options.head,
            head_width=self.options.head_width,
            ids=(*self.train.classes.values(),),
            usual_scale=float(np.median(scales_in(self.train, self.preprocessing.shape))),
        )
        size = self.ref.architecture.size_options(self.preprocessing.image_size)
        return self.config_with(
            size | self.choices.model_args,
            classes=(*self.train.classes,),
            task_args=facts.model_dump(),
            probe=self.recipe.probe,
        )

    def model(self, config: ModelConfig) -> nn.Module:
        # A dry run downloads nothing, but still hears of weights that don't exist.
        skips = self.recipe.dry_run and self.ref.architecture.has_pretrained
        is_pretrained = self.ref.weights == "pretrained" and not skips
        ref, stored = self.ref if skips else self.ref.fetched(), self.choices.stored
        wanted = HeadSpec(self.options.head, self.options.head_width, config.classes)
        given = ref, config.model_args, self.preprocessing.image_size
        is_published = is_pretrained and stored is not None and stored.head == wanted.head
        model = self._model = build_model(*given, wanted, is_pretrained and not is_published)
        if stored and is_published:
            published = build_model(*given, stored, pretrained=True).state_dict()
            self.is_trained = take_weights(model, published, ref, stored, wanted)
        elif stored and ref.file_to_load:
            is_whole = load_detector(model, ref, stored, wanted)
            self.is_trained = is_whole and not self.run.is_trial  # A search has scored it already.
        if self.choices.is_frozen:
            assert isinstance(model, DenseModel)
            model.freeze_backbone()
        return model

    def sources(self) -> list[str | None]:
        has_config = self.earlier and self.earlier.card
        return [self.ref.source, None if has_config else self.ref.architecture.name]

    def datasets(self) -> tuple[BatchDataset, BatchDataset]:
        recipe, framing = self.recipe, Framing(self.preprocessing)
        train = AugmentedImages(self.train, framing, recipe.augment)
        val = WholeImages(self.val.images, framing, self.val)
        if not self.choices.is_frozen:
            return train, val
        assert isinstance(self._model, DenseModel)
        extractor = Extractor(self._model, self.preprocessing, self.dist.device)
        self.val_maps = ValidationMaps(self._val_views(), extractor)
        crops = BoxCrops(
            train, recipe.views or 1, extractor, lambda: resolved(self.recipe.precision)
        )
        self.choices.require_room(crops.stored, self.val_maps.stored)
        return crops, val

    def defaults(self, model: nn.Module, train: BatchDataset) -> TaskDefaults:
        return self.choices.defaults(model, len(train), len(self.train))

    def task(self, model: nn.Module) -> Detection:
        student = self.preprocessing, [*self.train.classes], self.recipe.distill
        teacher = BoxTeacher(self.teacher, *student).to(self.dist.device) if self.teacher else None
        return Detection(
            Normalizer(self.preprocessing, self.ref.suits_channels_last),
            len(self.train.classes),
            eval_batch_size(self.preprocessing.shape, self.dist.device),
            self.user_loss,
            self.val_maps,
            teacher,
        )

    def unlabelled_crop(self) -> Crop:
        return random_view

    def finish(self, job: TrainJob) -> TrainJob:
        job = replace(job, calibrate=self._set_threshold)
        if not isinstance(crops := job.source, BoxCrops):
            return job
        workers = resolved(self.recipe.workers)
        return crops.preparing(job, resolved(self.val_maps), workers, self.dist)

    def describe(self, job: TrainJob) -> dict[str, str]:
        train, (height, width) = self.train, self.preprocessing.shape
        objects = f"{len(train.objects):,} for training, in {counted(len(train.classes), 'class')}"
        sides = np.r_[sides_in(train, (height, width)), sides_in(self.val, (height, width))]
        if small := int((sides < TOO_SMALL).sum()):
            objects += (
                f"\n{small:,} of all {len(sides):,} are too small for this size, at under "
                f"{TOO_SMALL} pixels. They are scored all the same; a larger --image-size helps."
            )
        frozen = " on frozen features; --probe none fine-tunes"
        fit = "padded" if self.recipe.fit == "pad" else "stretched"
        return super().describe(job) | {
            "objects": objects,
            "images": f"resized and {fit} to {height}x{width}",
            "method": _HEADS[self.options.head]
            + (frozen if self.choices.is_frozen else ", trained with the backbone"),
        }

    def report(self, job: TrainJob, model: nn.Module, rows: Rows) -> ReportData:
        threshold = model.get_buffer("threshold").item()
        return detection_report(self.first_batch(job), self.val, rows, threshold)

    def review(self, job: TrainJob, evaluate: Evaluate) -> Review:
        assert isinstance(job.task, Detection)
        disputes = BoxDisputes(job.task.normalize, classes=[*self.train.classes])
        return review_dense(self, job, evaluate, disputes, self._val_views(), self.val_maps)

    def _val_views(self) -> ImageViews:
        framing = Framing(self.preprocessing)
        return ImageViews(AugmentedImages(self.val, framing, self.recipe.augment), 1)

    def _set_threshold(self, model: nn.Module, rows: Mapping[str, Any]) -> None:
        given = self.options.threshold
        if (threshold := Ranking(rows).best_threshold() if given is None else given) is not None:
            model.get_buffer("threshold").fill_(threshold)
