"""The scan in plain PyTorch: the definition, also used for MPS, export and second derivatives."""

import torch
from torch import Tensor
from torch.nn import functional

from foveal.ops.backends import working_dtype


def scan(inputs: list[Tensor], softplus: bool, reverse: bool) -> Tensor:
    given, working = inputs[0].dtype, working_dtype(inputs[0])
    u, delta, A, B, C, D, bias = (tensor.to(working) for tensor in inputs)
    # Above 40 softplus is the identity even in float64.
    steps = functional.softplus(delta + bias, threshold=40) if softplus else delta + bias
    if torch.compiler.is_exporting():
        return (_by_doubling(steps, u, A, B, C, reverse) + D * u).to(given)
    positions = list(zip(*(tensor.unbind(1) for tensor in (steps, steps * u, B, C)), strict=True))
    state, outputs = torch.zeros_like(A), []
    for step, drive, b, c in reversed(positions) if reverse else positions:
        state = (step[:, :, None] * A).exp() * state + drive[:, :, None] * b[:, None]
        outputs.append((state * c[:, None]).sum(2))
    return (torch.stack(outputs[::-1] if reverse else outputs, 1) + D * u).to(given)


def _by_doubling(
    steps: Tensor, u: Tensor, A: Tensor, B: Tensor, C: Tensor, reverse: bool
) -> Tensor:
    """Scan in log2(length) rounds (Hillis and Steele, 1986), as an exported graph has no loop."""
    states, reach = (steps * u)[..., None] * B[:, :, None], 1
    decays = (steps[..., None] * A).exp()

    def earlier(x: Tensor) -> Tensor:
        kept, ends = (x[:, reach:], (0, reach)) if reverse else (x[:, :-reach], (reach, 0))
        return functional.pad(kept, (0, 0, 0, 0, *ends))

    while reach < u.shape[1]:
        states, decays = states + decays * earlier(states), decays * earlier(decays)
        reach *= 2
    return (states @ C[..., None])[..., 0]
