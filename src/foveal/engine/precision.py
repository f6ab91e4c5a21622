"""Mixed precision: autocast, and the loss scale that fp16 needs."""

import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from foveal.engine.config import Precision

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def autocast(device: torch.device, precision: Precision) -> AbstractContextManager[Any]:
    if precision == "fp32":
        return without_tf32() if device.type == "cuda" else nullcontext()
    return torch.autocast(device.type, DTYPES[precision])


@contextmanager
def without_tf32() -> Iterator[None]:
    """Keep fp32 convolutions in fp32. From Ampere on, cuDNN would round their inputs to TF32."""
    cudnn: Any = torch.backends.cudnn
    before = cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision
    # The compiler reads this older flag, and raises if it disagrees with the two above.
    with warnings.catch_warnings(action="ignore"):  # torch 2.9.0 calls it deprecated, once.
        cudnn.allow_tf32 = False
    try:
        yield
    finally:
        cudnn.allow_tf32 = before[0] == "tf32"
        cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision = before


class LossScale:
    """Dynamic loss scaling on the device: halves on overflow, doubles after many clean steps.

    Unlike GradScaler it leaves unscaling and the overflow check to the step, where one gradient
    norm serves for overflow, clipping and agreement between ranks.
    """

    START, FLOOR, GROWTH_INTERVAL = 2.0**16, 1.0, 2000

    def __init__(self, device: torch.device) -> None:
        self.value = torch.tensor(self.START, device=device)
        self.clean_steps = torch.tensor(0, device=device)

    def update(self, overflowed: Tensor) -> None:
        clean_steps = torch.where(overflowed, 0, self.clean_steps + 1)
        factor = torch.where(overflowed, 0.5, 1.0 + (clean_steps == self.GROWTH_INTERVAL))
        self.value = (self.value * factor).clamp(self.FLOOR, 2.0**100)
        self.clean_steps = clean_steps % self.GROWTH_INTERVAL

    def state(self) -> dict[str, float]:
        return {"value": self.value.item(), "clean_steps": self.clean_steps.item()}

    def restore(self, state: dict[str, float]) -> None:
        self.value.fill_(state["value"])
        self.clean_steps.fill_(state["clean_steps"])
