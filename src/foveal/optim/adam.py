"""torch's fused Adam and AdamW, with less Python around the kernel."""

from typing import Any

import torch
from torch import Tensor


class FusedAdam(torch.optim.Adam):
    """Calls the fused kernel directly once the optimizer state exists.

    torch checks and regroups every tensor at every step, which on a small model costs several times
    as much as the kernel.
    """

    found_inf: Tensor | None = None

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        work = [
            (group, weights, [self.state[weight] for weight in weights])
            for group in self.param_groups
            if (weights := [weight for weight in group["params"] if weight.grad is not None])
        ]
        is_ready = all(all(states) and _has_one_dtype(weights) for _, weights, states in work)
        if closure is not None or not is_ready:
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


def _has_one_dtype(weights: list[Tensor]) -> bool:
    return len({weight.dtype for weight in weights}) == 1
