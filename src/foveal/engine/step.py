"""One optimizer step: `accumulate`, then `update`."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from foveal.engine.buffers import BufferGuard
from foveal.engine.config import Precision
from foveal.engine.gradients import FirstOrder, SecondOrder
from foveal.engine.parallel import SingleDevice, local_part
from foveal.engine.precision import LossScale, autocast
from foveal.optim.adahessian import AdaHessian
from foveal.optim.config import OptimConfig
from foveal.optim.ema import ModelEma
from foveal.optim.optimizers import build_optimizer, set_rate, step_if
from foveal.protocols import Task
from foveal.rng import seed_generators


class MicroBatch(NamedTuple):
    batch: Any
    key: int
    step_key: int
    share: float
    """Its share of this process's samples in the step."""
    is_last: bool


class Stepper:
    def __init__(
        self,
        strategy: SingleDevice,
        task: Task,
        config: OptimConfig,
        peak_rate: float,
        precision: Precision,
    ) -> None:
        self.strategy = strategy
        self.task = task
        self.precision = precision
        self.clip = config.clip
        self.group = strategy.group
        self.optimizer = build_optimizer(strategy.model, config, peak_rate, strategy.is_sharded)
        self.gradients = (
            SecondOrder(self.optimizer, self.group)
            if isinstance(self.optimizer, AdaHessian)
            else FirstOrder(self.optimizer)
        )
        self.buffers = BufferGuard(strategy.model, self.group)
        self.scale = LossScale(self.group.device) if precision == "fp16" else None
        self.average = ModelEma(self._changing, config.ema) if config.ema.decay else None

    def accumulate(self, micro_batches: Iterable[MicroBatch]) -> dict[str, Tensor]:
        """Forward and backward passes. Returns this process's means of the task's figures."""
        means: dict[str, Tensor] = {}
        for batch, key, step_key, share, is_last in micro_batches:
            seed_generators(key, self.group.device)
            with self.strategy.micro_batch(is_last), self.gradients.kernels():
                with autocast(self.group.device, self.precision):
                    output = self.task.loss(self.strategy.forward, batch)
                figures = output if isinstance(output, Mapping) else {"loss": output}
                parts = {name: _scaled(value.float(), share) for name, value in figures.items()}
                loss = parts["loss"] if self.scale is None else parts["loss"] * self.scale.value
                self.gradients.add(loss, step_key)
            for name, part in parts.items():
                means[name] = means[name] + part.detach() if name in means else part.detach()
        return means

    def update(self, step: int, rate: float, means: dict[str, Tensor]) -> dict[str, Tensor]:
        """Apply the gradient. Returns figures that all processes share, still on the device."""
        figures = self._over_processes(means)
        figures["grad_norm"] = self._unscale_and_clip(*self.gradients.collect())
        finite = torch.hypot(figures["loss"], figures["grad_norm"]) < math.inf

        set_rate(self.optimizer, rate)
        step_if(self.optimizer, finite)
        self.buffers.keep_if(finite)
        if self.average is not None:
            self.average.update_if(finite, step)
        if self.scale is not None:
            figures["loss_scale"] = self.scale.value
            self.scale.update(overflowed=~finite & figures["loss"].isfinite())
        self.gradients.clear()
        return figures

    def discard(self) -> None:
        """Forget the passes made since the last step."""
        self.gradients.clear()
        self.buffers.go_back()

    def _over_processes(self, figures: dict[str, Tensor]) -> dict[str, Tensor]:
        if self.group.size == 1:
            return figures
        totals = self.group.sum_(torch.stack(list(figures.values())))
        return dict(zip(figures, totals / self.group.size, strict=True))

    def _unscale_and_clip(self, gradient: list[Tensor], curvature: list[Tensor]) -> Tensor:
        """Returns the norm before clipping, or NaN if the curvature is not finite."""
        if self.scale is not None:
            torch._foreach_mul_(gradient + curvature, self.scale.value.reciprocal())
        norm = self.strategy.norm(gradient)
        if self.clip:
            torch._foreach_mul_(gradient, (self.clip / (norm + 1e-6)).clamp(max=1))
        return norm + 0 * self.strategy.norm(curvature) if curvature else norm

    def _changing(self) -> list[Tensor]:
        return [*map(local_part, self.gradients.parameters), *self.buffers.live()]


def _scaled(value: Tensor, factor: float) -> Tensor:
    return value if factor == 1 else value * factor
