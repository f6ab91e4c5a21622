"""Keeps `--out` from replacing a file that belongs to the data or to a run."""

import logging
import os
import re
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from foveal.config.recipe_files import read_recipe
from foveal.config.run_folder import RECIPE, RUN_FILES, SWEEP, SWEEP_TABLE
from foveal.data.exclusions import may_be_edited
from foveal.data.survey.survey import lists_suspects
from foveal.data.tables.catalog import is_named_for_labels
from foveal.data.tables.columns import Columns
from foveal.data.tables.read import is_table, read_table
from foveal.errors import InputError

log = logging.getLogger(__name__)

# How foveal's own predictions, embeddings, reports and exports begin.
_OWN_OUTPUT = re.compile(
    rb'^path,[^\n]*,error[,\r]|^\{"path": [^\n]*, "error": |^PK.{28}paths\.npy'
    rb'|^\[\r?\n\{"image_id": [^\n]*, "file_name": '
    rb"|^<!doctype html>.* foveal</title>|^\x08.\x12\x06foveal|^PK.{28}foveal/",
    re.DOTALL,
)


@contextmanager
def guarding(
    out: Path, overwrite: bool, sources: Sequence[str | Path], inputs: Sequence[str] = ()
) -> Iterator[None]:
    """Refuse `out` before the work inside begins, or say afterwards that it was replaced.

    Args:
        sources: The models or runs that the command reads. Their data is protected too.
        inputs: The files and folders that it reads besides.
    """
    target = _real(out)
    existed = target.is_file()
    if not overwrite and (owner := _owner(target, sources, inputs)):
        raise InputError(f"{out} {owner}. Choose another --out, or add --overwrite.")
    yield
    if existed:
        log.warning(f"The earlier {out} was replaced.")


def _owner(target: Path, sources: Sequence[str | Path], inputs: Sequence[str]) -> str | None:
    if target.name in RUN_FILES and (target.parent / RECIPE).is_file():
        return "is one of a run's own files"
    if target.name in (SWEEP, SWEEP_TABLE) and (target.parent / SWEEP).is_file():
        return "is one of a sweep's own files"
    if not target.is_file():
        return None
    if any(path.is_file() and target.samefile(path) for path in map(_real, inputs)):
        return "is one of the inputs"
    if lists_suspects(target):
        return "lists suspects, and may have been edited" if may_be_edited(target) else None
    data = [*map(_real, inputs), *(path for source in sources for path in _data_of(source))]
    # Predictions that the user has corrected may have become the labels.
    is_inside = any(map(target.is_relative_to, data))
    is_labels = target in data or (is_inside and is_table(target) and is_named_for_labels(target))
    if not is_labels and _is_own_output(target):
        return None
    return "is part of a data set" if is_inside or _holds_samples(target) else None


def _data_of(source: str | Path) -> Iterator[Path]:
    """The data of the run that this folder or weights file belongs to."""
    path = _real(source)
    for run in (path, *path.parents[:2]):
        with suppress(InputError):
            stored = read_recipe(run / RECIPE)
            yield from (_real(stored[name]) for name in ("data", "val_data") if name in stored)


def _is_own_output(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return _OWN_OUTPUT.search(file.read(4096)) is not None
    return False


def _holds_samples(path: Path) -> bool:
    """Whether it is a table of images or a file of arrays, wherever it lies."""
    if not is_table(path):
        return path.suffix.lower() == ".npz" and zipfile.is_zipfile(path)
    with suppress(InputError):
        return any(not row.fault for row in read_table(path, Columns(("image",), (), {})))
    return False


def _real(path: str | Path) -> Path:
    return Path(os.path.realpath(Path(path).expanduser()))
