"""The rows of a DataFrame or of a Hugging Face data set, as plain Python values."""

import math
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from foveal.errors import InputError, wrong_type

Cells: TypeAlias = dict[str, Any]
"""A row by its columns' names. None is a missing cell."""

TAKES = "a path, a pandas DataFrame or a Hugging Face data set"
_ROWS_AT_ONCE = 64


class Frame(NamedTuple):
    kind: str
    columns: list[str]
    size: int
    rows: Callable[[], Iterator[Cells]]
    classes: tuple[str, ...] = ()
    """The columns that are declared to hold classes."""
    images: tuple[str, ...] = ()
    """Those that are declared to hold images, which may lie in files all the same."""


class ClassName(str):
    """One class, whatever separators it holds."""


def is_frame(value: object) -> bool:
    return _is_a(value, "pandas", "DataFrame") or _is_a(value, "datasets", "Dataset")


def has_frames(value: object) -> bool:
    """Whether it is a frame, or a DatasetDict or another mapping from splits to frames."""
    return is_frame(value) or (isinstance(value, Mapping) and any(map(is_frame, value.values())))


def refuse_stream(name: str, value: object) -> None:
    if _is_a(value, "datasets", "IterableDataset") or _is_a(
        value, "datasets", "IterableDatasetDict"
    ):
        raise InputError(
            f"{name} is a streamed data set, whose rows cannot be read in any order. Load it "
            "without streaming=True, or give Dataset.from_list(list(stream.take(N)))."
        )


def frames_by_split(name: str, value: Any) -> dict[str, Frame]:
    """A lone frame has the split ""."""
    if is_frame(value):
        return {"": as_frame(value)}
    for split, each in value.items():
        if not is_frame(each):
            raise wrong_type(f"{name}[{split!r}]", each, "a DataFrame or a Dataset")
    return {str(split): as_frame(each) for split, each in value.items()}


def as_frame(value: Any) -> Frame:
    return _of_pandas(value) if _is_a(value, "pandas", "DataFrame") else _of_dataset(value)


def _is_a(value: object, library: str, kind: str) -> bool:
    """Whoever holds such a value has imported its library."""
    found = getattr(sys.modules.get(library), kind, None)
    return isinstance(found, type) and isinstance(value, found)


def _of_pandas(table: Any) -> Frame:
    if levels := [n for n in table.index.names if n is not None and n not in table.columns]:
        table = table.reset_index(levels)
    names = [str(name) for name in table.columns]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(f"The DataFrame has two columns named '{repeated[0]}'. Rename one.")
    columns = [_cells_of(table.iloc[:, at]) for at in range(len(names))]

    def rows() -> Iterator[Cells]:
        return (dict(zip(names, cells, strict=True)) for cells in zip(*columns, strict=True))

    return Frame("DataFrame", names, len(table), rows)


def _cells_of(column: Any) -> list[Any]:
    pairs = zip(column.tolist(), column.isna().tolist(), strict=True)
    cells = [None if is_missing else _plain(cell) for cell, is_missing in pairs]
    known = [cell for cell in cells if cell is not None]
    # One missing cell makes floats of a column's whole numbers, and the class 3 would be "3.0".
    # But a column of yes, no, unsure and blank is recognised by that spelling.
    are_whole = all(type(cell) is float and cell.is_integer() for cell in known)
    if are_whole and {*cells} != {1, 0, -1, None}:
        return [None if cell is None else int(cell) for cell in cells]
    return cells


def _plain(cell: Any) -> Any:
    """Parquet's lists come as arrays, and its images as mappings."""
    if isinstance(cell, np.generic) or (isinstance(cell, np.ndarray) and cell.ndim == 0):
        return _plain(cell.item())
    if isinstance(cell, set | frozenset):
        return sorted(cell, key=str)
    if isinstance(cell, list | tuple) or (isinstance(cell, np.ndarray) and cell.ndim == 1):
        return [*map(_plain, cell)]
    if isinstance(cell, Mapping):
        if cell.keys() == {"bytes", "path"}:
            return cell["path"] if cell["bytes"] is None else cell["bytes"]
        return {str(key): _plain(item) for key, item in cell.items()}
    return None if isinstance(cell, float) and math.isnan(cell) else cell


def _of_dataset(dataset: Any) -> Frame:
    """Reads what is stored, without a format or a transform. Images stay as they were encoded."""
    readers = {name: _reader_of(feature) for name, feature in dataset.features.items()}

    def rows() -> Iterator[Cells]:
        for batch in dataset.with_format("arrow").iter(_ROWS_AT_ONCE):
            for row in batch.to_pylist():
                yield {name: read(row[name]) for name, read in readers.items()}

    classes = (n for n, f in dataset.features.items() if hasattr(getattr(f, "feature", f), "names"))
    images = (n for n, feature in dataset.features.items() if _is_a(feature, "datasets", "Image"))
    return Frame("Dataset", [*readers], len(dataset), rows, tuple(classes), tuple(images))


def _reader_of(feature: Any) -> Callable[[Any], Any]:
    if _is_a(feature, "datasets", "ClassLabel"):
        return dict(enumerate(map(ClassName, feature.names))).get
    if _is_a(feature, "datasets", "Image"):
        return partial(_image, feature)
    if isinstance(feature, Mapping):
        fields = {name: _reader_of(inner) for name, inner in feature.items()}
        return lambda cell: cell and _plain({n: read(cell[n]) for n, read in fields.items()})
    inner = feature[0] if isinstance(feature, list) else getattr(feature, "feature", None)
    if inner is None:
        return lambda cell: cell if isinstance(cell, list) else _plain(cell)
    read_one = _reader_of(inner)
    if isinstance(inner, Mapping):  # Before datasets 4, a sequence of mappings is stored by field.
        by_field = _reader_of({name: [each] for name, each in inner.items()})
        return lambda cell: (
            cell and (by_field(cell) if type(cell) is dict else [*map(read_one, cell)])
        )
    return lambda cell: cell and [*map(read_one, cell)]


def _image(feature: Any, cell: Cells | None) -> Any:
    found = _plain(cell)
    is_packed = isinstance(found, str) and "://" in found  # As in zip://a.jpg::photos.zip.
    return type(feature)().decode_example(cell) if is_packed else found
