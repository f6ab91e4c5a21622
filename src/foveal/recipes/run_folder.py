"""A run folder's lock, and the record that decides whether a command may continue the run."""

import errno
import hashlib
import itertools
import json
import logging
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

from foveal.errors import InputError, listing
from foveal.files import read_json, write_json, write_text
from foveal.recipes.fields import Fields, overlay
from foveal.recipes.files import read_recipe, to_toml
from foveal.recipes.schema import FolderConfig

log = logging.getLogger(__name__)

RECIPE, FINGERPRINT, SUMMARY = "recipe.toml", "data.json", "summary.json"
REPORT, FINDINGS = "report.html", "findings.json"
_OUTPUTS = ("checkpoints", "best", "last", "metrics.jsonl", SUMMARY, REPORT, FINDINGS)

# Fields, and sections, that say how to compute a run and not which run it is.
_FREE = (
    *FolderConfig.model_fields,
    *("data", "val_data", "device", "devices", "workers", "micro_batch", "cache"),
    *("parallel.strategy", "parallel.timeout", "parallel.unused_parameters"),
    *("activation_checkpointing", "guard", "log_every", "track", "ema.on_cpu"),
    *("save_every", "save_minutes", "keep_checkpoints", "time_limit"),
)
_LENGTHS = ("epochs", "steps")


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock: BinaryIO | None = None

    @property
    def holds_run(self) -> bool:
        return (self.path / FINGERPRINT).is_file() and (self.path / RECIPE).is_file()

    def claim(self, given: Fields) -> Fields | None:
        """Lock the run that is here and return its settings; None if a new one may go here."""
        if self.holds_run:
            self._take_lock()
            stored = read_recipe(self.path / RECIPE)
            says_it_all = "data" in given or "data" not in stored
            return None if says_it_all and self._failed_at_once() else stored
        # The fingerprint is written first, so with it the rest is a start that was cut short.
        ours = (self.path / FINGERPRINT).exists() and (self.path / ".lock").exists()
        names = _OUTPUTS if ours else (*_OUTPUTS, RECIPE, FINGERPRINT)
        if taken := [name for name in names if (self.path / name).exists()]:
            raise InputError(
                f"{self.path} is not a run, but holds {listing(taken)}, which a run would "
                "overwrite. Choose another --out."
            )
        return None

    def begin(self, fields: Fields, fingerprint: dict[str, Any]) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(
                f"{self.path} cannot be made: {error.strerror}. Choose another --out."
            ) from error
        if self._lock is None:
            self._take_lock()
            if self.holds_run:
                raise InputError(f"Another run has just begun in {self.path}.")
        write_json(self.path / FINGERPRINT, fingerprint)
        self.store(fields)
        (self.path / SUMMARY).unlink(missing_ok=True)

    def store(self, fields: Fields) -> None:
        write_text(self.path / RECIPE, to_toml(without_folder_fields(fields)))

    def require_same_data(self, fingerprint: dict[str, Any], cure: str) -> None:
        stored = read_json(self.path / FINGERPRINT)
        changes = [
            f"  {split}: {_data_change(stored.get(split, {}), fingerprint.get(split, {}))}"
            for split in sorted(fingerprint.keys() | (stored.keys() & {"train", "val"}))
            if stored.get(split) != fingerprint.get(split)
        ]
        if changes:
            raise InputError("\n".join([f"The data of {self.path} has changed:", *changes, cure]))

    def status(self) -> str | None:
        summary = self.path / SUMMARY
        return read_json(summary).get("status") if summary.exists() else None

    def close(self) -> None:
        if self._lock is not None:
            self._lock.close()

    def _failed_at_once(self) -> bool:
        """Such a run has nothing to lose, and should not block the corrected command."""
        has_weights = any(self.path.glob("**/*.safetensors"))
        return not has_weights and self.status() == "failed"

    def _take_lock(self) -> None:
        """The system drops the lock when its process dies, and loader workers don't inherit it."""
        try:
            self._lock = (self.path / ".lock").open("ab")
        except OSError as error:
            raise InputError(f"{self.path} cannot be written to: {error.strerror}.") from error
        try:
            if sys.platform == "win32":
                import msvcrt

                msvcrt.locking(self._lock.fileno(), msvcrt.LK_NBLCK, 1)
            else:
                import fcntl

                fcntl.lockf(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):
                raise InputError(
                    f"{self.path} is in use by a live run. Stop it, or choose another --out."
                ) from error
            log.warning(
                f"{self.path} cannot be locked ({error.strerror}); start no second run in it."
            )


def without_folder_fields(fields: Fields) -> Fields:
    return {name: value for name, value in fields.items() if name not in FolderConfig.model_fields}


def continued(path: Path, stored: Fields, given: Fields) -> Fields:
    """The stored settings with the given ones on top, unless that would make it another run."""
    merged = overlay(stored, given)
    may_extend = _LENGTHS if given.get("extend") else ()
    changed = [
        name
        for name in given
        if merged[name] != stored.get(name) and not _is_free(name) and name not in may_extend
    ]
    if changed:
        lines = [f"  {name}: {stored.get(name, 'not set')} -> {merged[name]}" for name in changed]
        cure = "To train on for longer, add --extend. " if set(changed) <= set(_LENGTHS) else ""
        cure += "To start a new run, choose another --out."
        raise InputError("\n".join([f"{path} holds a run with other settings:", *lines, cure]))
    return merged


def default_folder(words: list[str], given: Fields, has_our_data: Callable[[Path], bool]) -> Path:
    """runs/<words>-<hash of the recipe>, or that recipe's earlier run on the same data."""
    identity = {name: value for name, value in given.items() if not _is_free(name)}
    code = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:6]
    runs = Path("runs")
    for path in sorted(runs.glob(f"*{code}")):
        if RunFolder(path).holds_run and has_our_data(path):
            return path
    stem = re.sub(r"[^\w.-]+", "-", "-".join(words)).strip("-.")
    names = (f"{stem}-{code}" if n == 1 else f"{stem}-{n}-{code}" for n in itertools.count(1))
    return next(runs / name for name in names if not RunFolder(runs / name).holds_run)


def _is_free(name: str) -> bool:
    return name in _FREE or name.partition(".")[0] in _FREE


def _data_change(old: dict[str, Any], new: dict[str, Any]) -> str:
    before, after = old.get("classes", {}), new.get("classes", {})
    classes = [
        f"{name} {before.get(name, 0)} -> {after.get(name, 0)}"
        for name in sorted(before.keys() | after.keys())
        if before.get(name) != after.get(name)
    ]
    if not classes and old.get("count") == new.get("count"):
        return "the same size as before, but other names or contents"
    counts = f"{old.get('count', 0)} -> {new.get('count', 0)} samples"
    return f"{counts} ({listing(classes)})" if classes else counts
