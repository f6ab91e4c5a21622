"""metrics.jsonl: the steps' figures, averaged into lines."""

import logging
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, TextIO

from foveal.files import to_json

log = logging.getLogger(__name__)


@dataclass
class Means:
    totals: dict[str, float] = field(default_factory=dict)
    counts: dict[str, int] = field(default_factory=dict)

    def add(self, figures: dict[str, float]) -> None:
        for name, value in figures.items():
            self.totals[name] = self.totals.get(name, 0.0) + value
            self.counts[name] = self.counts.get(name, 0) + 1

    def take(self) -> dict[str, float]:
        means = {name: total / self.counts[name] for name, total in self.totals.items()}
        self.totals, self.counts = {}, {}
        return means


class JsonlWriter:
    """A checkpoint records the file's length and the unfinished means.

    A resumed run cuts the file back to that length, so no step is doubled or missing.
    """

    def __init__(self, path: Path, is_main: bool) -> None:
        self.since_line = Means()
        self.since_epoch = Means()
        self._path = path
        self._is_main = is_main
        self._length = 0
        self._file: TextIO | None = None

    def add(self, figures: dict[str, float]) -> None:
        self.since_line.add(figures)
        self.since_epoch.add(figures)

    def open(self) -> None:
        if self._is_main:
            self._file = self._path.open("a", encoding="ascii", newline="\n", buffering=1)
            if self._file.tell() < self._length:
                log.warning(f"{self._path} has lost its last lines, so the curves have a gap.")
                self._length = self._path.read_bytes().rfind(b"\n") + 1
            self._file.truncate(self._length)

    def write(self, line: dict[str, Any]) -> None:
        if self._file is not None:
            self._length += self._file.write(to_json(line) + "\n")

    def close(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            file.close()

    def state(self) -> dict[str, Any]:
        if self._file is not None:
            os.fsync(self._file.fileno())
        return {
            "length": self._length,
            "since_line": asdict(self.since_line),
            "since_epoch": asdict(self.since_epoch),
        }

    def restore(self, state: dict[str, Any]) -> None:
        self._length = state["length"]
        self.since_line = Means(**state["since_line"])
        self.since_epoch = Means(**state["since_epoch"])
