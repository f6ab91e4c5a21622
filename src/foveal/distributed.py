"""This process's device and rank, and collectives that do nothing when it runs alone."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

from foveal.errors import FovealError

T = TypeVar("T")


@dataclass(frozen=True)
class DistContext:
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    rank: int = 0
    size: int = 1
    local_size: int = 1
    """The number of ranks on this machine."""

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def sum_(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def broadcast_(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            dist.broadcast(tensor, src=0)
        return tensor

    def gather(self, value: T) -> list[T]:
        """All-gather a picklable value: every rank gets the list of all values, by rank."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value)
        return values

    def on_main(self, action: Callable[[], T]) -> T:
        """Run `action` on rank 0 only. Every rank gets its result, or its FovealError."""
        outcome: T | FovealError | None = None
        if self.is_main:
            try:
                outcome = action()
            except FovealError as error:
                outcome = error
        outcome = self.gather(outcome)[0]
        if isinstance(outcome, FovealError):
            raise outcome
        return cast(T, outcome)
