"""The training loss: erasing, mixing, the labels' part and the teacher's."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from foveal.config.labels import LabelConfig
from foveal.data.config import EraseFill
from foveal.data.transforms.erasing import erase
from foveal.data.transforms.mixing import mix
from foveal.data.transforms.normalize import Normalizer
from foveal.heads import main_output
from foveal.inference.teacher import Teacher, with_unlabelled
from foveal.settings import resolved
from foveal.tasks.classification import losses
from foveal.tasks.classification.task import Classifier, MultiLabelTask
from foveal.user_loss import UserLoss, refuse_extra_outputs


class ClassifierTraining(Classifier):
    def __init__(
        self,
        normalize: Normalizer,
        config: LabelConfig,
        class_count: int,
        class_weights: Tensor | None = None,
        teacher: Teacher | None = None,
        erase_fill: EraseFill = "noise",
        user_loss: UserLoss | None = None,
    ) -> None:
        super().__init__(normalize)
        self.config = config
        self.class_count = class_count
        self.class_weights = class_weights
        self.teacher = teacher
        self.erase_fill = erase_fill
        self.user_loss = user_loss
        self._mixes = config.mix.is_on

    def start_step(self, step: int, steps: int) -> None:
        self._mixes = self.config.mix.is_on and step < self.config.mix.until * steps

    def loss(self, model: nn.Module, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        images, targets = self.prepare(batch)
        images = with_unlabelled(images, batch, self.normalize)
        copies = 2 if self.config.cosub else 1
        outputs = model(torch.cat([images] * copies) if self.config.cosub else images)
        logits = taught = main_output(outputs)
        # A model with a distillation head gives that head's logits second.
        is_pair = isinstance(outputs, tuple) and len(outputs) == 2
        if self.teacher and is_pair and getattr(outputs[1], "shape", None) == logits.shape:
            taught = outputs[1]
        elif self.user_loss is None:
            refuse_extra_outputs(outputs)
        if self.user_loss is None:
            targets = targets.repeat(copies, 1)
            parts = {"loss": self._label_loss(logits[: len(targets)].float(), targets)}
        else:
            parts = self.user_loss(outputs, targets)
        if self.teacher is None:
            return parts
        answers = self.teacher(images).repeat(copies, 1)
        return self.teacher.blend(parts, self.teacher.divergence(taught.float(), answers))

    def prepare(self, batch: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        """The images as the model sees them, and their targets."""
        images = self.normalize(batch["image"])
        if "erase" in batch:
            images = erase(images, batch["erase"], self.erase_fill)
        is_label = batch["label"]
        if is_label.ndim == 1:
            is_label = is_label[:, None] == torch.arange(self.class_count, device=images.device)
        smoothing = resolved(self.config.label_smoothing)
        targets = is_label * (1.0 - smoothing) + smoothing / self.class_count
        if self._mixes:
            images, targets = mix(images, targets, self.config.mix)
        return images, (targets > 0).float() if self.config.loss == "bce" else targets

    def _label_loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        if self.config.cosub:
            return losses.cosub(logits, targets, self.class_weights)
        if self.config.loss == "bce":
            return losses.binary_cross_entropy(logits, targets, self.class_weights)
        return nn.functional.cross_entropy(logits, targets, self.class_weights)


class MultiLabelTraining(ClassifierTraining, MultiLabelTask):
    """The same loss, with the scores of several labels an image."""
