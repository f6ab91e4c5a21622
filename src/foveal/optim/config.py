"""How weights are updated."""

from typing import Self

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, model_validator

from foveal.settings import PositiveShare, Settings


class ScheduleConfig(Settings):
    """The rate as a function of the step: a linear warm-up, then a cosine."""

    warmup_epochs: NonNegativeFloat | None = None
    """The length of the warm-up, in epochs."""

    warmup_steps: NonNegativeInt | None = None
    """The length of the warm-up, in steps."""

    @model_validator(mode="after")
    def _check_warmup(self) -> Self:
        self.refuse_both("warmup_epochs", "warmup_steps")
        return self


class OptimConfig(Settings):
    """The optimizer."""

    optimizer: str | None = None
    """adamw, adam, sgd, or any other of timm's optimizers."""

    lr: PositiveFloat | None = None
    """The peak learning rate."""

    weight_decay: NonNegativeFloat = 0.05
    """Applied to matrices and kernels, not to biases, norms or position tables."""

    layer_decay: PositiveShare = 1.0
    """Each layer's rate is this share of the next one's."""

    clip: NonNegativeFloat = 0.0
    """The largest norm of a step's whole gradient; 0 for no clipping."""

    schedule: ScheduleConfig = ScheduleConfig()
