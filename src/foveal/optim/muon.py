"""Muon (Jordan et al., 2024) and AdaMuon, with a choice of precision that timm's step lacks."""

import math
from typing import Any, NamedTuple

import torch
from timm.optim import muon
from timm.optim.adamw import adamw
from timm.optim.nadamw import nadamw
from torch import Tensor

# timm's default, "quintic": one (a, b, c) for each Newton-Schulz iteration.
_COEFFICIENTS = [
    (4.0848, -6.8946, 2.9270),
    (3.9505, -6.3029, 2.6377),
    (3.7418, -5.5913, 2.3037),
    (2.8769, -3.1427, 1.2046),
    (2.8366, -3.0525, 1.2012),
]


class _Gate(NamedTuple):
    finite: Tensor
    share: Tensor
    """1 for a step that is taken, and 0 for one that is skipped."""


class Muon(muon.Muon):
    """Orthogonalises the updates of matrices, and steps all other parameters with AdamW.

    It has the state and the arithmetic of timm's at its default shapes and scales, but uses fp32
    on the CPU, where a product in bf16 can be twenty times slower.
    """

    takes_finite = True

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        # Older timm fixes AdamW's lr here, out of reach of the schedule and of layer decay.
        param_group.pop("adamw_lr", None)

    @torch.no_grad()
    def step(self, finite: Tensor | None = None) -> None:  # type: ignore[override]
        """With `finite`, nothing changes unless it is true, and the host never reads it."""
        gate = None if finite is None else _Gate(finite, finite.float())
        for group in self.param_groups:
            others = []
            for weight in group["params"]:
                if weight.grad is None:
                    continue
                if self.state[weight].setdefault("use_muon", _is_matrix(weight)):
                    self._step_matrix(weight, weight.grad, group, gate)
                else:
                    others.append(weight)
            if others and gate:
                self._step_adamw_gated(others, group, gate)
            elif others:
                self._step_adamw(others, group)

    def _step_matrix(
        self, weight: Tensor, grad: Tensor, group: dict[str, Any], gate: _Gate | None
    ) -> None:
        state, beta, eps = self.state[weight], group["momentum"], group["eps"]
        _init_state(state, weight, "momentum_buffer")
        grad, share = (grad.where(gate.finite, 0), gate.share) if gate else (grad, 1)
        momentum = state["momentum_buffer"].lerp_(grad, (1 - beta) * share)
        direction = grad.lerp(momentum, beta) if group["nesterov"] else momentum
        matrix = direction.reshape(len(weight), -1)
        dtype = torch.float32 if weight.device.type == "cpu" else torch.bfloat16
        update = muon.zeropower_via_newtonschulz(
            matrix, group["ns_steps"], _COEFFICIENTS, eps=eps, dtype=dtype
        ).reshape(weight.shape)

        if group.get("algo") == "adamuon":
            _init_state(state, weight, "step", "exp_avg_sq")
            state["step"] += 1  # Never read, so a skipped step may count.
            beta2 = group["betas"][1]
            squares = state["exp_avg_sq"]
            if gate:
                squares.lerp_(update.to(squares.dtype).square(), (1 - beta2) * share)
            else:
                squares.mul_(beta2).addcmul_(update, update, value=1 - beta2)
            update = update / squares.sqrt().add_(eps)
            update, size = update / update.norm().add_(eps), math.prod(matrix.shape)
        else:
            size = max(matrix.shape)
        # Either scale gives the update an RMS of 0.2, as AdamW's has, so that they share an lr.
        scale = 0.2 * size**0.5
        weight.mul_(1 - group["lr"] * group["weight_decay"] * share)
        if gate:
            weight.addcmul_(update, gate.share, value=-group["lr"] * scale)
        else:
            weight.add_(update, alpha=-group["lr"] * scale)

    def _step_adamw(self, weights: list[Tensor], group: dict[str, Any]) -> None:
        states = [self.state[weight] for weight in weights]
        for weight, state in zip(weights, states, strict=True):
            _init_state(state, weight, "step", "exp_avg", "exp_avg_sq")
        arguments: dict[str, Any] = {
            "params": weights,
            "grads": [weight.grad for weight in weights],
            "exp_avgs": [state["exp_avg"] for state in states],
            "exp_avg_sqs": [state["exp_avg_sq"] for state in states],
            "state_steps": [state["step"] for state in states],
            "beta1": group["betas"][0],
            "beta2": group["betas"][1],
            "lr": group.get("adamw_lr", group["lr"]),  # A run stored with a fixed lr keeps it.
            "weight_decay": group["weight_decay"],
            "eps": group["eps"],
            "caution": False,
            "maximize": False,
            "max_lr": None,
        }
        if group["nesterov"]:
            nadamw(**arguments)
        else:
            adamw(**arguments, max_exp_avg_sqs=[], amsgrad=False)

    def _step_adamw_gated(self, weights: list[Tensor], group: dict[str, Any], gate: _Gate) -> None:
        """The same step by torch's fused kernel, which can skip it on the device."""
        states = [self.state[weight] for weight in weights]
        for weight, state in zip(weights, states, strict=True):
            _init_state(state, weight, "step", "exp_avg", "exp_avg_sq")
            state["step"] = state["step"].to(weight.device, non_blocking=True)
        steps, means = ([state[name] for state in states] for name in ("step", "exp_avg"))
        grads = [weight.grad.where(gate.finite, 0) for weight in weights if weight.grad is not None]
        beta1, beta2 = group["betas"]
        torch._foreach_add_(steps, [gate.share] * len(steps))
        if group["nesterov"]:
            # The kernel moves a copy of the new mean once more, which is Nesterov's look ahead.
            moves = torch._foreach_sub(grads, means)
            torch._foreach_mul_(moves, (1 - beta1) * gate.share)
            torch._foreach_add_(means, moves)
            means = list(torch._foreach_mul(means, 1))
        torch._fused_adamw_(
            weights,
            grads,
            means,
            [state["exp_avg_sq"] for state in states],
            [],
            steps,
            lr=group.get("adamw_lr", group["lr"]),
            beta1=beta1,
            beta2=beta2,
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            amsgrad=False,
            maximize=False,
            found_inf=1 - gate.share,
        )


def _is_matrix(weight: Tensor) -> bool:
    """Applies timm's rule: no vectors, position embeddings, depthwise or very thin weights."""
    if weight.ndim < 2 or 1 in weight.shape[:2]:
        return False
    short, long = sorted((len(weight), math.prod(weight.shape[1:])))
    return short >= 4 and long <= 128 * short


def _init_state(state: dict[str, Any], weight: Tensor, *names: str) -> None:
    for name in names:
        if name not in state:
            state[name] = torch.tensor(0.0) if name == "step" else torch.zeros_like(weight)
