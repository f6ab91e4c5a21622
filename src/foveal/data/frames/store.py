"""Keeps a frame as a table and files, which every task, process and later command can read."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from foveal.data.config import DataConfig
from foveal.data.disk_cache import frames_folder, write_atomically
from foveal.data.frames.frame import TAKES, frames_by_split, has_frames, refuse_stream
from foveal.data.frames.table import FrameTable
from foveal.data.progress import with_progress
from foveal.errors import InputError, as_path, wrong_type

log = logging.getLogger(__name__)


def path_of_data(name: str, data: object, fields: Mapping[str, Any]) -> str:
    """The path that an argument gives, or that of its stored frame. Equal frames have the same.

    Args:
        name: The argument's.
        fields: The settings that the data will be read by.
    """
    if not has_frames(data):
        return _path(name, data)
    table = _table(name, data, fields, is_one_split=name == "val_data")
    path = _write(table, frames_folder() / table.digest)
    log.info(f"The {table.kind} is stored as {path}")
    return path


@contextmanager
def path_to_score(data: object, fields: Mapping[str, Any]) -> Iterator[str]:
    """The same for data that no run will ask for again, so that nothing stays on the disk."""
    if not has_frames(data):
        yield _path("data", data)
        return
    table = _table("data", data, fields, is_one_split=True)
    with TemporaryDirectory(prefix="foveal-") as scratch:
        yield _write(table, Path(scratch, table.digest))


def _path(name: str, data: object) -> str:
    refuse_stream(name, data)
    if any(kind.__module__.startswith("torch.utils.data") for kind in type(data).__mro__):
        raise InputError(f"{wrong_type(name, data, TAKES)} foveal.Trainer takes a torch Dataset.")
    return as_path(name, data, TAKES)


def _table(name: str, data: object, fields: Mapping[str, Any], is_one_split: bool) -> FrameTable:
    config = DataConfig.parse({n: fields[n] for n in DataConfig.model_fields if n in fields})
    frames = frames_by_split(name, data)
    return FrameTable(frames, config.columns, bool(config.multi_label), is_one_split)


def _write(table: FrameTable, folder: Path) -> str:
    """Writes what is missing, a whole file at a time, so that processes may do so side by side."""
    path = folder / f"{table.kind.lower()}.jsonl"
    try:
        for each in {folder, *((folder / file).parent for file in table.files)}:
            each.mkdir(parents=True, exist_ok=True)
        missing = [file for file in table.files if not _size(folder / file)]
        for file, content in with_progress(table.contents(missing), "storing images", len(missing)):
            if content or not (folder / file).exists():
                write_atomically(folder / file, [content])
        if not path.is_file() or path.read_bytes() != table.text:
            write_atomically(path, [table.text])
    except OSError as error:
        cure = "FOVEAL_CACHE" if folder.parent == frames_folder() else "TMPDIR"
        raise InputError(
            f"The {table.kind} cannot be stored in {folder}: {error.strerror}. Set {cure} to "
            "another folder."
        ) from error
    return str(path)


def _size(path: Path) -> int:
    return path.stat().st_size if path.is_file() else 0
