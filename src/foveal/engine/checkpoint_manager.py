"""Saves and restores a run's checkpoints, and writes its best/ and last/ model folders."""

import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

from foveal.engine.checkpoints import Checkpoint, CheckpointWriter, newest_intact, read_checkpoint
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
from foveal.model_folder import WEIGHTS, FrozenWeights, is_intact, read_weights, write_model_folder


class Stateful(Protocol):
    """A component whose state is stored in state.json."""

    def state(self) -> dict[str, Any]: ...

    def restore(self, state: dict[str, Any]) -> None: ...


class CheckpointManager:
    """Gathers the training state. Every rank must call each method; only rank 0 writes."""

    def __init__(
        self,
        out: Path,
        stepper: Stepper,
        model_config: Mapping[str, Any],
        model_files: Mapping[str, str],
        frozen_prefix: str | None,
        keep: int,
        check_lock: Callable[[], None],
    ) -> None:
        self.out = out
        self.group = stepper.group
        self.model = stepper.strategy.model
        self.optimizer = stepper.optimizer
        self.ema = stepper.ema
        self.model_config = model_config
        self.model_files = model_files
        self.writer = CheckpointWriter(out, keep, check_lock)
        self.saved_step = 0
        self.saved_at = time.monotonic()
        self.check_lock = check_lock
        self._frozen_prefix = frozen_prefix
        self._best: Tensors = {}
        self._best_file: tuple[Path, os.stat_result] | None = None
        # Attention masks are built with infinities.
        self._may_be_infinite = {
            name for name, buffer in self.model.named_buffers() if not buffer.isfinite().all()
        }

    def restore(self, parts: Mapping[str, Stateful]) -> int:
        """Load the newest intact checkpoint, if there is one, and return its step."""
        path = self.group.on_main(lambda: newest_intact(self.out))
        if path is not None:
            state, tensors, frozen = read_checkpoint(path)
            for name in ("model", "average", "best"):
                if frozen is not None and tensors.get(name):
                    tensors[name] = frozen.tensors | tensors[name]
            if self.ema is not None:
                restore_weights(self.model, tensors["average"])
                self.ema.reset()
            restore_weights(self.model, tensors["model"])
            unpack_optimizer(self.optimizer, self.model, state["optimizer"], tensors["optimizer"])
            for name, part in parts.items():
                if name in state:  # A run that changes to fp16 has no loss scale yet.
                    part.restore(state[name])
            self._best = host_copies(tensors["best"], self.group.is_main)
            self.saved_step = state["step"]
        return self.saved_step

    def restore_best_folder(self) -> None:
        """Rewrite best/ from the checkpoint, because a newer one comes from steps now lost."""
        if self._best:
            self._write_best()

    def save(self, step: int, parts: Mapping[str, Stateful]) -> None:
        """Copy the state to the host now, and write it in the background."""
        if step == self.saved_step:
            return
        self.writer.wait()  # So that the host never holds two snapshots.
        packed, optimizer_tensors = pack_optimizer(self.optimizer, self.model)
        weights, frozen = self._split(self._weights())
        tensors = {
            "model": weights,
            "optimizer": host_copies(optimizer_tensors, self.group.is_main),
            "best": self._split(self._best)[0],
        }
        if self.ema is not None:
            with self.ema.applied():
                tensors["average"] = self._split(self._weights())[0]
        state = {name: part.state() for name, part in parts.items()}
        if self.group.is_main:
            checkpoint = Checkpoint({"step": step, "optimizer": packed, **state}, tensors, frozen)
            self.writer.start(checkpoint, self.model_config, self.model_files)
        self.saved_step, self.saved_at = step, time.monotonic()

    def save_best(self) -> None:
        self._best = self._weights()
        self._write_best()

    def save_last(self) -> None:
        self._write_model("last", *self._split(self._weights()))

    @contextmanager
    def best_applied(self) -> Iterator[None]:
        """Load the best weights into the model temporarily."""
        # Only rank 0 holds them. Writing them again would part best/ from the files linked to it.
        if not self.group.on_main(lambda: is_intact(self.out / "best")):
            self.group.on_main(self._write_best)
        current = copy_weights(self.model, is_main=True)
        restore_weights(self.model, read_weights(self.out / "best" / WEIGHTS))
        try:
            yield
        finally:
            restore_weights(self.model, current)

    def _split(self, weights: Tensors) -> tuple[Tensors, FrozenWeights | None]:
        if self._frozen_prefix is None:
            return weights, None
        frozen = {k: v for k, v in weights.items() if k.startswith(self._frozen_prefix)}
        trained = {k: v for k, v in weights.items() if k not in frozen}
        return trained, FrozenWeights(frozen, self._best_file)

    def _weights(self) -> Tensors:
        weights = copy_weights(self.model, self.group.is_main)
        non_finite = [
            name
            for name, tensor in weights.items()
            if name not in self._may_be_infinite and not tensor.isfinite().all()
        ]
        if non_finite:
            raise RunError(
                f"These weights are no longer finite, so nothing was saved: {listing(non_finite)}. "
                "Try a lower --lr."
            )
        return weights

    def _write_best(self) -> None:
        """Write best/ as one file, frozen weights included, because it is what gets deployed."""
        self._write_model("best", self._best, None)
        if self.group.is_main:
            path = self.out / "best" / WEIGHTS
            self._best_file = path, path.stat()

    def _write_model(self, name: str, weights: Tensors, frozen: FrozenWeights | None) -> None:
        if self.group.is_main:
            self.check_lock()
            write_model_folder(
                self.out / name, weights, self.model_config, self.model_files, frozen
            )
