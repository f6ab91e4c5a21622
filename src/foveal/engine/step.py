"""One optimizer step: `accumulate` gradients over the micro-batches, then `update`."""

import math
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.optim import Optimizer

from foveal.distributed import DistContext
from foveal.engine.buffers import BufferGuard
from foveal.engine.config import Precision
from foveal.engine.parallel import SingleDevice, local_part
from foveal.engine.precision import LossScale, autocast
from foveal.optim.adahessian import AdaHessian
from foveal.optim.config import OptimConfig
from foveal.optim.ema import ModelEma
from foveal.optim.optimizers import build_optimizer, set_lr, step_if, trained_parameters
from foveal.protocols import Task
from foveal.rng import seed_generators


class MicroBatch(NamedTuple):
    batch: Any
    key: int
    step_key: int
    fraction: float
    """Its fraction of this rank's samples in the step."""
    is_last: bool


class FirstOrder:
    """Computes gradients with backward()."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.parameters = trained_parameters(optimizer)

    def attention_kernels(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def add(self, loss: Tensor, step_key: int) -> None:
        loss.backward()

    def collect(self) -> tuple[list[Tensor], list[Tensor]]:
        """Return the gradient and the Hessian's diagonal, averaged over the ranks."""
        return [local_part(p.grad) for p in self.parameters if p.grad is not None], []

    def clear(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None


class SecondOrder(FirstOrder):
    """Computes gradients and the Hessian's diagonal, and all-reduces them without DDP."""

    def __init__(self, optimizer: AdaHessian, group: DistContext) -> None:
        super().__init__(optimizer)
        self._optimizer = optimizer
        self._group = group

    def attention_kernels(self) -> AbstractContextManager[Any]:
        """Use the math kernel, because fused attention has no second derivative."""
        return sdpa_kernel(SDPBackend.MATH)

    def add(self, loss: Tensor, step_key: int) -> None:
        self._optimizer.add_estimate(loss, self.parameters, step_key)

    def collect(self) -> tuple[list[Tensor], list[Tensor]]:
        gradient, hessian = super().collect()[0], list(self._optimizer.diagonal.values())
        if self._group.size > 1:
            tensors = gradient + hessian
            mean = self._group.sum_(torch.cat([t.flatten() for t in tensors])) / self._group.size
            for tensor, part in zip(tensors, mean.split([t.numel() for t in tensors]), strict=True):
                tensor.copy_(part.view(tensor.shape))
        return gradient, hessian

    def clear(self) -> None:
        super().clear()
        self._optimizer.diagonal.clear()


class Stepper:
    def __init__(
        self,
        strategy: SingleDevice,
        task: Task,
        config: OptimConfig,
        peak_lr: float,
        precision: Precision,
    ) -> None:
        self.strategy = strategy
        self.task = task
        self.precision = precision
        self.clip = config.clip
        self.group = strategy.group
        self.optimizer = build_optimizer(strategy.model, config, peak_lr, strategy.is_sharded)
        self.gradients = (
            SecondOrder(self.optimizer, self.group)
            if isinstance(self.optimizer, AdaHessian)
            else FirstOrder(self.optimizer)
        )
        self.buffers = BufferGuard(strategy.model, self.group)
        self.scale = LossScale(self.group.device) if precision == "fp16" else None
        self.ema = ModelEma(self._ema_tensors, config.ema) if config.ema.decay else None

    def accumulate(self, micro_batches: Iterable[MicroBatch]) -> dict[str, Tensor]:
        """Run the forward and backward passes. Return this rank's mean losses."""
        means: dict[str, Tensor] = {}
        for batch, key, step_key, fraction, is_last in micro_batches:
            seed_generators(key, self.group.device)
            with self.strategy.micro_batch(is_last), self.gradients.attention_kernels():
                with autocast(self.group.device, self.precision):
                    output = self.task.loss(self.strategy.forward, batch)
                metrics = output if isinstance(output, Mapping) else {"loss": output}
                parts = {name: _scaled(value.float(), fraction) for name, value in metrics.items()}
                loss = parts["loss"] if self.scale is None else parts["loss"] * self.scale.value
                self.gradients.add(loss, step_key)
            for name, part in parts.items():
                means[name] = means[name] + part.detach() if name in means else part.detach()
        return means

    def update(self, step: int, lr: float, means: dict[str, Tensor]) -> dict[str, Tensor]:
        """Step the optimizer. Return the metrics, averaged over ranks and still on the device."""
        metrics = self._all_reduce(means)
        metrics["grad_norm"] = self._unscale_and_clip(*self.gradients.collect())
        finite = torch.hypot(metrics["loss"], metrics["grad_norm"]) < math.inf

        set_lr(self.optimizer, lr)
        step_if(self.optimizer, finite)
        self.buffers.keep_if(finite)
        if self.ema is not None:
            self.ema.update_if(finite, step)
        if self.scale is not None:
            metrics["loss_scale"] = self.scale.value
            self.scale.update(overflowed=~finite & metrics["loss"].isfinite())
        self.gradients.clear()
        return metrics

    def discard(self) -> None:
        """Drop the gradients and buffer updates since the last step."""
        self.gradients.clear()
        self.buffers.roll_back()

    def _all_reduce(self, metrics: dict[str, Tensor]) -> dict[str, Tensor]:
        if self.group.size == 1:
            return metrics
        totals = self.group.sum_(torch.stack(list(metrics.values())))
        return dict(zip(metrics, totals / self.group.size, strict=True))

    def _unscale_and_clip(self, gradient: list[Tensor], hessian: list[Tensor]) -> Tensor:
        """Return the norm before clipping, or NaN if the Hessian's diagonal is not finite."""
        if self.scale is not None:
            torch._foreach_mul_(gradient + hessian, self.scale.value.reciprocal())
        norm = self.strategy.norm(gradient)
        if self.clip:
            torch._foreach_mul_(gradient, (self.clip / (norm + 1e-6)).clamp(max=1))
        return norm + 0 * self.strategy.norm(hessian) if hessian else norm

    def _ema_tensors(self) -> list[Tensor]:
        return [*map(local_part, self.gradients.parameters), *self.buffers.live()]


def _scaled(value: Tensor, factor: float) -> Tensor:
    return value if factor == 1 else value * factor
