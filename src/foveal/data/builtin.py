"""Writes a built-in data set as ordinary files, in a layout that its task reads.

The module that reads a set also has `write_split(samples, folder, split)`.
"""

import csv
from collections.abc import Iterable, Sequence
from pathlib import Path

from foveal.data.samples import LabelledSamples, Samples
from foveal.errors import InputError, suggestion
from foveal.registry import builtin_specs, import_named
from foveal.spec import TaskSpec

PREFIX = "builtin:"


def builtin_sets() -> dict[str, TaskSpec]:
    """Each set's name, with the first task that has it."""
    found: dict[str, TaskSpec] = {}
    for spec in builtin_specs().values():
        found |= {name: spec for name in spec.datasets if name not in found}
    return found


def write_builtin(name: str, folder: Path) -> None:
    name, sets = PREFIX + name.removeprefix(PREFIX), builtin_sets()
    if name not in sets:
        raise InputError(
            f"There is no data set '{name}'.{suggestion(name, sets)} `foveal data` lists them."
        )
    place = sets[name].datasets[name]
    write_split = import_named(f"{place.partition(':')[0]}:write_split")
    try:
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise InputError(f"{folder} already exists. Give --out a new or an empty folder.")
        for split, samples in import_named(place)().items():
            write_split(samples, folder, split)
    except OSError as error:
        raise InputError(f"Could not write to {folder}: {error.strerror}.") from error


def write_images(samples: Samples, folder: Path, within: str) -> list[str]:
    """Returns each sample's file, from `folder`. Samples that share an image share its file."""
    (folder / within).mkdir(parents=True, exist_ok=True)
    numbers = (int(samples.images.name(at).rpartition("#")[2]) for at in range(len(samples)))
    files = [f"{within}/{number:04}.png" for number in numbers]
    for file, index in {file: index for index, file in enumerate(files)}.items():
        samples.images.open(index).save(folder / file)
    return files


def write_class_folders(samples: LabelledSamples, folder: Path, split: str) -> None:
    for label, name in enumerate(samples.classes):
        write_images(
            samples.take((samples.labels == label).nonzero()[0]), folder, f"{split}/{name}"
        )


def write_table(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([header, *rows])
