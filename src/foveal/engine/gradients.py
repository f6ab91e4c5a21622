"""The two ways to get a step's gradient: backward(), or with curvature beside it."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.optim import Optimizer

from foveal.distributed import DistContext
from foveal.engine.parallel import local_part
from foveal.optim.adahessian import AdaHessian
from foveal.optim.optimizers import trained_parameters


class FirstOrder:
    def __init__(self, optimizer: Optimizer) -> None:
        self.parameters = trained_parameters(optimizer)

    def kernels(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def add(self, loss: Tensor, step_key: int) -> None:
        loss.backward()

    def collect(self) -> tuple[list[Tensor], list[Tensor]]:
        """The gradient and the curvature, averaged over the processes."""
        return [local_part(p.grad) for p in self.parameters if p.grad is not None], []

    def clear(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None


class SecondOrder(FirstOrder):
    def __init__(self, optimizer: AdaHessian, group: DistContext) -> None:
        super().__init__(optimizer)
        self._optimizer = optimizer
        self._group = group

    def kernels(self) -> AbstractContextManager[Any]:
        """Fused attention has no second derivative."""
        return sdpa_kernel(SDPBackend.MATH)

    def add(self, loss: Tensor, step_key: int) -> None:
        self._optimizer.add_estimate(loss, self.parameters, step_key)

    def collect(self) -> tuple[list[Tensor], list[Tensor]]:
        gradient, curvature = super().collect()[0], list(self._optimizer.diagonal.values())
        if self._group.size > 1:
            tensors = gradient + curvature
            mean = self._group.sum_(torch.cat([t.flatten() for t in tensors])) / self._group.size
            for tensor, part in zip(tensors, mean.split([t.numel() for t in tensors]), strict=True):
                tensor.copy_(part.view(tensor.shape))
        return gradient, curvature

    def clear(self) -> None:
        super().clear()
        self._optimizer.diagonal.clear()
