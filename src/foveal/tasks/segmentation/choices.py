"""Fills a segmentation run's unset fields: its model, head, size, augmentation and length."""

import math
from functools import cached_property
from typing import Any

from torch import nn

from foveal.config.fields import Fields, to_fields
from foveal.data.config import Decoding, Preprocessing, as_shape
from foveal.data.token_store import capacity
from foveal.errors import InputError
from foveal.inference.resources import samples_that_fit
from foveal.tasks.segmentation.config import OVERLAP, ModelFacts
from foveal.tasks.segmentation.data.samples import SegmentationSamples
from foveal.tasks.segmentation.defaults import (
    DECODER_BATCH,
    PIXELS,
    STORED_BYTES,
    MaskStatistics,
    Plan,
    decoder_steps,
)
from foveal.tasks.segmentation.models.create import Decoder, implied_args
from foveal.tasks.segmentation.models.hub import has_own_head
from foveal.tasks.segmentation.models.segmenter import Segmenter
from foveal.tasks.segmentation.stored import CROP
from foveal.training.auto import TaskDefaults
from foveal.training.builder import Builder
from foveal.training.pooled_defaults import BACKBONE, FROM_SCRATCH, asks_for_fine_tuning
from foveal.training.probing import is_augmented

_MANY_TILES, _FEWEST_STEPS = 5000, 300


