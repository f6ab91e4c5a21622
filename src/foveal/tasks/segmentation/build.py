"""Assembles a run of semantic segmentation."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from torch import nn

from foveal.config.fields import Fields, to_fields
from foveal.data.config import Decoding, Preprocessing, as_shape
from foveal.data.images.decode import Pixels
from foveal.data.loading.dataset import BatchDataset
from foveal.data.loading.stored_features import StoredFeatures
from foveal.data.token_store import capacity
from foveal.data.transforms.normalize import Normalizer
from foveal.engine.loop import TrainJob
from foveal.errors import InputError
from foveal.inference.resources import eval_batch_size, samples_that_fit
from foveal.models.config import ModelConfig
from foveal.reporting.report_data import ReportData
from foveal.reporting.text import one_line
from foveal.settings import resolved
from foveal.tasks.segmentation.config import OVERLAP, ModelFacts, TileConfig
from foveal.tasks.segmentation.data.samples import SegmentationSamples
from foveal.tasks.segmentation.datasets import TileDataset, Tiles, WholeImages
from foveal.tasks.segmentation.defaults import (
    DECODER_BATCH,
    PIXELS,
    STORED_BYTES,
    MaskStatistics,
    Plan,
    decoder_steps,
)
from foveal.tasks.segmentation.models.create import (
    Decoder,
    build_model,
    implied_args,
    load_segmenter,
)
from foveal.tasks.segmentation.models.hub import has_own_head
from foveal.tasks.segmentation.models.segmenter import LightSegmenter, Segmenter
from foveal.tasks.segmentation.report import segmentation_report
from foveal.tasks.segmentation.stored import CROP, Extractor, StoredCrops, StoredTiles
from foveal.tasks.segmentation.task import Segmentation
from foveal.tasks.segmentation.tiling import Tiling
from foveal.training.auto import TaskDefaults
from foveal.training.builder import Builder, Rows
from foveal.training.class_weights import named_weights
from foveal.training.pooled_defaults import BACKBONE, FROM_SCRATCH, asks_for_fine_tuning
from foveal.training.probing import fill_store, is_augmented

_HEADS = {"light": "a light decoder", "upernet": "UperNet", "own": "the model's own head"}


class SegmentationBuilder(Builder[SegmentationSamples]):
    stored_tiles: StoredTiles | None = None

    def choose(self) -> None:
        recipe = self.recipe
        if recipe.model is None and recipe.weights in (None, "pretrained", "none"):
            self.fill({"model": FROM_SCRATCH if recipe.weights == "none" else BACKBONE})
            is_plain = recipe.views or not is_augmented(recipe)
            is_open = self.options.head in (None, "light") and not asks_for_fine_tuning(recipe)
            if recipe.weights != "none" and is_plain and is_open and self._has_room:
                self.prefer({"probe": "fused"})
        self.find_model()
        ref = self.ref
        self.stored = Decoder.stored_in(ref)
        stored_args = ref.card.backbone_args if ref.card else implied_args(ref)
        args = {k: v for k, v in stored_args.items() if k not in ("img_size", "config")}
        self.fill({"model": ref.architecture.name, "model_args": args, "weights": ref.weights})
        self.prefer({"loss": "ce+dice"})
        self._choose_head()
        if not self.run.has_checkpoint:
            self._choose_images()
            self._choose_augmentation()
        if self.options.tiles and self.recipe.parallel.strategy == "fsdp":
            raise InputError("fsdp needs as many tiles on each process as on the next. Use ddp.")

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
        args = self.ref.architecture.size_options(self.preprocessing.image_size) | self._args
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
        if self.stored and ref.file_to_load:
            is_whole = load_segmenter(model, ref, self.stored, decoder)
            self.is_trained = is_whole and not self.run.is_trial  # A search has scored it already.
        if self.is_frozen:
            assert isinstance(model, Segmenter)
            model.freeze_backbone()
        return model

    def sources(self) -> list[str | None]:
        has_config = self.earlier and self.earlier.card
        return [self.ref.source, None if has_config else self.ref.architecture.name]

    def datasets(self) -> tuple[BatchDataset, BatchDataset]:
        recipe, tiling = self.recipe, self.tiling
        self.tiles = Tiles(self.train, tiling.without_overlap(), keeps=not self.is_frozen)
        train = TileDataset(self.tiles, recipe.augment, self.options)
        val = WholeImages(self.val.images, tiling, self.val)
        if not self.is_frozen:
            return train, val
        assert isinstance(self._model, LightSegmenter)
        extractor = Extractor(self._model, self.preprocessing, self.dist.device)
        val_tiles = TileDataset(Tiles(self.val, tiling), recipe.augment, self.options)
        self.stored_tiles = StoredTiles(val_tiles, extractor)
        crops = StoredCrops(
            train,
            recipe.views or 1,
            extractor,
            lambda: resolved(self.recipe.precision),
            self.options,
        )
        self._require_room(crops.stored, self.stored_tiles.stored)
        return crops, val

    def defaults(self, model: nn.Module, train: BatchDataset) -> TaskDefaults:
        samples, shape = len(train), self.preprocessing.shape
        if self.is_frozen:
            pixels = len(self.tiles) * math.prod(shape) * (self.recipe.views or 1)
            batch_size, lr, evaluations = DECODER_BATCH, 3e-3, 2
            epochs = math.ceil(decoder_steps(pixels) * batch_size / samples)
            shape = (CROP, CROP)
        else:
            is_scratch = self.recipe.weights == "none"
            batch_size, lr, evaluations = 8 if samples < 5000 else 16, self._choose_rate(model), 10
            passes = (60 if is_scratch else 20) / (2 if samples >= 5000 else 1)
            epochs = math.ceil(max(passes, 300 * batch_size / samples))
        epochs = math.ceil(self.recipe.epochs or epochs)
        if self.recipe.steps:
            epochs = math.ceil(self.recipe.steps * (self.recipe.batch_size or batch_size) / samples)
        return TaskDefaults(
            samples,
            batch_size,
            epochs,
            lr,
            is_heavy=True,
            needs_workers=True,
            cpu_micro_batch=max(
                2, samples_that_fit(shape, 2 if self.options.head == "light" else 4)
            ),
            epochs_between_evaluations=1
            if self.recipe.patience
            else math.ceil(epochs / evaluations),
        )

    def task(self, model: nn.Module) -> Segmentation:
        weights = named_weights(
            self.recipe.class_weights, dict.fromkeys(self.train.legend.names, 1)
        )
        return Segmentation(
            Normalizer(self.preprocessing, self.ref.suits_channels_last),
            self.tiling,
            eval_batch_size(self.preprocessing.shape, self.dist.device),
            weights,
            self.recipe.loss == "ce+dice",
            self.user_loss,
            self.stored_tiles,
        )

    def finish(self, job: TrainJob) -> TrainJob:
        if self.options.tiles:  # One image can be any number of them.
            job = replace(job, evaluator=replace(resolved(job.evaluator), batch_size=1))
        if not isinstance(crops := job.source, StoredCrops):
            return job

        def prepare(step: int, stops: Callable[[], bool]) -> None:
            stores = [crops.stored, resolved(self.stored_tiles).stored]
            is_filled = fill_store(stores, resolved(self.recipe.workers), self.dist, stops)
            assert isinstance(self._model, LightSegmenter)
            if is_filled and self._model.decode_head.is_untrained:
                self._model.decode_head.standardize(crops.sample_of_features())

        return replace(job, prepare=prepare, frozen_prefix="backbone.")

    def describe(self, job: TrainJob) -> dict[str, str]:
        options, (height, width) = self.options, self.preprocessing.shape
        if not options.tiles:
            images = f"resized whole to {height}x{width}"
        else:
            side = options.shorter_side
            scaling = f"with a shorter side of {side}" if side else f"scaled by {options.scale:g}"
            images = f"{scaling}, in {len(self.tiles):,} tiles of {height}x{width}"
        how = " on frozen features; --probe none fine-tunes" if self.is_frozen else ", end to end"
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

    @property
    def is_frozen(self) -> bool:
        return self.recipe.probe == "fused"

    @property
    def tiling(self) -> Tiling:
        fields = self.options.model_dump(include={*TileConfig.model_fields})
        return Tiling(self.preprocessing, TileConfig(**fields))

    @property
    def _keeps_decoder(self) -> bool:
        return self.stored is not None and self.stored[:2] == (
            self.options.head,
            self.options.head_width,
        )

    @cached_property
    def _args(self) -> dict[str, Any]:
        # A hub model's config comes from the earlier model, which spares asking the hub again.
        card = self.earlier.card if self.earlier else None
        stored = {k: v for k, v in (card.model_args if card else {}).items() if k == "config"}
        return self.ref.architecture.self_contained(stored | self.recipe.model_args)

    @cached_property
    def _statistics(self) -> MaskStatistics:
        return MaskStatistics.of(self.train)

    @cached_property
    def _room(self) -> int:
        """The bytes for stored features, on the rank that has fewest."""
        return max(min(self.dist.gather(capacity())), 2**28)

    @cached_property
    def _plan(self) -> Plan:
        # With a margin, since a plan only estimates the tiles.
        pixels = min(PIXELS[self.dist.device.type], self._storable_pixels / 2)
        return self._statistics.plan(pixels)

    @property
    def _storable_pixels(self) -> float:
        # Validation's tiles overlap, and are stored in fp32.
        return self._room / STORED_BYTES / (1 + 3 * len(self.val) / len(self.train))

    @property
    def _has_room(self) -> bool:
        return self._statistics.pixels_of(self._plan) <= self._storable_pixels / 1.5

    def _require_room(self, *stores: StoredFeatures) -> None:
        """Without it, every small crop would take a pass of whole tiles through the backbone."""
        needed = sum(len(each.views) * each.store.entry_bytes for each in stores)
        if needed > self._room:
            raise InputError(
                f"The backbone's features would take {needed / 2**30:.1f} GiB, and the cache has "
                f"room for {self._room / 2**30:.1f}. Let FOVEAL_CACHE name another disk, or train "
                "a new run with a smaller size, fewer --views or --probe none."
            )

    def _choose_head(self) -> None:
        if self.stored and self.options.head in (None, self.stored.head):
            self._fill_own({"head": self.stored.head, "head_width": self.stored.width})
        self._fill_own({"head": "own" if has_own_head(self._args.get("config", {})) else "light"})
        if self.is_frozen and self.options.head != "light":
            raise InputError(
                "Only the light decoder trains on stored features. Under another head, give "
                "--freeze backbone in place of --probe."
            )
        if self.is_frozen and self.recipe.weights == "none" and "weights" not in self.run.given:
            raise InputError(
                "A probe needs a trained backbone. Name one with --model or --weights."
            )

    def _choose_images(self) -> None:
        options, ref = self.options, self.ref
        if options.scale or options.shorter_side or options.overlap is not None:
            self._fill_own({"tiles": True})
        if ref.card and self.stored and self.stored.classes == self.train.legend.names:
            # A model that goes on with the same classes sees images as it did.
            tiling = ModelFacts.parse(ref.card.task_args).tiling_with(options)
            self._fill_own(tiling.model_dump(exclude_none=True))
            self.fill({"image_size": ref.card.preprocessing.image_size})
        if "img_size" in self.recipe.model_args:
            self.fill({"image_size": self.recipe.model_args["img_size"]})
        plan, statistics = self._plan, self._statistics
        if size := self.recipe.image_size:  # An image should fill a tile, if it has the pixels.
            area = max(plan.area, min(statistics.area, math.prod(as_shape(size))))
            plan = plan._replace(area=area) if self.options.tiles else plan
        fields = statistics.size_fields(plan, self.options.tiles)
        if self.options.shorter_side:
            fields.pop("segmentation.scale", None)
        self.fill(fields | {"crop_ratio": 1.0, "fit": "squash", "interpolation": "bilinear"})
        if self.options.tiles:
            self._fill_own({"overlap": OVERLAP})
        names = Preprocessing.model_fields.keys() - Decoding.model_fields.keys()
        if any(getattr(self.recipe, name) is None for name in names):
            self.fill(to_fields(ref.preprocessing() or Preprocessing()))
        is_chosen = any(name.startswith("augment.") for name in self.run.given)
        if self.is_frozen and plan.views > 1 and not is_chosen:
            self.fill({"views": plan.views})

    def _choose_augmentation(self) -> None:
        if self.is_frozen and not self.recipe.views:
            if is_augmented(self.recipe):
                raise InputError("A probe trains on stored features. To augment, give --views.")
            self.fill({"augment.crop": "none", "augment.flip": 0.0})
            return
        self.fill({"augment.crop": "resized", "augment.flip": 0.5 * self._statistics.is_symmetric})
        if self.recipe.augment.crop == "resized":
            self.fill({"augment.min_area": 0.5})
        if self.recipe.views and not is_augmented(self.recipe):
            raise InputError(
                "views has no effect without augmentation. Give --augment.crop resized."
            )

    def _choose_rate(self, model: nn.Module) -> float:
        recipe = self.recipe
        if recipe.weights == "none":
            return 1e-3
        if not isinstance(model, Segmenter):
            return 2e-4
        if recipe.lr is None and not asks_for_fine_tuning(recipe):
            # Without BatchNorm to absorb them, large steps wreck pretrained features.
            is_robust = any(isinstance(m, nn.BatchNorm2d) for m in model.backbone.modules())
            self.prefer({"lr_multipliers": {"backbone": 0.3 if is_robust else 0.03}})
        return 5e-4 if self._keeps_decoder else 1e-3

    def _fill_own(self, fields: Fields) -> None:
        self.fill({f"{self.spec.name}.{name}": value for name, value in fields.items()})
