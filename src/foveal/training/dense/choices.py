"""Fills the unset fields that runs on masks and on boxes have in common. No clock is read."""

import math
from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any, Generic

from torch import nn

from foveal.config.fields import Fields, to_fields
from foveal.data.config import Decoding, Preprocessing
from foveal.data.loading.stored_features import StoredFeatures
from foveal.data.reader import S
from foveal.data.token_store import capacity
from foveal.errors import InputError
from foveal.inference.resources import samples_that_fit
from foveal.models.dense import DenseModel
from foveal.training.auto import TaskDefaults
from foveal.training.builder import Builder
from foveal.training.dense.plan import PIXELS, STORED_BYTES, Plan, Planner
from foveal.training.pooled_defaults import BACKBONE, FROM_SCRATCH, asks_for_fine_tuning
from foveal.training.probing import is_augmented

_MANY_SAMPLES, _FEWEST_STEPS = 5000, 300


class DenseChoices(ABC, Generic[S]):
    crop: int
    """The side of the crops that a light head trains on, on stored maps."""
    crops_in_a_batch: int

    def __init__(self, builder: Builder[S]) -> None:
        self.builder = builder

    @property
    @abstractmethod
    def planner(self) -> Planner: ...

    @property
    @abstractmethod
    def keeps_head(self) -> bool:
        """Whether the head starts from trained weights."""

    @property
    def is_frozen(self) -> bool:
        return self.builder.recipe.probe == "fused"

    @cached_property
    def model_args(self) -> dict[str, Any]:
        # A hub model's config comes from the earlier model, which spares asking the hub again.
        builder = self.builder
        card = builder.earlier.card if builder.earlier else None
        stored = {k: v for k, v in (card.model_args if card else {}).items() if k == "config"}
        return builder.ref.architecture.self_contained(stored | builder.recipe.model_args)

    @cached_property
    def plan(self) -> Plan:
        most = PIXELS[self.builder.dist.device.type]
        return self.planner.plan(min(most, 0.99 * self._storable))

    @cached_property
    def room(self) -> int:
        """The bytes for stored features, on the rank that has fewest."""
        return max(min(self.builder.dist.gather(capacity())), 2**28)

    def defaults(self, model: nn.Module, samples: int, images: int) -> TaskDefaults:
        """An epoch has `samples`, which may be crops of fewer `images`."""
        recipe, shape = self.builder.recipe, self.builder.preprocessing.shape
        if self.is_frozen:
            steps = self.planner.steps(images * math.prod(shape) * (recipe.views or 1))
            batch_size, lr, evaluations = self.crops_in_a_batch, 3e-3, 2
            epochs: float = steps * batch_size / samples
            shape = self.crop, self.crop
        else:
            batch_size, epochs = (8, 20) if samples < _MANY_SAMPLES else (16, 10)
            epochs *= 3 if recipe.weights == "none" else 1
            epochs = max(epochs, _FEWEST_STEPS * batch_size / samples)
            lr, evaluations = self.choose_rate(model), 10
        if recipe.steps:
            epochs = recipe.steps * (recipe.batch_size or batch_size) / samples
        epochs = math.ceil(recipe.epochs or epochs)
        cost = 2 if self.builder.options.head == "light" else 4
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

    def choose_backbone(self) -> None:
        """Unless a model is named, a frozen one under the light head, if its maps have room."""
        builder, recipe = self.builder, self.builder.recipe
        if recipe.model is None and recipe.weights == "none":
            builder.fill({"model": FROM_SCRATCH})
        elif recipe.model is None and recipe.weights in (None, "pretrained"):
            builder.fill({"model": BACKBONE})
            is_plain = recipe.views or not is_augmented(recipe)
            is_open = builder.options.head in (None, "light") and not asks_for_fine_tuning(recipe)
            is_open &= recipe.distill.teacher is None
            if is_plain and is_open and self.planner.pixels_of(self.plan) <= self._storable:
                builder.prefer({"probe": "fused"})
        builder.find_model()

    def keep_model(self, args: dict[str, Any]) -> None:
        """Store the model that was found, with the arguments that its weights need."""
        ref = self.builder.ref
        args = {name: value for name, value in args.items() if name not in ("img_size", "config")}
        self.builder.fill(
            {"model": ref.architecture.name, "model_args": args, "weights": ref.weights}
        )

    def check_probe(self) -> None:
        builder = self.builder
        if self.is_frozen and builder.options.head != "light":
            raise InputError(
                "Only the light head trains on stored features. Under another head, give "
                "--freeze backbone in place of --probe."
            )
        if self.is_frozen and builder.recipe.distill.teacher:
            raise InputError("A probe cannot learn from a teacher. Give --probe none.")
        is_untrained = builder.recipe.weights == "none" and "weights" not in builder.run.given
        if self.is_frozen and is_untrained:
            raise InputError(
                "A probe needs a trained backbone. Name one with --model or --weights."
            )

    def complete_preprocessing(self) -> None:
        builder = self.builder
        names = Preprocessing.model_fields.keys() - Decoding.model_fields.keys()
        if any(getattr(builder.recipe, name) is None for name in names):
            builder.fill(to_fields(builder.ref.preprocessing() or Preprocessing()))

    def choose_augmentation(self, is_symmetric: bool) -> None:
        builder = self.builder
        is_chosen = any(name.startswith("augment.") for name in builder.run.given)
        if self.is_frozen and self.plan.views > 1 and not is_chosen:
            builder.fill({"views": self.plan.views})
        if self.is_frozen and not builder.recipe.views:
            if is_augmented(builder.recipe):
                raise InputError("A probe trains on stored features. To augment, give --views.")
            builder.fill({"augment.crop": "none", "augment.flip": 0.0})
            return
        builder.fill({"augment.crop": "resized", "augment.flip": 0.5 * is_symmetric})
        if builder.recipe.augment.crop == "resized":
            builder.fill({"augment.min_area": 0.5})
        if builder.recipe.views and not is_augmented(builder.recipe):
            raise InputError(
                "views has no effect without augmentation. Give --augment.crop resized."
            )

    def choose_rate(self, model: nn.Module) -> float:
        recipe = self.builder.recipe
        if recipe.weights == "none":
            return 1e-3
        if not isinstance(model, DenseModel):
            return 2e-4
        if recipe.lr is None and not asks_for_fine_tuning(recipe):
            # Without BatchNorm to absorb them, large steps wreck pretrained features.
            is_robust = any(isinstance(m, nn.BatchNorm2d) for m in model.backbone.modules())
            self.builder.prefer({"lr_multipliers": {"backbone": 0.3 if is_robust else 0.03}})
        return 5e-4 if self.keeps_head else 1e-3

    def fill_own(self, fields: Fields) -> None:
        """Fill fields of the task's own section."""
        section = self.builder.spec.name
        self.builder.fill({f"{section}.{name}": value for name, value in fields.items()})

    def require_room(self, *stores: StoredFeatures) -> None:
        """Without it, every small crop would take a pass of whole tiles through the backbone."""
        needed = sum(len(each.views) * each.store.entry_bytes for each in stores)
        if needed > (room := self.room):
            raise InputError(
                f"The backbone's features would take {needed / 2**30:.1f} GiB, and the cache has "
                f"room for {room / 2**30:.1f}. Let FOVEAL_CACHE name another disk, or train "
                "a new run with a smaller size, fewer --views or --probe none."
            )

    @property
    def _storable(self) -> float:
        """The training pixels that have room, with a margin, since a plan only estimates them."""
        # Validation's views may overlap, and are stored in fp32.
        with_val = 1 + 3 * len(self.builder.val) / len(self.builder.train)
        return self.room / STORED_BYTES / with_val / 1.5
