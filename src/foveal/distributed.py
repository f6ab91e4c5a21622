"""This process's device and rank, and collectives that do nothing when it runs alone."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

from foveal.errors import FovealError, RunError, first_line

T = TypeVar("T")

_HEARTBEAT_SECONDS = 0.25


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

    def on_main(self, action: Callable[[], T], is_slow: bool = False) -> T:
        """Run `action` on rank 0 only. Every rank gets its result, or its FovealError.

        If it `is_slow`, it may outlast the group's timeout, and its result may be large.
        """
        outcome: T | FovealError | None = None
        if is_slow:
            outcomes = [self.patiently(action if self.is_main else lambda: None)]
            if self.size > 1:
                dist.broadcast_object_list(outcomes, src=0)
            return cast(T, outcomes[0])
        if self.is_main:
            try:
                outcome = action()
            except FovealError as error:
                outcome = error
        outcome = self.gather(outcome)[0]
        if isinstance(outcome, FovealError):
            raise outcome
        return cast(T, outcome)

    def patiently(self, action: Callable[[], T]) -> T:
        """Run each rank's `action`, which uses no collective, and wait for all, however long.

        Meanwhile the ranks exchange heartbeats, so the timeout still ends the wait for one that
        is gone. An error on any rank reaches all.
        """
        if self.size == 1:
            return action()
        state = Future[FovealError | None]()
        with ThreadPoolExecutor(1) as pool:
            heartbeats = pool.submit(self._beat_until_done, state)
            try:
                result = action()
            except BaseException as error:
                failure = RunError(f"Process {self.rank} failed: {first_line(error)}")
                state.set_result(error if isinstance(error, FovealError) else failure)
                raise
            state.set_result(None)
            heartbeats.result()
        return result

    def _beat_until_done(self, state: Future[FovealError | None]) -> None:
        if self.device.type == "cuda":  # Each thread has its own, which NCCL alone would use.
            torch.cuda.set_device(self.device)
        while True:
            is_done = bool(wait([state], _HEARTBEAT_SECONDS).done)
            states = self.gather((is_done, state.result() if is_done else None))
            if error := next((error for _, error in states if error), None):
                raise error
            if all(is_done for is_done, _ in states):
                return
