"""A run folder's lock, and the record that decides whether a command may continue the run."""

import errno
import hashlib
import itertools
import json
import logging
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

from foveal.config.fields import Fields, overlay
from foveal.config.recipe import FolderConfig
from foveal.config.recipe_files import read_recipe, to_toml
from foveal.errors import InputError, RunError, listing
from foveal.files import read_json, write_json, write_text

log = logging.getLogger(__name__)

RECIPE, FINGERPRINT, SUMMARY = "recipe.toml", "data.json", "summary.json"
REPORT, FINDINGS, HARDWARE = "report.html", "findings.json", "hardware.json"
SEARCH, TRIALS = "search.json", "trials"
SWEEP, SWEEP_TABLE = "sweep.json", "sweep.csv"
REVIEW, AUDIT, SUSPECTS = "review.json", "audit.json", "suspects.csv"
_OUTPUTS = (
    *("checkpoints", "best", "last", "metrics.jsonl", SUMMARY, REPORT, FINDINGS, HARDWARE),
    *(REVIEW, AUDIT, SUSPECTS),
)
RUN_FILES = (*_OUTPUTS, RECIPE, FINGERPRINT, SEARCH)

# Fields, and sections, that say how to compute a run and not which run it is.
_FREE = (
    *FolderConfig.model_fields,
    *("data", "val_data", "device", "devices", "workers", "micro_batch", "cache"),
    *("parallel.strategy", "parallel.timeout", "parallel.unused_parameters"),
    *("activation_checkpointing", "guard", "log_every", "track", "ema.on_cpu"),
    *("save_every", "save_minutes", "keep_checkpoints", "time_limit"),
)
_LENGTHS = ("epochs", "steps")
# It changes the result, so it is part of a default folder's name, but other hardware may need it.
_FREE_ON_RESUME = ("precision",)


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock: BinaryIO | None = None
        self._can_check_lock = False

    @property
    def holds_run(self) -> bool:
        return (self.path / FINGERPRINT).is_file() and (self.path / RECIPE).is_file()

    def require_run(self) -> None:
        if (self.path / SWEEP).is_file():
            raise InputError(
                f"{self.path} holds a sweep. Give its command again, or name one of its runs."
            )
        if not (self.path / RECIPE).is_file():
            raise InputError(
                f"{self.path} is not a run folder: it has no {RECIPE}. Start one with foveal train."
            )
        if not self.holds_run:
            raise InputError(
                f"{self.path} has no {FINGERPRINT}, so its data cannot be verified. Restore that "
                f"file, or start a new run from --weights {self.path}, with another --out."
            )

    def claim(self, given: Fields) -> Fields | None:
        """Lock the run that is here and return its settings; None if a new one may go here."""
        if self.holds_run:
            self._take_lock()
            stored = read_recipe(self.path / RECIPE)
            says_it_all = "data" in given or "data" not in stored
            return None if says_it_all and self._failed_at_once() else stored
        if (self.path / SWEEP).is_file():
            raise InputError(f"{self.path} holds a sweep, not a run. Choose another --out.")
        # The fingerprint is written first, so with it the rest is a start that was cut short.
        ours = (self.path / FINGERPRINT).exists() and (self.path / ".lock").exists()
        names = _OUTPUTS if ours else RUN_FILES
        if taken := [name for name in names if (self.path / name).exists()]:
            raise InputError(
                f"{self.path} is not a run, but holds {listing(taken)}, which a run would "
                "overwrite. Choose another --out."
            )
        return None

    def lock(self) -> None:
        """Make the folder if it is new, and lock it."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(
                f"{self.path} cannot be made: {error.strerror}. Choose another --out."
            ) from error
        if self._lock is None:
            self._take_lock()

    def begin(self, fields: Fields, fingerprint: dict[str, Any], automatic: list[str]) -> None:
        if self._lock is None:
            self.lock()
            if self.holds_run:
                raise InputError(f"Another run has just begun in {self.path}.")
        self.check_lock()
        write_json(self.path / FINGERPRINT, fingerprint)
        self.store(fields)
        write_json(self.path / HARDWARE, {"automatic": automatic})
        for name in (SUMMARY, REVIEW):
            (self.path / name).unlink(missing_ok=True)

    def store(self, fields: Fields) -> None:
        self.check_lock()
        write_text(self.path / RECIPE, to_toml(fields))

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
        return self.summary().get("status")

    def summary(self) -> dict[str, Any]:
        """Empty if there is none, or if it is damaged: the next ending writes it again."""
        try:
            return read_json(self.path / SUMMARY)
        except InputError:
            return {}

    def check_lock(self) -> None:
        """Raise if the locked folder has been deleted or moved, as another run may be there now."""
        if self._can_check_lock and not self._is_lock_in_place():
            raise RunError(
                f"{self.path} was deleted or moved while this run was using it. The run stops "
                "without saving, so that it overwrites nothing that is there now."
            )

    def close(self) -> None:
        if self._lock is not None:
            self._lock.close()

    def _failed_at_once(self) -> bool:
        """Such a run has nothing to lose, and should not block the corrected command."""
        has_weights = any(self.path.glob("**/*.safetensors"))
        has_checkpoint = any(self.path.glob("checkpoints/*step-*"))
        is_untrained = self.summary().get("best_step") == 0 and not has_checkpoint
        return (is_untrained or not has_weights) and self.status() == "failed"

    def _is_lock_in_place(self) -> bool:
        assert self._lock is not None
        try:
            # The file is not opened again, since closing it would release the lock.
            return os.path.samestat(os.fstat(self._lock.fileno()), (self.path / ".lock").stat())
        except OSError as error:
            return error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ESTALE)

    def _take_lock(self) -> None:
        """The system drops the lock when its process dies, and loader workers don't inherit it."""
        try:
            self._lock = (self.path / ".lock").open("ab")
        except OSError as error:
            raise InputError(f"{self.path} cannot be written to: {error.strerror}.") from error
        # Some network file systems give a file no lasting identity.
        self._can_check_lock = self._is_lock_in_place()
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


