"""An exponential moving average of a model's weights and buffers."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from foveal.optim.config import EmaConfig


class ModelEma:
    """Keeps the EMA as plain tensors, and swaps them into the model when needed.

    A second model would have to be wrapped, sharded and moved like the first.
    """

    def __init__(self, live: Callable[[], list[Tensor]], config: EmaConfig) -> None:
        self._live = live
        self._config = config
        self._held: list[Tensor] = []
        # Counters and attention masks, with their infinities, are copied instead.
        self._is_averaged = [t.is_floating_point() and bool(t.isfinite().all()) for t in live()]
        self.reset()

    def reset(self) -> None:
        """Restart from the model's current values."""
        self._held = [tensor.clone() for tensor in self._to_ema_device(self._live())]

    def decay(self, step: int) -> float:
        """Return the decay of the update that follows `step` earlier ones."""
        ceiling = 1 - (1 + step) ** (-2 / 3) if self._config.warmup else 1
        return min(self._config.decay, ceiling)

    @torch.no_grad()
    def update_if(self, finite: Tensor, step: int) -> None:
        held, live = [], []
        finite, *current = self._to_ema_device([finite, *self._live()])
        for old, new, is_averaged in zip(self._held, current, self._is_averaged, strict=True):
            if is_averaged:
                held.append(old)
                live.append(new)
            else:
                old.copy_(new)
        moves = torch._foreach_sub(live, held)
        torch._foreach_mul_(moves, finite * (1 - self.decay(step)))
        torch._foreach_add_(held, moves)

    @contextmanager
    def applied(self) -> Iterator[None]:
        self._swap()
        try:
            yield
        finally:
            self._swap()

    @torch.no_grad()
    def _swap(self) -> None:
        for held, live in zip(self._held, self._live(), strict=True):
            spare = live.clone()
            live.copy_(held)
            held.copy_(spare)

    def _to_ema_device(self, tensors: list[Tensor]) -> list[Tensor]:
        """Waits for a GPU once, and not for each tensor."""
        if not self._config.on_cpu:
            return [tensor.detach() for tensor in tensors]
        copies = [tensor.detach().to("cpu", non_blocking=tensor.is_cuda) for tensor in tensors]
        for device in {tensor.device for tensor in tensors if tensor.is_cuda}:
            torch.cuda.synchronize(device)
        return copies
