"""Data sets that come as a few large files."""

import shlex
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import TypeAlias

from foveal.data.layouts.reading import Part, Rank, Reading, S
from foveal.data.problems import Problems
from foveal.data.split_names import SUBMISSION, split_named_in
from foveal.data.survey.survey import Survey
from foveal.errors import InputError

ARCHIVES = (".zip", ".tar")

Shards: TypeAlias = dict[str, list[Path]]
"""The files of each split."""


def find_shards(
    survey: Survey, suffixes: tuple[str, ...], splits: Collection[str] | None = None
) -> dict[Path, Shards]:
    """Those of these splits, or all, by their data set's folder: the one above any split's."""
    sets: dict[Path, Shards] = {}
    for path, folder in survey.files(suffixes):
        split = None if survey.is_file else folder.within or split_named_in(path.name)
        while folder.parent and (folder.within or folder.name.lower() == "data"):
            folder = folder.parent
        if split != SUBMISSION and (splits is None or split in splits):
            shards = sets.setdefault(survey.tree.path_of(folder), {})
            shards.setdefault(split or "train", []).append(path)
    return sets


def packed_readings(
    survey: Survey,
    sets: Mapping[Path, Shards],
    layout: str,
    rank: Rank,
    read: Callable[[str, list[Path], Problems], Mapping[str, S]],
) -> Iterator[Reading[S]]:
    """One for each data set. `read` takes a split's files, which may hold splits of their own."""
    for folder, shards in sets.items():
        first = next(iter(shards.values()))[0]
        place = first if folder == survey.path and len(shards) == 1 else folder
        source = f"the {layout} in {folder}" if len(sets) > 1 else f"the {layout}"
        reading = Reading[S](layout, source, f"--data {shlex.quote(str(place))}", (rank,))
        for split, files in shards.items():
            reading.files |= dict.fromkeys(files, split)
            try:
                own = read(split, files, reading.problems)
                if len(shards) > 1 and len(own) > 1:
                    raise InputError(f"{files[0]} has splits of its own. Give it alone to --data.")
            except InputError as refusal:
                reading.refusals[split] = refusal
                continue
            is_named_outside = len(shards) > 1 or (len(own) == 1 and split != "train")
            for name, samples in own.items():
                reading.parts[split if is_named_outside else name] = Part.packed(samples)
        yield reading
