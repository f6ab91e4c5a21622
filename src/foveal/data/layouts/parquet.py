"""Parquet files with a column of images, as Hugging Face's data sets have."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from foveal.data.layouts.shards import find_shards
from foveal.data.limits import ARRAY_BYTES, require_size
from foveal.data.names import normal_name
from foveal.data.problems import Problems
from foveal.data.samples import Samples
from foveal.data.stores.parquet import ParquetImages
from foveal.data.tables import Columns
from foveal.errors import InputError, first_line


def read_parquet(
    path: Path, labelled: bool, named: Mapping[str, str], problems: Problems
) -> dict[str, Samples]:
    return {
        split: _read(files, labelled, named, problems)
        for split, files in find_shards(path, (".parquet",)).items()
    }


def _read(
    files: Sequence[Path], labelled: bool, named: Mapping[str, str], problems: Problems
) -> Samples:
    from pyarrow import ArrowException
    from pyarrow.parquet import ParquetFile

    places, labels = list[tuple[int, ...]](), list[Any]()
    for number, file in enumerate(files):
        try:
            with ParquetFile(file) as opened:
                image, label = _columns(file, opened.schema_arrow, labelled, named)
                start = 0
                for group in range(opened.num_row_groups):
                    facts = opened.metadata.row_group(group)
                    require_size(file, ARRAY_BYTES, facts.total_byte_size)
                    places += [(number, group, row, start + row) for row in range(facts.num_rows)]
                    start += facts.num_rows
                labels += _labels(opened, label) if labelled else []
        except (ArrowException, OSError) as error:
            raise InputError(f"{file} is damaged: {first_line(error)}") from error
    images = ParquetImages(tuple(files), image, np.array(places, np.int64).reshape(-1, 4))
    if not labelled:
        return Samples.unlabelled(images)
    kept = np.flatnonzero([label is not None for label in labels])
    if len(kept) < len(labels):
        first = images.name(labels.index(None))
        problems.note(first, f"it is one of {len(labels) - len(kept)} rows with no label")
    build = Samples.tagged if any(isinstance(label, list) for label in labels) else Samples.named
    return build(images.take(kept), [labels[index] for index in kept])


def _columns(file: Path, schema: Any, labelled: bool, named: Mapping[str, str]) -> tuple[str, str]:
    holds_bytes = [field.name for field in schema if "binary" in str(field.type)]
    guesses = {"label": "fine_label"} if "fine_label" in schema.names else {}
    if len(holds_bytes) == 1:
        guesses["image"] = holds_bytes[0]
    columns = Columns(("image", "label") if labelled else ("image",), (), {**guesses, **named})
    places = columns.match(schema.names)
    if places is None or schema.names[places["image"]] not in holds_bytes:
        raise columns.refusal(file, schema.names)
    return schema.names[places["image"]], schema.names[places.get("label", 0)]


def _labels(opened: Any, column: str) -> list[Any]:
    """Numbers become the names that the file's own description gives them; -1 means none."""
    described = json.loads((opened.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
    feature = described.get("info", {}).get("features", {}).get(column, {})
    feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
    names = dict(enumerate(feature.get("names", ())))

    def name(value: Any) -> Any:
        if isinstance(value, list):
            return list(filter(None, map(name, value)))
        return None if value in (None, -1, "") else normal_name(str(names.get(value, value)))

    return [name(value) for value in opened.read([column]).column(0).to_pylist()]
