"""Commands to paste into a shell. Each function gives none where no command would do."""

import shlex
import subprocess
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from foveal.data.config import DataConfig
from foveal.reporting.history import is_figure
from foveal.reporting.record import Record
from foveal.reporting.text import printable

_CACHE_GIB = 10


def resume(run: Record) -> list[str]:
    return _command(run, "resume", run.folder)


def train_longer(run: Record) -> list[str]:
    epochs = run.settings.get("epochs")
    length = (
        ("--epochs", f"{2 * epochs:g}") if is_figure(epochs) else ("--steps", 2 * run.summary.steps)
    )
    return _command(run, "resume", run.folder, "--extend", *length)


def train_gently(run: Record) -> list[str]:
    rate = run.settings.get("lr")
    return _train_again(run, {"lr": f"{rate / 10:.3g}"}) if is_figure(rate) else []


def load_faster(run: Record) -> list[str]:
    """Turns the cache on, or doubles the workers where it is on already or is not supported."""
    workers = run.settings.get("workers")
    if run.settings.get("cache") or not (run.spec and "cache" in run.spec.uses):
        change = {"workers": max(2, 2 * workers) if is_figure(workers) else 2}
    else:
        change = {"cache": _CACHE_GIB}
    if run.summary.status == "finished":
        return _train_again(run, change)
    return _command(run, "resume", run.folder, *_flags(change))


def fine_tune(run: Record) -> list[str]:
    # The same validation images, or the head would be scored on some that it was trained on.
    data = _settings(
        run, "data", "val_data", "val_share", "folds", "fold", "val_by_group", "exclude"
    )
    data |= _settings(run, *_reading(run))
    # A fused probe is fine-tuned under its own heads.
    head = {} if run.settings.get("probe") == "fused" else {"probe": "none"}
    start = {**_settings(run, "model"), "weights": run.folder, **head}
    return _command(run, "train", *_flags(data | start))


def check_data(run: Record) -> list[str]:
    options = [*_flags(_settings(run, *_reading(run)))]
    places = _settings(run, "data", "val_data").values()
    return [line for data in places for line in _command(run, "check", data, *options)]


def check_deeply(run: Record) -> list[str]:
    options = _flags(_settings(run, *_reading(run)))
    return _command(run, "check", run.settings.get("data"), *options, "--deep")


def train_without_suspects(run: Record) -> list[str]:
    # A second --exclude would bring back the images that the first left out.
    return [] if run.settings.get("exclude") else _train_again(run, {"exclude": run.suspects})


def _reading(run: Record) -> list[str]:
    """The names of the fields that say how the run's data is read."""
    own = run.spec.data_config.model_fields if run.spec and run.spec.data_config else ()
    return [
        "task",
        *DataConfig.model_fields,
        *(f"{run.settings.get('task')}.{name}" for name in own),
    ]


def _train_again(run: Record, change: Mapping[str, Any]) -> list[str]:
    return _command(run, "train", run.folder / "recipe.toml", *_flags(change))


def _settings(run: Record, *names: str) -> dict[str, Any]:
    return {n: run.settings[n] for n in names if run.settings.get(n) not in (None, "", [], {})}


def _flags(settings: Mapping[str, Any]) -> Iterator[str]:
    for name, value in settings.items():
        yield f"--{'no-' if value is False else ''}{name.replace('_', '-')}"
        if isinstance(value, dict):
            yield from (f"{key}={item}" for key, item in value.items())
        elif not isinstance(value, bool):
            yield from map(str, value if isinstance(value, list) else [value])


def _command(run: Record, *arguments: object) -> list[str]:
    join = subprocess.list2cmdline if sys.platform == "win32" else shlex.join
    line = join(["foveal", *map(str, arguments)])
    # Only its script can continue a Trainer's run, and a page cannot show control characters.
    return [line] if "data" in run.settings and printable(line) == line else []
