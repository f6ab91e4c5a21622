"""Fails a run that has too many non-finite steps or unreadable samples."""

import logging
from typing import Any

from foveal.data.loading.dataset import BatchDataset
from foveal.engine.config import GuardConfig
from foveal.errors import RunError, counted, listing

log = logging.getLogger(__name__)


class Guard:
    def __init__(self, config: GuardConfig, source: BatchDataset) -> None:
        self.config = config
        self.source = source
        self.skips_in_a_row = 0
        self.skipped_steps = 0
        self.unreadable: dict[int, str] = {}

    def record_skipped(self, step: int, cause: str, samples: list[str]) -> None:
        self.skips_in_a_row += 1
        self.skipped_steps += 1
        event = f"Step {step:,} had a {cause}, on {listing(samples, 3)}"
        if self.config.non_finite == "stop":
            raise RunError(f"{event}. metrics.jsonl lists them all.")
        log.warning(f"{event}. It was skipped.")
        if self.skips_in_a_row >= self.config.max_skips:
            raise RunError(
                f"{counted(self.skips_in_a_row, 'step')} in a row had a non-finite loss or "
                f"gradient, up to step {step:,}. Try a lower --lr, or --clip 1."
            )

    def record_unreadable(self, reasons: dict[int, str]) -> None:
        for index, reason in reasons.items():
            if index not in self.unreadable:
                name = self.source.name(index)
                log.warning(f"{name} cannot be read, so another takes its place: {reason}.")
                self.unreadable[index] = reason
        # One bad file never ends a run, however small the data.
        if len(self.unreadable) > max(1, self.config.max_unreadable * len(self.source)):
            raise RunError(
                f"{len(self.unreadable):,} of {len(self.source):,} training samples cannot be "
                f"read: {listing(map(self.source.name, self.unreadable))}. "
                "Fix them, or raise --guard.max-unreadable."
            )

    def state(self) -> dict[str, Any]:
        return {
            "skips_in_a_row": self.skips_in_a_row,
            "skipped_steps": self.skipped_steps,
            "unreadable": {str(index): reason for index, reason in self.unreadable.items()},
        }

    def restore(self, state: dict[str, Any]) -> None:
        self.skips_in_a_row = state["skips_in_a_row"]
        self.skipped_steps = state["skipped_steps"]
        self.unreadable = {int(index): reason for index, reason in state["unreadable"].items()}
