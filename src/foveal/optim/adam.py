"""torch's fused Adam and AdamW, with less Python around the kernel."""

from typing import Any

import torch
from torch import Tensor


class FusedAdam(torch.optim.Adam):
    """torch checks and regroups every tensor at every step, at several times the cost of the
    kernel on a small model. Once the state exists, this goes straight to the same kernel.
    """

    found_inf: Tensor | None = None

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        work = [
            (group, weights, [self.state[weight] for weight in weights])
            for group in self.param_groups
            if (weights := [weight for weight in group["params"] if weight.grad is not None])
        ]
        if closure is not None or not all(
            _is_ready(weights, states) for _, weights, states in work
        ):
            return super().step(closure)
        for group, weights, states in work:
            steps = [state["step"] for state in states]
            kernel = torch._fused_adamw_ if group["decoupled_weight_decay"] else torch._fused_adam_
            torch._foreach_add_(steps, 1)
            kernel(
                weights,
                [weight.grad for weight in weights],
                [state["exp_avg"] for state in states],
                [state["exp_avg_sq"] for state in states],
                [state["max_exp_avg_sq"] for state in states if group["amsgrad"]],
                steps,
                lr=group["lr"],
                beta1=group["betas"][0],
                beta2=group["betas"][1],
                weight_decay=group["weight_decay"],
                eps=group["eps"],
                amsgrad=group["amsgrad"],
                maximize=False,
                found_inf=self.found_inf,
            )
            if self.found_inf is not None:
                torch._foreach_sub_(steps, [self.found_inf] * len(steps))
        return None


def _is_ready(weights: list[Tensor], states: list[dict[str, Tensor]]) -> bool:
    return all(states) and len({weight.dtype for weight in weights}) == 1
