"""Checkpoints on disk: written in the background, committed by rename, verified before use."""

import errno
import hashlib
import json
import logging
import re
import shutil
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from safetensors.torch import load_file

from foveal.engine.snapshot import Tensors
from foveal.errors import InputError
from foveal.files import require_format, sync
from foveal.model_folder import write_tensors

log = logging.getLogger(__name__)

FORMAT = 1
_STATE = "state.json"
_CHECKSUMS = "SHA256SUMS"
_NAME = re.compile(r"step-\d{8,}")


class Checkpoint(NamedTuple):
    state: dict[str, Any]
    tensors: dict[str, Tensors]
    """Each entry is one safetensors file."""


def list_checkpoints(run: Path) -> list[Path]:
    """Oldest first."""
    found = [path for path in (run / "checkpoints").glob("step-*") if _NAME.fullmatch(path.name)]
    return sorted(found, key=lambda path: (len(path.name), path.name))


def newest_whole(run: Path) -> Path | None:
    """The checkpoint to resume from. Damaged ones after it are named and set aside."""
    damaged: dict[Path, str] = {}
    for path in reversed(list_checkpoints(run)):
        if damage := _find_damage(path):
            damaged[path] = damage
            continue
        for other, damage in damaged.items():
            log.warning(f"{other} is damaged ({damage}), so the run goes on from {path.name}.")
            aside = other.with_name(f"damaged-{other.name}")
            shutil.rmtree(aside, ignore_errors=True)
            other.rename(aside)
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
    return Checkpoint(
        state, {part: load_file(path / f"{part}.safetensors") for part in state["parts"]}
    )


class CheckpointWriter:
    """Writes one checkpoint at a time, beside the training."""

    def __init__(self, run: Path, keep: int) -> None:
        self._run = run
        self._keep = keep
        self._writing: Future[None] | None = None

    def start(self, step: int, checkpoint: Checkpoint) -> None:
        self.wait()
        state = {"format": FORMAT, "parts": list(checkpoint.tensors), **checkpoint.state}
        thread = ThreadPoolExecutor(1, "foveal-checkpoint")
        self._writing = thread.submit(self._write, step, json.dumps(state), checkpoint.tensors)
        thread.shutdown(wait=False)

    def check(self) -> None:
        """Raise the error of a write that has failed."""
        if self._writing is not None and self._writing.done():
            self.wait()

    def wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing is not None:
            writing.result()

    def _write(self, step: int, state: str, tensors: dict[str, Tensors]) -> None:
        folder = self._run / "checkpoints"
        scratch = folder / ".partial"
        shutil.rmtree(scratch, ignore_errors=True)
        try:
            scratch.mkdir(parents=True)
            (scratch / _STATE).write_text(state, encoding="ascii")
            for part, named in tensors.items():
                write_tensors(scratch / f"{part}.safetensors", named)
            lines = [f"{_sha256(path)}  {path.name}\n" for path in sorted(scratch.iterdir())]
            (scratch / _CHECKSUMS).write_text("".join(lines), encoding="ascii", newline="\n")
            for path in (*scratch.iterdir(), scratch):
                sync(path)
            scratch.rename(folder / f"step-{step:08d}")
            sync(folder)
            for old in list_checkpoints(self._run)[: -self._keep]:
                # Renamed first, so that a kill cannot leave half a checkpoint under its name.
                shutil.rmtree(old.rename(scratch))
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


def _find_damage(path: Path) -> str | None:
    try:
        words = (path / _CHECKSUMS).read_text(encoding="ascii").split()
        checksums = dict(zip(words[1::2], words[::2], strict=False))
        if checksums.get(_STATE) != _sha256(path / _STATE):
            return f"{_STATE} does not match its checksum"
        for part in json.loads((path / _STATE).read_bytes())["parts"]:
            name = f"{part}.safetensors"
            if checksums.get(name) != _sha256(path / name):
                return f"{name} does not match its checksum"
    except FileNotFoundError as error:
        return f"{Path(error.filename).name} is missing"
    except OSError as error:
        if error.errno != errno.EIO:
            raise
        return "the disk cannot read it"
    except UnicodeDecodeError:
        return f"{_CHECKSUMS} is garbled"
    return None


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
