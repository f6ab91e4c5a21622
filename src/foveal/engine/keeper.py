"""Everything a run must not lose: its checkpoints, and its best and last weights."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

from foveal.engine.checkpoints import Checkpoint, CheckpointWriter, newest_whole, read_checkpoint
from foveal.engine.snapshot import (
    Tensors,
    copy_weights,
    host_copies,
    pack_optimizer,
    restore_weights,
    unpack_optimizer,
)
from foveal.engine.step import Stepper
from foveal.errors import RunError, listing
from foveal.model_folder import write_model_folder


class Stateful(Protocol):
    """A part of the run whose state is a little JSON."""

    def state(self) -> dict[str, Any]: ...

    def restore(self, state: dict[str, Any]) -> None: ...


class Keeper:
    """Every process calls each method, and the main one writes."""

    def __init__(
        self,
        out: Path,
        stepper: Stepper,
        model_config: Mapping[str, Any],
        model_files: Mapping[str, str],
        keep: int,
    ) -> None:
        self.out = out
        self.group = stepper.group
        self.model = stepper.placed.model
        self.optimizer = stepper.optimizer
        self.average = stepper.average
        self.model_config = model_config
        self.model_files = model_files
        self.writer = CheckpointWriter(out, keep)
        self.saved_step = 0
        self.saved_at = time.monotonic()
        self._best: Tensors = {}
        # Attention masks are built with infinities.
        self._may_be_infinite = {
            name for name, buffer in self.model.named_buffers() if not buffer.isfinite().all()
        }

    def restore(self, parts: Mapping[str, Stateful]) -> int:
        """Load the newest whole checkpoint, if there is one. Returns its step."""
        path = self.group.on_main(lambda: newest_whole(self.out))
        if path is not None:
            state, tensors = read_checkpoint(path)
            if self.average is not None:
                restore_weights(self.model, tensors["average"])
                self.average.reset()
            restore_weights(self.model, tensors["model"])
            unpack_optimizer(self.optimizer, self.model, state["optimizer"], tensors["optimizer"])
            for name, part in parts.items():
                part.restore(state[name])
            self._best = host_copies(tensors["best"], self.group.is_main)
            self.saved_step = state["step"]
        # A best/ from after the checkpoint belongs to steps that may now turn out otherwise.
        if self._best:
            self._write_model("best", self._best)
        return self.saved_step

    def save(self, step: int, parts: Mapping[str, Stateful]) -> None:
        """Take a snapshot now, and write it while training goes on."""
        if step == self.saved_step:
            return
        self.writer.wait()  # So that the host never holds two snapshots.
        packed, optimizer_tensors = pack_optimizer(self.optimizer, self.model)
        tensors = {
            "model": self._weights(),
            "optimizer": host_copies(optimizer_tensors, self.group.is_main),
            "best": self._best,
        }
        if self.average is not None:
            with self.average.applied():
                tensors["average"] = self._weights()
        state = {name: part.state() for name, part in parts.items()}
        if self.group.is_main:
            self.writer.start(
                step, Checkpoint({"step": step, "optimizer": packed, **state}, tensors)
            )
        self.saved_step, self.saved_at = step, time.monotonic()

    def keep_as_best(self) -> None:
        self._best = self._weights()
        self._write_model("best", self._best)

    def keep_as_last(self) -> None:
        self._write_model("last", self._weights())

    def _weights(self) -> Tensors:
        weights = copy_weights(self.model, self.group.is_main)
        spoilt = [
            name
            for name, tensor in weights.items()
            if name not in self._may_be_infinite and not tensor.isfinite().all()
        ]
        if spoilt:
            raise RunError(
                f"These weights are no longer finite, so nothing was saved: {listing(spoilt)}. "
                "Try a lower --lr."
            )
        return weights

    def _write_model(self, name: str, weights: Tensors) -> None:
        if self.group.is_main:
            write_model_folder(self.out / name, weights, self.model_config, self.model_files)