class Choices:
    stored: Decoder | None
    """That of the starting weights, if they are a segmentation model's."""

    def __init__(self, builder: Builder[SegmentationSamples]) -> None:
        self._builder = builder

    def choose(self) -> None:
        builder = self._builder
        self._choose_model()
        self._choose_head()
        builder.prefer({"loss": "ce+dice"})
        if not builder.run.has_checkpoint:
            self._choose_images()
            self._choose_augmentation()
        if builder.options.tiles and builder.recipe.parallel.strategy == "fsdp":
            raise InputError("fsdp needs as many tiles on each process as on the next. Use ddp.")

    def defaults(self, model: nn.Module, samples: int, tiles: int) -> TaskDefaults:
        recipe, shape = self._builder.recipe, self._builder.preprocessing.shape
        if self.is_frozen:
            steps = decoder_steps(tiles * math.prod(shape) * (recipe.views or 1))
            batch_size, lr, evaluations, shape = DECODER_BATCH, 3e-3, 2, (CROP, CROP)
            epochs: float = steps * batch_size / samples
        else:
            batch_size, epochs = (8, 20) if samples < _MANY_TILES else (16, 10)
            epochs *= 3 if recipe.weights == "none" else 1
            epochs = max(epochs, _FEWEST_STEPS * batch_size / samples)
            lr, evaluations = self._choose_rate(model), 10
        if recipe.steps:
            epochs = recipe.steps * (recipe.batch_size or batch_size) / samples
        epochs = math.ceil(recipe.epochs or epochs)
        cost = 2 if self._builder.options.head == "light" else 4
        return TaskDefaults(
            samples,
            batch_size,
            epochs,
            lr,
            is_heavy=True,
            needs_workers=True,
            cpu_micro_batch=max(2, samples_that_fit(shape, cost)),
            epochs_between_evaluations=1 if recipe.patience else math.ceil(epochs / evaluations),
        )

    @property
    def is_frozen(self) -> bool:
        return self._builder.recipe.probe == "fused"

    @cached_property
    def model_args(self) -> dict[str, Any]:
        # A hub model's config comes from the earlier model, which spares asking the hub again.
        builder = self._builder
        card = builder.earlier.card if builder.earlier else None
        stored = {k: v for k, v in (card.model_args if card else {}).items() if k == "config"}
        return builder.ref.architecture.self_contained(stored | builder.recipe.model_args)

    @cached_property
    def room(self) -> int:
        """The bytes for stored features, on the rank that has fewest."""
        return max(min(self._builder.dist.gather(capacity())), 2**28)

    def _choose_model(self) -> None:
        builder, recipe = self._builder, self._builder.recipe
        if recipe.model is None and recipe.weights == "none":
            builder.fill({"model": FROM_SCRATCH})
        elif recipe.model is None and recipe.weights in (None, "pretrained"):
            builder.fill({"model": BACKBONE})
            is_plain = recipe.views or not is_augmented(recipe)
            is_open = builder.options.head in (None, "light") and not asks_for_fine_tuning(recipe)
            if is_plain and is_open and self._statistics.pixels_of(self._plan) <= self._storable:
                builder.prefer({"probe": "fused"})
        builder.find_model()
        ref = builder.ref
        self.stored = Decoder.stored_in(ref)
        args = implied_args(ref)
        if ref.card:
            args = ref.card.model_args if self.stored else ref.card.backbone_args
        args = {name: value for name, value in args.items() if name not in ("img_size", "config")}
        builder.fill({"model": ref.architecture.name, "model_args": args, "weights": ref.weights})

    def _choose_head(self) -> None:
        builder = self._builder
        if self.stored and builder.options.head in (None, self.stored.head):
            self._fill_own({"head": self.stored.head, "head_width": self.stored.width})
        has_own = has_own_head(self.model_args.get("config", {}))
        self._fill_own({"head": "own" if has_own else "light"})
        if self.is_frozen and builder.options.head != "light":
            raise InputError(
                "Only the light decoder trains on stored features. Under another head, give "
                "--freeze backbone in place of --probe."
            )
        is_untrained = builder.recipe.weights == "none" and "weights" not in builder.run.given
        if self.is_frozen and is_untrained:
            raise InputError(
                "A probe needs a trained backbone. Name one with --model or --weights."
            )

    def _choose_images(self) -> None:
        builder = self._builder
        options, ref = builder.options, builder.ref
        if options.scale or options.shorter_side or options.overlap is not None:
            self._fill_own({"tiles": True})
        if "img_size" in builder.recipe.model_args:
            builder.fill({"image_size": builder.recipe.model_args["img_size"]})
        if ref.card and self.stored and self.stored.classes == builder.train.legend.names:
            # A model that goes on with the same classes sees images as it did.
            tiling = ModelFacts.parse(ref.card.task_args).tiling_with(options)
            self._fill_own(tiling.model_dump(exclude_none=True))
            builder.fill({"image_size": ref.card.preprocessing.image_size})
        self._choose_size()
        builder.fill({"crop_ratio": 1.0, "fit": "squash", "interpolation": "bilinear"})
        names = Preprocessing.model_fields.keys() - Decoding.model_fields.keys()
        if any(getattr(builder.recipe, name) is None for name in names):
            builder.fill(to_fields(ref.preprocessing() or Preprocessing()))

    def _choose_size(self) -> None:
        builder, plan = self._builder, self._plan
        options, size = builder.options, builder.recipe.image_size
        if size and options.tiles:  # An image should fill a tile, if it has the pixels.
            area = min(self._statistics.area, math.prod(as_shape(size)))
            plan = plan._replace(area=max(plan.area, area))
        fields = self._statistics.size_fields(plan, options.tiles)
        if options.shorter_side:
            del fields["segmentation.scale"]
        builder.fill(fields)
        if builder.options.tiles:
            self._fill_own({"overlap": OVERLAP})

    def _choose_augmentation(self) -> None:
        builder = self._builder
        is_chosen = any(name.startswith("augment.") for name in builder.run.given)
        if self.is_frozen and self._plan.views > 1 and not is_chosen:
            builder.fill({"views": self._plan.views})
        if self.is_frozen and not builder.recipe.views:
            if is_augmented(builder.recipe):
                raise InputError("A probe trains on stored features. To augment, give --views.")
            builder.fill({"augment.crop": "none", "augment.flip": 0.0})
            return
        flip = 0.5 * self._statistics.is_symmetric
        builder.fill({"augment.crop": "resized", "augment.flip": flip})
        if builder.recipe.augment.crop == "resized":
            builder.fill({"augment.min_area": 0.5})
        if builder.recipe.views and not is_augmented(builder.recipe):
            raise InputError(
                "views has no effect without augmentation. Give --augment.crop resized."
            )

    def _choose_rate(self, model: nn.Module) -> float:
        recipe, options = self._builder.recipe, self._builder.options
        if recipe.weights == "none":
            return 1e-3
        if not isinstance(model, Segmenter):
            return 2e-4
        if recipe.lr is None and not asks_for_fine_tuning(recipe):
            # Without BatchNorm to absorb them, large steps wreck pretrained features.
            is_robust = any(isinstance(m, nn.BatchNorm2d) for m in model.backbone.modules())
            self._builder.prefer({"lr_multipliers": {"backbone": 0.3 if is_robust else 0.03}})
        return 5e-4 if self.stored and self.stored.head == options.head else 1e-3

    def _fill_own(self, fields: Fields) -> None:
        section = self._builder.spec.name
        self._builder.fill({f"{section}.{name}": value for name, value in fields.items()})

    @cached_property
    def _statistics(self) -> MaskStatistics:
        return MaskStatistics.of(self._builder.train)

    @cached_property
    def _plan(self) -> Plan:
        most = PIXELS[self._builder.dist.device.type]
        return self._statistics.plan(min(most, 0.99 * self._storable))

    @property
    def _storable(self) -> float:
        """The training pixels that have room, with a margin, since a plan only estimates tiles."""
        # Validation's tiles overlap, and are stored in fp32.
        with_val = 1 + 3 * len(self._builder.val) / len(self._builder.train)
        return self.room / STORED_BYTES / with_val / 1.5
