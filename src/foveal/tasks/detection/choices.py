"""Fills a detection run's unset fields: its model, head, size, augmentation and length."""

from functools import cached_property

from torch import nn

from foveal.data.config import as_shape
from foveal.tasks.detection import SPEC
from foveal.tasks.detection.data.samples import DetectionSamples
from foveal.tasks.detection.defaults import BoxStatistics
from foveal.tasks.detection.models.create import HeadSpec
from foveal.tasks.detection.stored import CROP
from foveal.training.dense.choices import DenseChoices
from foveal.training.dense.plan import LEAST_AREA, Plan
from foveal.training.pooled_defaults import asks_for_fine_tuning


class Choices(DenseChoices[DetectionSamples]):
    crop, crops_in_a_batch = CROP, 8
    stored: HeadSpec | None
    """That of the starting weights, if they are a detector's."""

    def choose(self) -> None:
        self._choose_model()
        self._choose_head()
        if not self.builder.run.has_checkpoint:
            self._choose_images()
            self.choose_augmentation(self.planner.is_symmetric)

    @cached_property
    def planner(self) -> BoxStatistics:
        return BoxStatistics.of(self.builder.train)

    @property
    def keeps_head(self) -> bool:
        return self.stored is not None and self.stored.head == self.builder.options.head

    def choose_rate(self, model: nn.Module) -> float:
        if self.builder.options.head == "light":
            return super().choose_rate(model)
        # As DETR and its successors are trained.
        recipe = self.builder.recipe
        self.builder.prefer({"clip": 0.1})
        has_backbone = any("backbone." in name for name, _ in model.named_parameters())
        if has_backbone and recipe.weights != "none" and not asks_for_fine_tuning(recipe):
            self.builder.prefer({"lr_multipliers": {"*backbone": 0.1}})
        return 1e-4

    def _choose_model(self) -> None:
        self.choose_backbone()
        ref = self.builder.ref
        self.stored = HeadSpec.stored_in(ref)
        card = ref.card
        self.keep_model((card.model_args if self.stored else card.backbone_args) if card else {})

    def _choose_head(self) -> None:
        if self.stored and self.builder.options.head in (None, self.stored.head):
            self.fill_own({"head": self.stored.head, "head_width": self.stored.width})
        self.fill_own({"head": "own" if SPEC.owns(self.model_args) else "light"})
        self.check_probe()

    def _choose_images(self) -> None:
        builder, ref = self.builder, self.builder.ref
        if "img_size" in builder.recipe.model_args:
            builder.fill({"image_size": builder.recipe.model_args["img_size"]})
        if ref.card and self.stored and self.stored.classes == (*builder.train.classes,):
            # A model that goes on with the same classes sees images as it did.
            builder.fill(ref.card.preprocessing.model_dump(include={"image_size", "fit"}))
        plan = self.plan
        if builder.options.head == "own" and (published := ref.preprocessing()):
            # Its queries have learnt that size, and on a CPU half of it costs a quarter.
            side = min(as_shape(published.image_size)) / (
                2 if builder.dist.device.type == "cpu" else 1
            )
            plan = Plan(max(plan.area, LEAST_AREA, side**2), 1)
        builder.fill(self.planner.size_fields(plan))
        builder.fill({"crop_ratio": 1.0, "fit": "pad", "interpolation": "bilinear"})
        self.complete_preprocessing()
