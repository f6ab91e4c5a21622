"""Retries a step with a smaller micro-batch when it runs out of memory."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor

from foveal.engine.memory import (
    RestartSmaller,
    halved,
    is_out_of_memory,
    pop_oom_markers,
    write_oom_marker,
)
from foveal.engine.micro_batches import MicroBatchIterator
from foveal.engine.step import Stepper

log = logging.getLogger(__name__)

T = TypeVar("T")


class OomRetry:
    """Redoes this rank's part of a step in smaller micro-batches after running out of memory.

    Its gradient still covers the same samples, so the other ranks need not know at once. They adopt
    the smaller size when the ranks next synchronise.
    """

    def __init__(
        self, stepper: Stepper, batches: MicroBatchIterator, out: Path, store: Callable[[int], None]
    ) -> None:
        self.stepper = stepper
        self.batches = batches
        self.out = out
        self._store = store
        self._agreed = batches.micro_batch

    def prepare(self, step: int) -> None:
        """Shrink the micro-batch if the last start ran out of memory, then wrap and warm up DDP."""
        strategy, group = self.stepper.strategy, self.stepper.group
        too_large = group.on_main(lambda: pop_oom_markers(self.out))
        if too_large is not None and too_large <= self.batches.micro_batch:
            self.set_micro_batch(halved(too_large, self.batches.local_batch_size))
        if group.size == 1 or strategy.is_sharded:
            return
        reserve = self._reserve_memory()
        unused = self._with_retries(lambda: self._warmup_pass(step))
        del reserve
        results = group.gather((self.batches.micro_batch, unused))
        self.set_micro_batch(min(micro_batch for micro_batch, _ in results))
        strategy.wrap(unused_parameters=any(unused for _, unused in results))
        # DDP rebuilds its buckets after one pass. Without this one, the first step after every
        # start would sum in another order, and a resumed run would differ in its last bits.
        self._with_retries(lambda: self._warmup_pass(step))

    def step(self, step: int, lr: float) -> dict[str, Tensor]:
        means = self._with_retries(
            lambda: self.stepper.accumulate(self.batches.micro_batches(step))
        )
        return self.stepper.update(step, lr, means)

    def set_micro_batch(self, micro_batch: int) -> None:
        self.batches.micro_batch = micro_batch
        if micro_batch != self._agreed:
            log.warning(
                f"Out of memory at a micro-batch of {self._agreed}; going on with {micro_batch}. "
                f"The batch size stays {self.batches.batch_size}."
            )
            self._agreed = micro_batch
            self._store(micro_batch)

    def _reserve_memory(self) -> list[Tensor]:
        """Allocate placeholders for DDP's buckets and Adam's two moments, which come later.

        Otherwise memory could first run out in the second step's all-reduce, forcing a restart.
        """
        optimizer = self.stepper.optimizer
        has_state = bool(optimizer.state) or isinstance(optimizer, torch.optim.SGD)
        parameters = self.stepper.gradients.parameters * (1 if has_state else 3)
        try:
            return [torch.empty_like(parameter) for parameter in parameters]
        except torch.OutOfMemoryError:
            return []  # An optimizer with less state may still fit.

    def _warmup_pass(self, step: int) -> bool:
        """Run one pass and discard it. Return whether a parameter got no gradient."""
        self.stepper.accumulate([self.batches.rehearsal(step)._replace(is_last=True)])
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
            smaller = halved(self.batches.micro_batch, self.batches.local_batch_size)
            if not self.stepper.strategy.can_retry():
                write_oom_marker(self.out, self.batches.micro_batch)
                raise RestartSmaller(
                    f"Out of memory at a micro-batch of {self.batches.micro_batch}, while other "
                    f"processes waited. Resume the run, and it goes on with {smaller}."
                )
            self.stepper.discard()
            self.batches.micro_batch = smaller
