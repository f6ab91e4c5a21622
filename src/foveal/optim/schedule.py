"""The learning rate as a function of the step."""

import logging
import math
from dataclasses import dataclass
from functools import cached_property

from foveal.errors import InputError, counted
from foveal.optim.config import ScheduleConfig
from foveal.settings import resolved

log = logging.getLogger(__name__)


def steps_in(epochs: float, steps_per_epoch: float) -> int:
    """Convert epochs to steps, rounding up but ignoring floating-point error."""
    return math.ceil(round(epochs * steps_per_epoch, 6))


@dataclass(frozen=True)
class Schedule:
    config: ScheduleConfig
    peak: float
    steps: int
    steps_per_epoch: float

    def __post_init__(self) -> None:
        for name in ("floor", "warmup_lr"):
            if (lr := getattr(self.config, name)) > self.peak:
                raise InputError(f"schedule.{name} is {lr}, above the peak lr of {self.peak}.")

        first_drop = self.config.step_epochs * self.steps_per_epoch
        decay_steps = self.steps - (0 if self.config.from_start else self.warmup)
        if self.config.shape == "step" and first_drop >= decay_steps:
            log.warning("The run ends before its lr first drops. Lower schedule.step_epochs.")
        if self.warmup > self.steps:
            log.warning(f"The run ends during its warm-up of {counted(self.warmup, 'step')}.")

    @cached_property
    def warmup(self) -> int:
        if self.config.warmup_steps is not None:
            return self.config.warmup_steps
        return steps_in(resolved(self.config.warmup_epochs), self.steps_per_epoch)

    def __call__(self, step: int) -> float:
        """Return the learning rate of the update that follows `step` earlier ones."""
        config = self.config
        if step < self.warmup:
            return config.warmup_lr + (self.peak - config.warmup_lr) * step / self.warmup
        origin = 0 if config.from_start else self.warmup
        left = 1 - (step - origin) / (self.steps - origin)
        match config.shape:
            case "step":
                period = max(1, steps_in(config.step_epochs, self.steps_per_epoch))
                drops = (step - origin) // period
                return max(config.floor, self.peak * config.step_factor**drops)
            case "cosine":
                height = (1 - math.cos(math.pi * left)) / 2
            case "polynomial":
                height = left**config.power
            case "linear":
                height = left
            case "constant":
                height = 1.0
        return config.floor + (self.peak - config.floor) * height
