"""One optimizer step: `accumulate`, then `update`."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from foveal.engine.buffers import BufferGuard
from foveal.engine.config import Precision
from foveal.engine.parallel import Whole, local_part
from foveal.engine.precision import LossScale, autocast
from foveal.keys import seed_generators
from foveal.optim.optimizers import set_rate, step_if, trained_parameters
from foveal.protocols import Task


class MicroBatch(NamedTuple):
    batch: Any
    key: int
    share: float
    """Its share of this process's samples in the step."""
    is_last: bool


class Stepper:
    def __init__(
        self, placed: Whole, task: Task, optimizer: Optimizer, precision: Precision, clip: float
    ) -> None:
        self.placed = placed
        self.task = task
        self.optimizer = optimizer
        self.precision = precision
        self.clip = clip
        self.group = placed.group
        self.parameters = trained_parameters(optimizer)
        self.buffers = BufferGuard(placed.model, self.group)
        self.scale = LossScale(self.group.device) if precision == "fp16" else None

    def accumulate(self, micro_batches: Iterable[MicroBatch]) -> dict[str, Tensor]:
        """Forward and backward passes. Returns this process's means of the task's figures."""
        means: dict[str, Tensor] = {}
        for batch, key, share, is_last in micro_batches:
            seed_generators(key, self.group.device)
            with self.placed.micro_batch(is_last):
                with autocast(self.group.device, self.precision):
                    output = self.task.loss(self.placed.forward, batch)
                figures = output if isinstance(output, Mapping) else {"loss": output}
                parts = {name: _scaled(value.float(), share) for name, value in figures.items()}
                loss = parts["loss"]
                (loss if self.scale is None else loss * self.scale.value).backward()
            for name, part in parts.items():
                means[name] = means[name] + part.detach() if name in means else part.detach()
        return means

    def update(self, rate: float, means: dict[str, Tensor]) -> dict[str, Tensor]:
        """Apply the gradient. Returns figures that all processes share, still on the device."""
        figures = self._average(means)
        gradients = [local_part(p.grad) for p in self.parameters if p.grad is not None]
        figures["grad_norm"] = self._unscale_and_clip(gradients)
        finite = torch.hypot(figures["loss"], figures["grad_norm"]) < math.inf

        set_rate(self.optimizer, rate)
        step_if(self.optimizer, finite)
        self.buffers.keep_if(finite)
        if self.scale is not None:
            figures["loss_scale"] = self.scale.value
            self.scale.update(overflowed=~finite & figures["loss"].isfinite())
        self._clear_gradients()
        return figures

    def discard(self) -> None:
        """Forget the passes made since the last step."""
        self._clear_gradients()
        self.buffers.go_back()

    def _average(self, figures: dict[str, Tensor]) -> dict[str, Tensor]:
        if self.group.size == 1:
            return figures
        totals = self.group.sum_(torch.stack(list(figures.values())))
        return dict(zip(figures, totals / self.group.size, strict=True))

    def _unscale_and_clip(self, gradients: list[Tensor]) -> Tensor:
        """Returns the norm before clipping."""
        if self.scale is not None:
            torch._foreach_mul_(gradients, self.scale.value.reciprocal())
        norm = self.placed.norm(gradients)
        if self.clip:
            torch._foreach_mul_(gradients, (self.clip / (norm + 1e-6)).clamp(max=1))
        return norm

    def _clear_gradients(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None


def _scaled(value: Tensor, factor: float) -> Tensor:
    return value if factor == 1 else value * factor