def continued(path: Path, stored: Fields, given: Fields) -> Fields:
    """The stored settings with the given ones on top, unless that would make it another run."""
    merged = overlay(stored, given)
    may_change = _FREE_ON_RESUME + (_LENGTHS if given.get("extend") else ())
    changed = [
        name
        for name in given
        if merged[name] != stored.get(name) and not is_free(name) and name not in may_change
    ]
    if changed:
        lines = [f"  {name}: {stored.get(name, 'not set')} -> {merged[name]}" for name in changed]
        cure = "To train it for longer, add --extend. " if set(changed) <= set(_LENGTHS) else ""
        cure += "To start a new run, choose another --out."
        raise InputError("\n".join([f"{path} holds a run with other settings:", *lines, cure]))
    return merged


def default_folder(words: list[str], given: Fields, has_our_data: Callable[[Path], bool]) -> Path:
    """runs/<words>-<hash of the recipe>, or that recipe's earlier run on the same data."""
    identity = {name: value for name, value in given.items() if not is_free(name)}
    code = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:6]
    runs = Path("runs")
    for path in sorted(runs.glob(f"*{code}")):
        if _is_taken(path) and has_our_data(path):
            return path
    stem = re.sub(r"[^\w.-]+", "-", "-".join(words)).strip("-.")
    names = (f"{stem}-{code}" if n == 1 else f"{stem}-{n}-{code}" for n in itertools.count(1))
    return next(runs / name for name in names if not _is_taken(runs / name))


def _is_taken(path: Path) -> bool:
    """A search holds no run until its first trial has ended."""
    return RunFolder(path).holds_run or (path / SEARCH).is_file()


def is_free(name: str) -> bool:
    """Whether the field says how to compute a run, and not which run it is."""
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
