"""Checkpoints on disk: written in the background, committed by rename, verified before use."""

import errno
import hashlib
import json
import logging
import re
import shutil
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from safetensors.torch import load_file

from foveal.engine.snapshot import Tensors
from foveal.errors import InputError
from foveal.files import rename, require_format, sync, to_json
from foveal.model_folder import CONFIG, FROZEN, FROZEN_BESIDE, FrozenWeights
from foveal.tensor_files import write_safetensors

log = logging.getLogger(__name__)

FORMAT = 2
"""The newest format that can be read. Only checkpoints with frozen weights are written in it."""
_STATE = "state.json"
_CHECKSUMS = "SHA256SUMS"
_NAME = re.compile(r"step-\d{8,}")


class Checkpoint(NamedTuple):
    state: dict[str, Any]
    tensors: dict[str, Tensors]
    """Each entry is one safetensors file."""
    frozen: FrozenWeights | None = None
    """The frozen weights, which those files leave out."""


def list_checkpoints(run: Path) -> list[Path]:
    """Return the run's checkpoint folders, oldest first."""
    found = [path for path in (run / "checkpoints").glob("step-*") if _NAME.fullmatch(path.name)]
    return sorted(found, key=lambda path: (len(path.name), path.name))


def newest_intact(run: Path) -> Path | None:
    """Return the checkpoint to resume from. Newer, damaged ones are logged and renamed."""
    damaged: dict[Path, str] = {}
    for path in reversed(list_checkpoints(run)):
        if damage := _find_damage(path):
            damaged[path] = damage
            continue
        for other, damage in damaged.items():
            log.warning(f"{other} is damaged ({damage}), so the run goes on from {path.name}.")
            _set_aside(other, "damaged")
        return path
    if damaged:
        details = "; ".join(f"{path.name}: {damage}" for path, damage in damaged.items())
        raise InputError(
            f"Every checkpoint of {run} is damaged ({details}). Restore one, or delete "
            f"{run / 'checkpoints'} to train from the start."
        )
    return None


def read_checkpoint(path: Path) -> Checkpoint:
    state = json.loads((path / _STATE).read_bytes())
    require_format(path, state["format"], FORMAT)
    tensors = {part: load_file(path / f"{part}.safetensors") for part in state["parts"]}
    frozen = tensors.pop("frozen", None)
    return Checkpoint(state, tensors, None if frozen is None else FrozenWeights(frozen))


class CheckpointWriter:
    """Writes one checkpoint at a time, in a background thread."""

    def __init__(self, run: Path, keep: int, check_lock: Callable[[], None]) -> None:
        self._run = run
        self._keep = keep
        self._check_lock = check_lock
        self._writing: Future[None] | None = None

    def start(
        self, checkpoint: Checkpoint, config: Mapping[str, Any], files: Mapping[str, str]
    ) -> None:
        """Begin writing, with the model's config.json entries and its other files."""
        self.wait()
        version, parts = 1, list(checkpoint.tensors)
        if checkpoint.frozen is not None:
            version, parts = 2, [*parts, "frozen"]
        texts = {
            _STATE: json.dumps({"format": version, "parts": parts, **checkpoint.state}),
            # With these, resuming needs neither the hub nor the original weights file.
            CONFIG: to_json({"format": version, **config}, indent=2),
            **files,
        }
        thread = ThreadPoolExecutor(1, "foveal-checkpoint")
        self._writing = thread.submit(self._write, checkpoint.state["step"], texts, checkpoint)
        thread.shutdown(wait=False)

    def check(self) -> None:
        """Raise the error of a write that has failed."""
        if self._writing is not None and self._writing.done():
            self.wait()

    def wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing is not None:
            writing.result()

    def _write(self, step: int, texts: Mapping[str, str], checkpoint: Checkpoint) -> None:
        self._check_lock()
        folder = self._run / "checkpoints"
        scratch = folder / ".partial"
        shutil.rmtree(scratch, ignore_errors=True)
        try:
            scratch.mkdir(parents=True)
            for name, text in texts.items():
                (scratch / name).write_text(text, encoding="utf-8")
            for part, tensors in checkpoint.tensors.items():
                metadata = FROZEN_BESIDE if checkpoint.frozen and part != "optimizer" else None
                write_safetensors(scratch / f"{part}.safetensors", tensors, metadata)
            if checkpoint.frozen is not None:
                checkpoint.frozen.write(scratch / FROZEN)
            lines = [f"{_sha256(path)}  {path.name}\n" for path in sorted(scratch.iterdir())]
            (scratch / _CHECKSUMS).write_text("".join(lines), encoding="ascii", newline="\n")
            for path in (*scratch.iterdir(), scratch):
                sync(path)
            self._check_lock()
            rename(scratch, folder / f"step-{step:08d}")
            sync(folder)
        except OSError:
            self._check_lock()  # If the folder is now another run's, so is the scratch folder.
            shutil.rmtree(scratch, ignore_errors=True)
            raise
        self._prune()

    def _prune(self) -> None:
        """Delete old checkpoints. Those that cannot be deleted are retried after the next save."""
        for old in list_checkpoints(self._run)[: -self._keep]:
            # Renamed first, so that a kill cannot leave half a checkpoint under its name.
            with suppress(OSError):
                _set_aside(old, "old")
        for old in (self._run / "checkpoints").glob("old-step-*"):
            with suppress(OSError, UnicodeDecodeError):
                _delete(old)


def _set_aside(path: Path, why: str) -> None:
    names = (f"{why}-{path.name}{f'-{n}' * (n > 1)}" for n in count(1))
    rename(path, next(aside for aside in map(path.with_name, names) if not aside.exists()))


def _delete(path: Path) -> None:
    """Delete the files in the checkpoint's checksum list, and the folder if nothing is left."""
    if path.is_symlink():
        return
    own = _read_checksums(path)
    for file in [*(file for file in path.iterdir() if file.name in own), path / _CHECKSUMS]:
        file.unlink()
    path.rmdir()


def _read_checksums(path: Path) -> dict[str, str]:
    words = (path / _CHECKSUMS).read_text(encoding="ascii").split()
    return dict(zip(words[1::2], words[::2], strict=False))


def _find_damage(path: Path) -> str | None:
    try:
        checksums = _read_checksums(path)
        if checksums.get(_STATE) != _sha256(path / _STATE):
            return f"{_STATE} does not match its checksum"
        parts = json.loads((path / _STATE).read_bytes())["parts"]
        for name in sorted({*checksums, *(f"{part}.safetensors" for part in parts)}):
            if checksums.get(name) != _sha256(path / name):
                return f"{name} does not match its checksum"
    except FileNotFoundError as error:
        return f"{Path(error.filename).name} is missing"
    except OSError as error:
        if error.errno != errno.EIO:
            raise
        return "the disk cannot read it"
    except ValueError:
        return f"{_CHECKSUMS} is garbled"
    return None


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
