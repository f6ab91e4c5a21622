"""CIFAR-10 and CIFAR-100 (Krizhevsky, 2009), in their Python and their binary batches."""

import pickle
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from foveal.data.layouts.reading import Rank, Reading
from foveal.data.layouts.shards import Shards, packed_readings
from foveal.data.problems import Problems
from foveal.data.samples import LabelledSamples
from foveal.data.stores.arrays import ImageArray
from foveal.data.survey.survey import Survey
from foveal.errors import InputError, first_line
from foveal.files import read_text

_BATCH = re.compile(r"(?:(?P<train>data_batch_\d+|train)|test_batch|test)(\.bin)?")
_NAME_FILES = ("batches.meta", "meta", "batches.meta.txt", "fine_label_names.txt")
_PIXELS = 3 * 32 * 32


def cifar_readings(survey: Survey) -> Iterator[Reading[LabelledSamples]]:
    for reading in packed_readings(
        survey, _find(survey), "CIFAR batches", Rank.FORMAT, _read_split
    ):
        folder = next(iter(reading.files)).parent
        reading.files |= {folder / name: "train" for name in _NAME_FILES}
        yield reading


def _find(survey: Survey) -> dict[Path, Shards]:
    sets: dict[Path, Shards] = {}
    for folder in () if survey.is_file else survey.tree.folders:
        if folder.parent is None or folder.name.lower().startswith("cifar"):
            place = survey.tree.path_of(folder)
            for match in filter(None, map(_BATCH.fullmatch, folder.files)):
                split = "train" if match["train"] else "test"
                sets.setdefault(place, {}).setdefault(split, []).append(place / match[0])
    return sets


def _read_split(split: str, batches: list[Path], _: Problems) -> dict[str, LabelledSamples]:
    try:
        return {split: _read(batches)}
    except InputError:
        raise
    except Exception as error:  # A damaged pickle raises nearly every kind.
        folder = batches[0].parent
        raise InputError(f"{folder} does not hold CIFAR's batches: {first_line(error)}.") from error


def _read(batches: list[Path]) -> LabelledSamples:
    rows, labels = (np.concatenate(parts) for parts in zip(*map(_batch, batches), strict=True))
    names = dict(enumerate(_class_names(batches[0].parent)))
    pixels = np.ascontiguousarray(rows.reshape(len(labels), 3, 32, 32).transpose(0, 2, 3, 1))
    images = ImageArray.of(str(batches[0].with_name(batches[0].name.partition("_")[0])), pixels)
    return LabelledSamples.named(
        images, [names.get(label, str(label)) for label in labels.tolist()]
    )


def _batch(path: Path) -> tuple[Any, Any]:
    if path.suffix == ".bin":
        labels = 1 if "batch" in path.name else 2  # CIFAR-100's coarse label comes first.
        rows = np.fromfile(path, np.uint8).reshape(-1, labels + _PIXELS)
        return rows[:, labels:], rows[:, labels - 1]
    batch = _unpickle(path)
    return batch["data"].values, np.array(batch.get("labels") or batch["fine_labels"], np.int64)


def _class_names(folder: Path) -> list[str]:
    for path in (folder / name for name in _NAME_FILES if (folder / name).is_file()):
        if path.suffix == ".txt":
            return read_text(path).split()
        meta = _unpickle(path)
        return [_text(name) for name in meta.get("label_names") or meta["fine_label_names"]]
    return []


class _Inert:
    """Takes the place of NumPy's classes, and keeps what they would have been given."""

    def __init__(self, *arguments: Any) -> None:
        self.state = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state

    @property
    def values(self) -> Any:
        is_buffer = isinstance(self.state[0], bytes | bytearray)
        content = self.state[0] if is_buffer else self.state[-1]
        content = content.encode("latin-1") if isinstance(content, str) else content
        return np.frombuffer(content, np.uint8).reshape(-1, _PIXELS)


class _BatchUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("numpy") and name in (
            "_reconstruct",
            "_frombuffer",
            "ndarray",
            "dtype",
        ):
            return _Inert
        if (module, name) == ("_codecs", "encode"):  # How Python 3 writes bytes for Python 2.
            return lambda text, _: text.encode("latin-1")
        raise pickle.UnpicklingError(f"it would run {module}.{name}")


def _unpickle(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        content = _BatchUnpickler(file, encoding="latin-1").load()
    return {_text(key): value for key, value in content.items()}


def _text(value: str | bytes) -> str:
    return value if isinstance(value, str) else value.decode()
