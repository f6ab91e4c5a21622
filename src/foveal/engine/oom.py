"""Takes steps at the largest micro-batch that every process has the memory for."""

import logging
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor

from foveal.engine.memory import (
    RestartSmaller,
    halved,
    is_out_of_memory,
    mark_too_large,
    take_too_large,
)
from foveal.engine.micro_batches import MicroBatchIterator
from foveal.engine.step import Stepper

log = logging.getLogger(__name__)

T = TypeVar("T")


class OomRetry:
    """A process that runs out of memory redoes its part of the step in smaller pieces.

    The others need not know at once, as its gradient still covers the same samples. They follow
    when the processes next compare notes.
    """

    def __init__(
        self, stepper: Stepper, feed: MicroBatchIterator, out: Path, store: Callable[[int], None]
    ) -> None:
        self.stepper = stepper
        self.feed = feed
        self.out = out
        self._store = store
        self._agreed = feed.micro_batch

    def prepare(self, step: int) -> None:
        """Heed the last start's lack of memory, and connect the processes."""
        strategy, group = self.stepper.strategy, self.stepper.group
        too_large = group.on_main(lambda: take_too_large(self.out))
        if too_large is not None and too_large <= self.feed.micro_batch:
            self.agree(halved(too_large, self.feed.local_batch_size))
        if group.size == 1 or strategy.is_sharded:
            return
        reserve = self._reserve_memory()
        unused = self._with_retries(lambda: self._warmup_pass(step))
        del reserve
        notes = group.gather((self.feed.micro_batch, unused))
        self.agree(min(micro_batch for micro_batch, _ in notes))
        strategy.connect(unused_parameters=any(unused for _, unused in notes))
        # DDP regroups its buckets after one pass. Without this one, the first step after every
        # start would sum in another order, and a resumed run would differ in its last bits.
        self._with_retries(lambda: self._warmup_pass(step))

    def step(self, step: int, rate: float) -> dict[str, Tensor]:
        means = self._with_retries(lambda: self.stepper.accumulate(self.feed.micro_batches(step)))
        return self.stepper.update(step, rate, means)

    def agree(self, micro_batch: int) -> None:
        self.feed.micro_batch = micro_batch
        if micro_batch != self._agreed:
            log.warning(
                f"Out of memory at a micro-batch of {self._agreed}; going on with {micro_batch}. "
                f"The batch stays {self.feed.batch_size}."
            )
            self._agreed = micro_batch
            self._store(micro_batch)

    def _reserve_memory(self) -> list[Tensor]:
        """Stand in for DDP's buckets and for Adam's two moments, which are not allocated yet.

        Or memory could first run out in the second step's exchange, which takes a restart.
        """
        optimizer = self.stepper.optimizer
        has_state = bool(optimizer.state) or isinstance(optimizer, torch.optim.SGD)
        parameters = self.stepper.gradients.parameters * (1 if has_state else 3)
        try:
            return [torch.empty_like(parameter) for parameter in parameters]
        except torch.OutOfMemoryError:
            return []  # An optimizer with less state may still fit.

    def _warmup_pass(self, step: int) -> bool:
        """One pass that leaves no trace. Returns whether it left a parameter unused."""
        first = islice(self.feed.micro_batches(step), 1)
        self.stepper.accumulate(micro._replace(is_last=True) for micro in first)
        unused = any(parameter.grad is None for parameter in self.stepper.gradients.parameters)
        self.stepper.discard()
        return unused

    def _with_retries(self, passes: Callable[[], T]) -> T:
        while True:
            try:
                return passes()
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
            # Outside the handler, whose traceback holds the activations.
            smaller = halved(self.feed.micro_batch, self.feed.local_batch_size)
            if not self.stepper.strategy.is_independent():
                mark_too_large(self.out, self.feed.micro_batch)
                raise RestartSmaller(
                    f"Out of memory at a micro-batch of {self.feed.micro_batch}, while exchanging "
                    f"with other processes. Started again, the run goes on with {smaller}."
                )
            self.stepper.discard()
            self.feed.micro_batch = smaller
