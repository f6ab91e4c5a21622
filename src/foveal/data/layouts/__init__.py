"""Finds out how a data set is laid out, and reads its splits."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

from foveal.data.config import DataConfig, TaskName
from foveal.data.layouts.digits import DIGITS, read_digits
from foveal.data.layouts.labelled import read_images
from foveal.data.problems import Problems
from foveal.data.samples import Samples
from foveal.errors import InputError, suggestion
from foveal.tasks.referring.data import holds_masks, keep_categories, read_referents
from foveal.tasks.referring.shapes import SHAPES, read_shapes

_PLAIN = DataConfig()


class Found(NamedTuple):
    layout: str
    splits: dict[str, Samples]
    """Data with no split of its own is all "train"."""
    problems: Problems


def read_splits(
    data: str, task: TaskName = "classification", config: DataConfig = _PLAIN
) -> dict[str, Samples]:
    found = find_data(data, task, config, Problems.in_brief)
    found.problems.announce()
    return found.splits


def find_data(
    data: str,
    task: TaskName,
    config: DataConfig,
    describe: Callable[[Problems], str] = Problems.in_full,
) -> Found:
    """Reads the splits, and collects their problems. `describe` words them if nothing is usable.

    For masked pre-training labels need not exist, and all images count as one class.
    """
    problems = Problems()
    read = _read_referring if task == "referring" else _read_images
    try:
        layout, splits = read(data, task, config, problems)
    except MemoryError as error:
        raise InputError(
            f"Out of memory while reading {data}. Use a machine with more, or save the images as "
            "files in class folders, which are read one at a time."
        ) from error
    if config.columns and "table" not in layout:
        raise InputError(f"columns has no effect on {data}, which is {layout}.")
    if not any(splits.values()):
        raise InputError(f"{data} holds no usable sample.\n{describe(problems)}".strip())
    # An empty split stays, or another would be scored in its place.
    return Found(layout, dict(splits), problems)


def has_masks(data: str, config: DataConfig) -> bool:
    return data == SHAPES or (data != DIGITS and holds_masks(_existing(data), config))


def locate(data: str) -> str:
    """Returns a name for the data that holds from any working directory, for a run to store."""
    if data in (DIGITS, SHAPES):
        return data
    path = os.path.realpath(Path(data).expanduser())
    try:
        path.encode()
    except UnicodeEncodeError as error:
        shown = os.fsencode(path).decode(errors="backslashreplace")
        raise InputError(
            f"The path {shown} is not valid UTF-8, so a run's recipe.toml cannot store it. "
            "Rename it, or move the data."
        ) from error
    return path


def _read_referring(
    data: str, task: TaskName, config: DataConfig, problems: Problems
) -> tuple[str, Mapping[str, Samples]]:
    if data == DIGITS:
        raise InputError(f"{DIGITS} has no masks. {SHAPES} has.")
    layout, splits = (
        ("built in", read_shapes())
        if data == SHAPES
        else read_referents(_existing(data), config, problems)
    )
    return layout, keep_categories(splits, config)


def _read_images(
    data: str, task: TaskName, config: DataConfig, problems: Problems
) -> tuple[str, Mapping[str, Samples]]:
    if config.categories or config.exclude_categories:
        raise InputError("Categories are chosen only in referring segmentation.")
    if data == SHAPES:
        raise InputError(f"{SHAPES} is for referring segmentation: foveal train cgformer-small")
    labelled = task == "classification"
    layout, splits = (
        ("built in", read_digits())
        if data == DIGITS
        else read_images(_existing(data), labelled, config, problems)
    )
    if not labelled:
        return layout, {name: Samples.unlabelled(part.images) for name, part in splits.items()}
    if config.label_separator and layout != "a table":
        raise InputError(f"label_separator has no effect on {data}, which is {layout}.")
    if config.multi_label or any(part.is_multi_label for part in splits.values()):
        return layout, {name: part.as_multi_label() for name, part in splits.items()}
    return layout, splits


def _existing(data: str) -> Path:
    path = Path(data).expanduser()
    try:
        exists = path.exists()
    except OSError as error:
        raise InputError(f"The data '{data}' cannot be read: {error.strerror}.") from error
    if not exists:
        beside = [DIGITS, SHAPES, *(str(other) for other in path.parent.glob("*"))]
        raise InputError(
            f"The data '{data}' does not exist. Give --data a folder with one subfolder of "
            f"images per class, or a table.{suggestion(str(path), beside)}"
        )
    return path
