"""Assembles a run of semantic segmentation."""

import math
from dataclasses import replace
from functools import partial

import numpy as np
from torch import nn

from foveal.data.images.decode import Pixels
from foveal.data.loading.dataset import BatchDataset
from foveal.data.transforms.normalize import Normalizer
from foveal.engine.evaluation import Evaluate
from foveal.engine.loop import TrainJob
from foveal.inference.resources import eval_batch_size
from foveal.models.config import ModelConfig
from foveal.models.dense import DenseModel
from foveal.reporting.report_data import ReportData
from foveal.reporting.text import one_line
from foveal.settings import resolved
from foveal.tasks.segmentation.choices import Choices
from foveal.tasks.segmentation.config import ModelFacts, TileConfig
from foveal.tasks.segmentation.data.samples import SegmentationSamples
from foveal.tasks.segmentation.datasets import TileDataset, Tiles, WholeImages
from foveal.tasks.segmentation.disputes import MaskDisputes
from foveal.tasks.segmentation.models.create import (
    Decoder,
    build_model,
    load_segmenter,
)
from foveal.tasks.segmentation.models.segmenter import LightSegmenter
from foveal.tasks.segmentation.report import segmentation_report
from foveal.tasks.segmentation.stored import MaskCrops, TileViews
from foveal.tasks.segmentation.task import Segmentation
from foveal.tasks.segmentation.teacher import MaskTeacher, random_tile
from foveal.tasks.segmentation.tiling import Tiling
from foveal.training.auto import TaskDefaults
from foveal.training.builder import Builder, Rows
from foveal.training.class_weights import named_weights
from foveal.training.dense.review import review_dense
from foveal.training.dense.stored_maps import Extractor, ValidationMaps
from foveal.training.distillation.unlabelled import Crop, random_crop
from foveal.training.review import Review

_HEADS = {"light": "a light decoder", "upernet": "UperNet", "own": "the model's own head"}


