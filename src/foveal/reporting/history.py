"""metrics.jsonl, condensed as it is read, so that a report costs the same however long the run."""

import json
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeGuard

from foveal.errors import InputError
from foveal.spec import Metric

_PREFIXES = {"raw": "val_", "ema": "val_ema_"}
_MOST_POINTS = 300


def is_figure(value: object) -> TypeGuard[float]:
    """Tells whether a value is a number that can be summed and drawn. NaN is not."""
    return isinstance(value, (int, float)) and abs(value) < 1e100


class _Bucket(NamedTuple):
    epoch: float
    """That of its last value."""
    total: float
    size: int

    def joined(self, later: "_Bucket") -> "_Bucket":
        return _Bucket(later.epoch, self.total + later.total, self.size + later.size)


class Curve:
    """Keeps means of neighbouring values, which show a spike where skipping could lose it."""

    def __init__(self) -> None:
        self._buckets: list[_Bucket] = []
        self._size = 1

    def add(self, epoch: float, value: float) -> None:
        buckets, new = self._buckets, _Bucket(epoch, value, 1)
        if buckets and buckets[-1].size < self._size:
            buckets[-1] = buckets[-1].joined(new)
            return
        if len(buckets) == _MOST_POINTS:
            buckets[:] = map(_Bucket.joined, buckets[::2], buckets[1::2])
            self._size *= 2
        buckets.append(new)

    def points(self) -> list[tuple[float, float]]:
        return [(bucket.epoch, bucket.total / bucket.size) for bucket in self._buckets]


class Evaluation(NamedTuple):
    step: int
    weights: str
    metrics: dict[str, float]


class History:
    """Follows a run's metrics.jsonl. Each `update` reads only what was added since the last."""

    def __init__(self, path: Path, metrics: Sequence[Metric]) -> None:
        self.metrics = metrics
        self.step = 0
        self.best: Evaluation | None = None
        self.counts: set[float] = set()
        """The numbers of samples that evaluations have scored."""
        self._curves = defaultdict[str, Curve](Curve)
        names = ("loss", *(metric.key for metric in metrics))
        self._keys = {"loss", "lr", *(prefix + n for prefix in _PREFIXES.values() for n in names)}
        self._path = path
        self._offset = 0

    def curve(self, key: str) -> list[tuple[float, float]]:
        return self._curves[key].points()

    def update(self) -> None:
        try:
            with self._path.open("rb") as file:
                file.seek(self._offset)
                for text in file:
                    line = _parse(text)
                    if not line and not text.endswith(b"\n"):
                        break  # A live run is halfway through this line.
                    self._offset += len(text)
                    if 0 <= line.get("step", -1) < 2**63 and line.get("epoch", -1) >= 0:
                        self._add(line)
        except FileNotFoundError:
            pass
        except OSError as error:
            raise InputError(f"{self._path} cannot be read: {error.strerror}.") from error

    def _add(self, line: dict[str, float]) -> None:
        self.step = int(line["step"])
        for key in self._keys & line.keys():
            self._curves[key].add(line["epoch"], line[key])
        if "val_count" in line:
            self.counts.add(line["val_count"])
        for weights, prefix in _PREFIXES.items():
            if f"{prefix}loss" in line:
                found = Evaluation(self.step, weights, _metrics(line, prefix))
                if self.best is None or self._merit(found) > self._merit(self.best):
                    self.best = found

    def _merit(self, evaluation: Evaluation) -> tuple[float, ...]:
        """The count comes first, because a score on fewer samples does not compete."""
        values = evaluation.metrics
        scores = (
            values[m.key] * (1 if m.maximize else -1) for m in self.metrics if m.key in values
        )
        return values.get("count", 0), next(scores, 0), -values["loss"]


def figures_at(path: Path, step: int) -> dict[str, float]:
    """All that was logged at one step."""
    with path.open("rb") as file:
        lines = (line for line in map(_parse, file) if line.get("step") == step)
        return {key: value for line in lines for key, value in line.items()}


def _parse(text: bytes) -> dict[str, float]:
    """Returns the figures of a line, and none if it is damaged."""
    try:
        line: Any = json.loads(text)
    except (ValueError, RecursionError):
        return {}
    return {k: v for k, v in line.items() if is_figure(v)} if isinstance(line, dict) else {}


def _metrics(line: dict[str, float], prefix: str) -> dict[str, float]:
    own = {key.removeprefix(prefix): line[key] for key in line if key.startswith(prefix)}
    return {name: value for name, value in own.items() if not name.startswith("ema_")}
