"""Parquet files with a column of images, as Hugging Face's data sets have."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from foveal.data.limits import ARRAY_BYTES, TABLE_BYTES, require_size
from foveal.data.names import normal_name
from foveal.data.problems import Problems
from foveal.data.samples import Groups, LabelledSamples
from foveal.data.stores.base import Indices
from foveal.data.stores.parquet import PATHS_ADVICE, ParquetImages
from foveal.data.stores.row_groups import column_size, open_parquet, require_column_size
from foveal.data.tables.columns import Columns, column_for
from foveal.errors import InputError, first_line, listing


def read_parquet(
    files: Sequence[Path], labelled: bool, named: Mapping[str, str], problems: Problems
) -> LabelledSamples:
    from pyarrow import ArrowException

    places, labels, namesakes = list[Indices](), list[Any](), dict[str, None]()
    group, members, sizes = None, list[str](), list[int]()
    for number, file in enumerate(files):
        try:
            with open_parquet(file) as opened:
                image, label = _columns(file, opened.schema_arrow, labelled, named)
                limits = {image: ARRAY_BYTES} | ({label: TABLE_BYTES} if labelled else {})
                if group := _group_column(file, opened.schema_arrow, named, label):
                    limits[group] = TABLE_BYTES
                _require_sizes(file, opened.metadata, limits)
                places += _places(number, opened.metadata)
                parts = range(opened.metadata.num_row_groups)
                sizes += (column_size(opened.metadata, each, image) for each in parts)
                if group:
                    values = opened.read([group]).column(0).to_pylist()
                    members += ("" if value is None else str(value) for value in values)
                if labelled:
                    names, renamed = _kept_apart(_class_names(file, opened.schema_arrow, label))
                    namesakes |= dict.fromkeys(renamed)
                    labels += _labels(opened, label, names)
        except MemoryError:
            raise  # Arrow's is an ArrowException too, but no sign of damage.
        except (ArrowException, OSError) as error:
            raise InputError(f"{file} is damaged: {first_line(error)}") from error
    if namesakes:
        problems.note(files[0], f"classes of the same name are kept apart as {listing(namesakes)}")
    rows = np.concatenate([np.zeros((0, 4), np.int64), *places])
    images = ParquetImages(tuple(files), image, rows, np.array(sizes, np.int64))
    has_groups = group and len(members) == len(images)
    groups = Groups.of(f"the column {group}", members, "group" in named) if has_groups else None
    if not labelled:
        return LabelledSamples.unlabelled(images).in_groups(groups)
    kept = np.flatnonzero([label is not None for label in labels])
    if len(kept) < len(labels):
        first = images.name(labels.index(None))
        problems.note(first, f"it is one of {len(labels) - len(kept)} rows with no label")
    build = (
        LabelledSamples.tagged
        if any(isinstance(label, list) for label in labels)
        else LabelledSamples.named
    )
    samples = build(images.take(kept), [labels[index] for index in kept])
    return samples.in_groups(groups and groups._replace(ids=groups.ids[kept]))


def _group_column(file: Path, schema: Any, named: Mapping[str, str], label: str) -> str | None:
    if "group" not in named:
        return column_for("group", (name for name in schema.names if name != label))
    columns = Columns(("group",), (), named)
    if (places := columns.match(schema.names)) is None:
        raise columns.refusal(file, schema.names)
    return str(schema.names[places["group"]])


def _require_sizes(file: Path, metadata: Any, limits: Mapping[str, int]) -> None:
    for group in range(metadata.num_row_groups):
        require_size(file, ARRAY_BYTES, metadata.row_group(group).total_byte_size)
        for column, limit in limits.items():
            require_column_size(file, metadata, group, column, limit)


def _places(file: int, metadata: Any) -> Iterator[Indices]:
    """For each group: its rows' file, their group, their number in that, and that in the file."""
    start = 0
    for group in range(metadata.num_row_groups):
        rows = np.arange(metadata.row_group(group).num_rows, dtype=np.int64)
        yield np.stack(np.broadcast_arrays(file, group, rows, start + rows), 1)
        start += len(rows)


def _columns(file: Path, schema: Any, labelled: bool, named: Mapping[str, str]) -> tuple[str, str]:
    holds_bytes = [field.name for field in schema if "binary" in str(field.type)]
    guesses = {"label": "fine_label"} if "fine_label" in schema.names else {}
    if len(holds_bytes) == 1:
        guesses["image"] = holds_bytes[0]
    columns = Columns(("image", "label") if labelled else ("image",), (), {**guesses, **named})
    places = columns.match(schema.names)
    if places is None:
        raise columns.refusal(file, schema.names)
    image = schema.field(places["image"])
    if not holds_bytes and "string" in str(image.type):
        raise InputError(f"{file} has paths in '{image.name}', not images. {PATHS_ADVICE}.")
    if image.name not in holds_bytes:
        raise columns.refusal(file, schema.names)
    return image.name, schema.names[places.get("label", 0)]


def _class_names(file: Path, schema: Any, column: str) -> list[str]:
    """The names that the file's own description gives to a column's numbers."""
    try:
        described = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
        feature = described.get("info", {}).get("features", {}).get(column, {})
        feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
        return [normal_name(str(name)) for name in feature.get("names", ())]
    except (ValueError, TypeError, AttributeError, LookupError, RecursionError) as error:
        raise InputError(
            f"{file} has damaged Hugging Face metadata: {first_line(error)}"
        ) from error


def _kept_apart(names: Sequence[str]) -> tuple[dict[int, str], list[str]]:
    """Each number's name, and the names that had their number added because they were shared."""
    counts = Counter(names)
    renamed = {n: f"{name} ({n})" for n, name in enumerate(names) if counts[name] > 1}
    return dict(enumerate(names)) | renamed, list(renamed.values())


def _labels(opened: Any, column: str, names: Mapping[int, str]) -> list[Any]:
    """Each row's class or classes, by name; -1 means none."""

    def name(value: Any) -> Any:
        if isinstance(value, list):
            return list(filter(None, map(name, value)))
        return None if value in (None, -1, "") else normal_name(str(names.get(value, value)))

    return [name(value) for value in opened.read([column]).column(0).to_pylist()]
