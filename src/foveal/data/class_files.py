"""Reads the files that name a data set's classes, in the forms that tools and authors write."""

import csv
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from foveal.data.images.codes import code_of, parse_code
from foveal.data.names import folded, normal_name
from foveal.data.survey.survey import Survey
from foveal.data.survey.tree import is_image_name
from foveal.data.tables.columns import column_key
from foveal.files import read_text

_NAMED_FOR_CLASSES = re.compile(r"class|label|categor|names|codes")
_MAY_HOLD_CLASSES = re.compile(r"colou?r|palette|legend|info|^meta$")
_YAML = (".yaml", ".yml")
_SUFFIXES = (".txt", ".csv", ".tsv", ".json", ".names", *_YAML)
_MOST_FILES, _MOST_BYTES, _MOST_CLASSES, _LONGEST_LINE = 20, 2**20, 4096, 200
# The keys of records and of lists, best first.
_NAME = ("name", "classname", "classnames", "title", "label", "class", "category", "readable")
_VALUE = ("pixelvalue", "value", "id", "idx", "index", "classid", "labelid", "labelidx")
_COLOUR = ("color", "colour", "rgb", "colorrgb", "hex")
_NAMES = ("classnames", "names", "classes", "labels", "categories", "id2label", "label2id")
_COLOURS = ("colors", "colours", "palette")
_RGB = r"(?P<r>\d+)[,\s]+(?P<g>\d+)[,\s]+(?P<b>\d+)"
_LINES = (
    rf"(?P<name>[^:]+):{_RGB}:.*",  # CVAT's labelmap.txt
    rf"(?P<id>\d+)[,\s]+{_RGB}[,\s]+(?P<name>\D.*)",
    rf"{_RGB}[,\s]+(?P<name>.+)",
    rf"(?P<id>\d+)[:,\s]+(?P<name>\D.*?)[:,\s]+\(?{_RGB}\)?",
    rf"(?P<name>.+?)[:,\s]+\(?{_RGB}\)?",
    r"(?P<name>.+?)[:,=\s]+(?P<color>#\w{6})",
    r"(?P<id>\d+)[:,=\s]+(?P<name>\D.*)",
    r"(?P<name>\D.*?)\s*[:,=\t]\s*(?P<id>\d+)",
)


class Listed(NamedTuple):
    name: str
    value: int | None = None
    colour: int | None = None
    """As a code."""


class ClassFile(NamedTuple):
    path: Path
    classes: list[Listed]


def find_class_files(survey: Survey) -> list[ClassFile]:
    """The files that are named like a list of classes and read as one, from the top down."""
    paths = [
        path
        for path, _ in survey.files(_SUFFIXES)
        if _is_named_for_classes(path) or _MAY_HOLD_CLASSES.search(path.stem.lower())
    ]
    paths.sort(key=lambda path: len(path.parts))
    files = (ClassFile(path, read_class_file(path)) for path in paths[:_MOST_FILES])
    return [file for file in files if file.classes and not _is_about_images(survey, file)]


def read_class_file(path: Path) -> list[Listed]:
    """Empty if the file is anything else."""
    with suppress(OSError, ValueError, TypeError, RecursionError, csv.Error, yaml.YAMLError):
        if path.is_file() and path.stat().st_size <= _MOST_BYTES:
            text = read_text(path).strip()
            if path.suffix.lower() in _YAML:
                records = _in_lists(yaml.safe_load(text))
            elif text.startswith(("{", "[")):
                records = _in_lists(content := json.loads(text)) or _records(content)
            else:
                records = _in_text(text, takes_bare_names=_is_named_for_classes(path))
            return list(map(_listed, records)) if len(records) <= _MOST_CLASSES else []
    return []


def _is_named_for_classes(path: Path) -> bool:
    return path.suffix.lower() in (".names", *_YAML) or bool(
        _NAMED_FOR_CLASSES.search(path.stem.lower())
    )


def _is_about_images(survey: Survey, file: ClassFile) -> bool:
    """Whether it lists the images, or their class folders."""
    names = [each.name for each in file.classes]
    images = sum(is_image_name(name) or bool(survey.named(name)) for name in names)
    is_repeated = 2 * len({*names}) < len(names)
    return 2 * images > len(names) or is_repeated or {*map(folded, names)} <= survey.folder_names


def _in_lists(content: Any) -> list[dict[str, Any]]:
    """The classes under a key such as "names", with any list of colours beside them."""
    lists = _keyed(content) if isinstance(content, dict) else {}
    records, colours = _records(_first(lists, _NAMES)), _first(lists, _COLOURS)
    if isinstance(colours, list) and len(colours) == len(records):
        return [{"color": colour} | each for each, colour in zip(records, colours, strict=True)]
    return records


def _records(content: Any) -> list[dict[str, Any]]:
    if isinstance(content, list):
        return [_keyed(each) if isinstance(each, dict) else {"name": each} for each in content]
    return [_pair(str(k), v) for k, v in content.items()] if isinstance(content, dict) else []


def _pair(key: str, item: Any) -> dict[str, Any]:
    """One entry of a mapping from values or colours to names, or the other way round."""
    if parse_code(key) is not None:
        own = _keyed(item) if isinstance(item, dict) else {"name": item}
        return {"color" if key.startswith("#") else "id": key} | own
    if isinstance(item, dict):
        return {"name": key} | _keyed(item)
    return {"name": key, "id" if isinstance(item, int) else "color": item}


def _in_text(text: str, takes_bare_names: bool) -> list[dict[str, Any]]:
    lines = [line.strip() for line in text.splitlines() if line.strip() and line[0] != "#"]
    for delimiter in ",\t;" if lines else "":
        header = next(csv.reader(lines, delimiter=delimiter))
        if len(header) > 1 and not {*map(column_key, header)}.isdisjoint(_NAME):
            return list(map(_keyed, csv.DictReader(lines, delimiter=delimiter)))
    # Long lines are no class names, and would make the patterns slow.
    if max(map(len, lines), default=0) > _LONGEST_LINE:
        return []
    for pattern in _LINES:
        matches = [match for line in lines if (match := re.fullmatch(pattern, line))]
        if len(matches) == len(lines):
            return [match.groupdict() for match in matches]
    return [{"name": line} for line in lines if takes_bare_names]


def _listed(record: Mapping[str, Any]) -> Listed:
    name, value = _first(record, _NAME), _first(record, _VALUE)
    if not isinstance(name, str | int) or not str(name).strip():
        raise ValueError("a class has no name")
    channels = [_first(record, keys) for keys in (("r", "red"), ("g", "green"), ("b", "blue"))]
    colour = _first(record, _COLOUR) if None in channels else channels
    return Listed(
        normal_name(str(name).strip()),
        None if value is None else int(str(value) if isinstance(value, float) else value),
        None if colour is None else _colour(colour),
    )


def _colour(written: Any) -> int:
    if isinstance(written, str):
        if written.strip().startswith("#") and (code := parse_code(written)) is not None:
            return code
        written = re.findall(r"\d+", written)
    red, green, blue = bytes(int(c) if isinstance(c, str) else c for c in written[:3])
    return code_of((red, green, blue))


def _keyed(record: Mapping[Any, Any]) -> dict[str, Any]:
    return {column_key(str(key)): item for key, item in record.items()}


def _first(record: Mapping[str, Any], keys: Sequence[str]) -> Any:
    return next((record[key] for key in keys if key in record), None)
