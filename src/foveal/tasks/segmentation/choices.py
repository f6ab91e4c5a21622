"""Fills a segmentation run's unset fields: its model, head, size, augmentation and length."""

import math
from functools import cached_property

from foveal.data.config import as_shape
from foveal.errors import InputError
from foveal.settings import resolved
from foveal.tasks.segmentation.config import GRID, OVERLAP, ModelFacts
from foveal.tasks.segmentation.data.samples import SegmentationSamples
from foveal.tasks.segmentation.defaults import MaskStatistics
from foveal.tasks.segmentation.models.create import Decoder, implied_args
from foveal.tasks.segmentation.models.hub import has_own_head
from foveal.tasks.segmentation.predict import LoadedSegmenter
from foveal.tasks.segmentation.stored import CROP
from foveal.training.dense.choices import DenseChoices


class Choices(DenseChoices[SegmentationSamples]):
    crop, crops_in_a_batch = CROP, 16
    stored: Decoder | None
    """That of the starting weights, if they are a segmentation model's."""

    def choose(self) -> None:
        builder = self.builder
        self._choose_model()
        self._choose_head()
        builder.prefer({"loss": "ce+dice"})
        if not builder.run.has_checkpoint:
            self._choose_images()
            self.choose_augmentation(self.planner.is_symmetric)
        if builder.options.tiles and builder.recipe.parallel.strategy == "fsdp":
            raise InputError("fsdp needs as many tiles on each process as on the next. Use ddp.")

    @cached_property
    def planner(self) -> MaskStatistics:
        return MaskStatistics.of(self.builder.train)

    @property
    def keeps_head(self) -> bool:
        return self.stored is not None and self.stored.head == self.builder.options.head

    def _choose_model(self) -> None:
        self.choose_backbone()
        ref = self.builder.ref
        self.stored = Decoder.stored_in(ref)
        args = implied_args(ref)
        if ref.card:
            args = ref.card.model_args if self.stored else ref.card.backbone_args
        self.keep_model(args)

    def _choose_head(self) -> None:
        builder = self.builder
        if self.stored and builder.options.head in (None, self.stored.head):
            self.fill_own({"head": self.stored.head, "head_width": self.stored.width})
        has_own = has_own_head(self.model_args.get("config", {}))
        self.fill_own({"head": "own" if has_own else "light"})
        self.check_probe()

    def _choose_images(self) -> None:
        builder = self.builder
        options, ref = builder.options, builder.ref
        if options.scale or options.shorter_side or options.overlap is not None:
            self.fill_own({"tiles": True})
        if "img_size" in builder.recipe.model_args:
            builder.fill({"image_size": builder.recipe.model_args["img_size"]})
        if isinstance(builder.teacher, LoadedSegmenter):
            self._tile_as(builder.teacher)
        elif ref.card and self.stored and self.stored.classes == builder.train.legend.names:
            # A model that goes on with the same classes sees images as it did.
            tiling = ModelFacts.parse(ref.card.task_args).tiling_with(options)
            self.fill_own(tiling.model_dump(exclude_none=True))
            builder.fill({"image_size": ref.card.preprocessing.image_size})
        self._choose_size()
        builder.fill({"crop_ratio": 1.0, "fit": "squash", "interpolation": "bilinear"})
        self.complete_preprocessing()

    def _tile_as(self, teacher: LoadedSegmenter) -> None:
        """It is shown each tile resized to its own, so both must cover as much of an image."""
        builder, facts = self.builder, teacher.facts
        change = facts.tiling_with if facts else teacher.tiling.config.changed_by
        tiling = change(builder.options)
        builder.fill({"image_size": teacher.preprocessing.image_size})
        area = math.prod(as_shape(resolved(builder.recipe.image_size)))
        zoom = math.sqrt(area / math.prod(teacher.preprocessing.shape))
        if tiling.shorter_side:
            self.fill_own({"shorter_side": max(GRID, round(zoom * tiling.shorter_side))})
        elif tiling.tiles:
            self.fill_own({"scale": min(16, zoom * (tiling.scale or 1))})
        self.fill_own(tiling.model_dump(exclude_none=True))

    def _choose_size(self) -> None:
        builder, plan = self.builder, self.plan
        options, size = builder.options, builder.recipe.image_size
        if size and options.tiles:  # An image should fill a tile, if it has the pixels.
            area = min(self.planner.area, math.prod(as_shape(size)))
            plan = plan._replace(area=max(plan.area, area))
        fields = self.planner.size_fields(plan, options.tiles)
        if options.shorter_side:
            del fields["segmentation.scale"]
        builder.fill(fields)
        if builder.options.tiles:
            self.fill_own({"overlap": OVERLAP})
