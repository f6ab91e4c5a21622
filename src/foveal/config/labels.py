"""The loss, and the smoothing, mixing and distillation that shape its targets."""

from typing import Literal, Self

from pydantic import JsonValue, NonNegativeFloat, PositiveFloat, model_validator

from foveal.data.config import MixConfig
from foveal.settings import Location, PositiveShare, Settings, ShareBelowOne


class DistillConfig(Settings):
    """Learning from a teacher, which sees the student's images in its own preprocessing."""

    teacher: Location | None = None
    """A model folder, a run folder, or a model's name."""

    weights: Location | None = None
    """With a name: pretrained, a file, a folder or hf:ORG/NAME."""

    model_args: dict[str, JsonValue] = {}  # noqa: RUF012
    """Arguments of the teacher's architecture, for weights that don't record them."""

    unlabelled: Location | None = None
    """A folder or a table of images without labels, on which the student follows the teacher."""

    kind: Literal["kl", "soft", "hard"] = "kl"
    """The KL divergence; that divided by the class count, as in DeiT; or the teacher's label."""

    alpha: PositiveShare = 0.5
    """The teacher's weight in the loss."""

    temperature: PositiveFloat = 1.0
    """Softens both models' probabilities."""

    @model_validator(mode="after")
    def _check_teacher(self) -> Self:
        if self.teacher is None:
            self.refuse_unused("without a teacher", *type(self).model_fields)
        if self.kind == "hard":
            self.refuse_unused("in hard distillation", "temperature")
        return self


class LabelConfig(Settings):
    """The loss."""

    loss: str = "ce"
    """ce, bce or another of the task's own losses, or package.module:function(output, target)."""

    label_smoothing: ShareBelowOne | None = None
    """The fraction of each target that is spread evenly over all classes."""

    cosub: bool = False
    """Run each image twice; the two random subnetworks also learn from each other, by BCE."""

    class_weights: dict[str, NonNegativeFloat] = {}  # noqa: RUF012
    """A weight in the loss for each class named; 1 for the others."""

    balance: Literal["none", "loss", "sampling"] = "none"
    """Balance the classes, by weights in the loss or by drawing them equally often."""

    mix: MixConfig = MixConfig()
    distill: DistillConfig = DistillConfig()

    @model_validator(mode="after")
    def _check_loss(self) -> Self:
        if self.loss == "bce" and self.label_smoothing:
            raise ValueError(
                "bce makes every target above 0 a 1, so with label_smoothing every class would "
                "be in every image; set label_smoothing to 0"
            )
        if ":" in self.loss:
            self.refuse_unused("with a loss of your own", "cosub", "class_weights")
            if self.balance == "loss":
                raise ValueError("balance 'loss' has no effect with a loss of your own")
        if self.distill.unlabelled and (self.cosub or ":" in self.loss):
            raise ValueError("distill.unlabelled works with neither cosub nor a loss of your own")
        if self.distill.alpha == 1:
            self.refuse_unused("when distill.alpha is 1", "loss", "cosub", "class_weights")
            if self.label_smoothing or self.balance == "loss":
                raise ValueError("smoothing and weighting have no effect when distill.alpha is 1")
        return self
