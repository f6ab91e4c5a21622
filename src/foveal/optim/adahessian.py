"""AdaHessian (Yao et al., 2021), with Hutchinson's estimate of the Hessian's diagonal."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn


class AdaHessian(torch.optim.Optimizer):
    """Adam with the Hessian's diagonal in place of the gradient in its second moment.

    `step` does not call autograd, so the estimate can be accumulated and all-reduced first.
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": 0.0})
        self.diagonal: dict[Tensor, Tensor] = {}

    def add_estimate(self, loss: Tensor, weights: list[nn.Parameter], key: int) -> None:
        """Accumulate the gradient and Hutchinson's z * Hz, in place of `loss.backward()`.

        With one key for all of a step's micro-batches, their estimates sum to the whole batch's.
        """
        gradients = torch.autograd.grad(loss, weights, create_graph=True, materialize_grads=True)
        generator = torch.Generator(loss.device).manual_seed(key)
        signs = [
            torch.randint(2, weight.shape, generator=generator, device=loss.device) * 2.0 - 1
            for weight in weights
        ]
        # A loss that is linear in every weight would leave nothing to differentiate.
        slope = sum(((g * z).sum() for g, z in zip(gradients, signs, strict=True)), 0 * loss)
        products = torch.autograd.grad(slope, weights, materialize_grads=True)
        for weight, gradient, z, product in zip(weights, gradients, signs, products, strict=True):
            if weight.grad is None:
                weight.grad = torch.zeros_like(weight)
                self.diagonal[weight] = torch.zeros_like(weight)
            weight.grad += gradient.detach()
            self.diagonal[weight] += z * product

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            first, second = group["betas"]
            for weight in group["params"]:
                diagonal, state = self.diagonal[weight], self.state[weight]
                if weight.ndim == 4:
                    diagonal = diagonal.abs().mean((2, 3), keepdim=True)
                if not state:
                    state.update(
                        step=0, mean=torch.zeros_like(weight), square=torch.zeros_like(diagonal)
                    )
                state["step"] += 1
                state["mean"].lerp_(weight.grad, 1 - first)
                state["square"].lerp_(diagonal.square(), 1 - second)
                curvature = (state["square"] / (1 - second ** state["step"])).sqrt() + group["eps"]
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                weight.addcdiv_(
                    state["mean"], curvature, value=-group["lr"] / (1 - first ** state["step"])
                )