class SegmentationBuilder(Builder[SegmentationSamples]):
    val_maps: ValidationMaps | None = None

    def choose(self) -> None:
        self.choices = Choices(self)
        self.choices.choose()

    def model_config(self) -> ModelConfig:
        tiling, width = self.tiling, self.options.head_width
        scaled = np.prod([tiling.scaled(size) for size in self.train.sizes[:1000].tolist()], 1)
        facts = ModelFacts(
            head=self.options.head,
            head_width=width,
            tiling=tiling.config,
            usual_scale=math.sqrt(np.median(scaled / self.train.sizes[:1000].prod(1))),
            legend=self.train.legend.model_dump(mode="json"),
        )
        args = (
            self.ref.architecture.size_options(self.preprocessing.image_size)
            | self.choices.model_args
        )
        return self.config_with(
            args,
            classes=self.train.legend.names,
            task_args=facts.model_dump(),
            probe=self.recipe.probe,
        )

    def model(self, config: ModelConfig) -> nn.Module:
        # A dry run downloads nothing, but still hears of weights that don't exist.
        skips = self.recipe.dry_run and self.ref.architecture.has_pretrained
        is_pretrained = self.ref.weights == "pretrained" and not skips
        ref = self.ref if skips else self.ref.fetched()
        decoder = Decoder(self.options.head, self.options.head_width, config.classes)
        size = self.preprocessing.image_size
        model = self._model = build_model(ref, config.model_args, size, decoder, is_pretrained)
        if (stored := self.choices.stored) and ref.file_to_load:
            is_whole = load_segmenter(model, ref, stored, decoder)
            self.is_trained = is_whole and not self.run.is_trial  # A search has scored it already.
        if self.choices.is_frozen:
            assert isinstance(model, DenseModel)
            model.freeze_backbone()
        return model

    def sources(self) -> list[str | None]:
        has_config = self.earlier and self.earlier.card
        return [self.ref.source, None if has_config else self.ref.architecture.name]

    def datasets(self) -> tuple[BatchDataset, BatchDataset]:
        recipe, tiling = self.recipe, self.tiling
        self.tiles = Tiles(self.train, tiling.without_overlap(), keeps=not self.choices.is_frozen)
        train = TileDataset(self.tiles, recipe.augment, self.options)
        val = WholeImages(self.val.images, tiling, self.val)
        if not self.choices.is_frozen:
            return train, val
        assert isinstance(self._model, LightSegmenter)
        extractor = Extractor(self._model, self.preprocessing, self.dist.device)
        self.val_maps = ValidationMaps(self._val_views(channels=3), extractor)
        crops = MaskCrops(
            train,
            recipe.views or 1,
            extractor,
            lambda: resolved(self.recipe.precision),
            self.options,
        )
        self.choices.require_room(crops.stored, self.val_maps.stored)
        return crops, val

    def defaults(self, model: nn.Module, train: BatchDataset) -> TaskDefaults:
        return self.choices.defaults(model, len(train), len(self.tiles))

    def task(self, model: nn.Module) -> Segmentation:
        weights = named_weights(
            self.recipe.class_weights, dict.fromkeys(self.train.legend.names, 1)
        )
        student = self.preprocessing, self.train.legend.names, self.recipe.distill
        teacher = MaskTeacher(self.teacher, *student).to(self.dist.device) if self.teacher else None
        return Segmentation(
            Normalizer(self.preprocessing, self.ref.suits_channels_last),
            self.tiling,
            eval_batch_size(self.preprocessing.shape, self.dist.device),
            weights,
            self.recipe.loss == "ce+dice",
            self.user_loss,
            self.val_maps,
            teacher=teacher,
        )

    def unlabelled_crop(self) -> Crop:
        return partial(random_tile, self.tiling.config) if self.options.tiles else random_crop

    def finish(self, job: TrainJob) -> TrainJob:
        if self.options.tiles:  # One image can be any number of them.
            job = replace(job, evaluator=replace(resolved(job.evaluator), batch_size=1))
        if not isinstance(crops := job.source, MaskCrops):
            return job
        return crops.preparing(
            job, resolved(self.val_maps), resolved(self.recipe.workers), self.dist
        )

    def describe(self, job: TrainJob) -> dict[str, str]:
        options, (height, width) = self.options, self.preprocessing.shape
        if not options.tiles:
            images = f"resized whole to {height}x{width}"
        else:
            side = options.shorter_side
            scaling = f"with a shorter side of {side}" if side else f"scaled by {options.scale:g}"
            images = f"{scaling}, in {len(self.tiles):,} tiles of {height}x{width}"
        frozen = " on frozen features; --probe none fine-tunes"
        how = frozen if self.choices.is_frozen else ", trained with the backbone"
        return super().describe(job) | {
            "classes": "\n".join(map(one_line, self.train.legend_lines())),
            "images": images,
            "method": _HEADS[options.head] + how,
        }

    def report(self, job: TrainJob, model: nn.Module, rows: Rows) -> ReportData:
        task = job.task
        assert isinstance(task, Segmentation)

        def segment(index: int) -> Pixels:
            return next(task.segment(model, self.val_sample(job, index))).numpy()

        return segmentation_report(segment, self.first_batch(job), self.val, rows)

    def review(self, job: TrainJob, evaluate: Evaluate) -> Review:
        assert isinstance(job.task, Segmentation)
        disputes = MaskDisputes(job.task.normalize, classes=self.train.legend)
        return review_dense(
            self, job, evaluate, disputes, self._val_views(channels=4), self.val_maps
        )

    def _val_views(self, channels: int) -> TileViews:
        tiles = TileDataset(Tiles(self.val, self.tiling), self.recipe.augment, self.options)
        return TileViews(tiles, 1, channels)

    @property
    def tiling(self) -> Tiling:
        fields = self.options.model_dump(include={*TileConfig.model_fields})
        return Tiling(self.preprocessing, TileConfig(**fields))
