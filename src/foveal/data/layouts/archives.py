"""Zip and tar files that hold class folders or one class each, and WebDataset's shards."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import TypeAlias

import numpy as np

from foveal.data.layouts.folder_names import are_parts
from foveal.data.layouts.reading import Part, Rank, Reading
from foveal.data.names import normal_name
from foveal.data.problems import Problems
from foveal.data.progress import with_progress
from foveal.data.samples import LabelledSamples
from foveal.data.stores.archives import ArchivedImages, Member, list_members, read_member
from foveal.data.survey.survey import Survey
from foveal.data.survey.tree import Tree, is_image_name
from foveal.data.tables.catalog import is_named_for_labels
from foveal.data.threads import chunks, in_threads
from foveal.errors import InputError

Settle: TypeAlias = Callable[
    [Survey, list[Reading[LabelledSamples]], Problems], Reading[LabelledSamples]
]
"""Reads the survey of some archives, given the readings that only archives have."""

_LABEL_FILES = ("cls", "label", "class", "json")
_LARGEST_LABEL = 2**20
_CHUNK = 64


def read_archives(
    archives: Sequence[Path],
    labelled: bool,
    encoding: str | None,
    settle: Settle,
    problems: Problems,
    keeps_masks: bool = False,
) -> dict[str, LabelledSamples]:
    listed = list_members(archives, problems, encoding)
    members = list(with_progress(listed, "listing archived files"))
    if not any(is_image_name(member.name) for member in members):
        raise InputError(f"{archives[0]} holds no images. If it holds other data, unpack it.")
    for path in (archives[member.archive] / member.name for member in members if labelled):
        is_table = path.suffix.lower() in (".csv", ".tsv", ".jsonl", ".xlsx")
        if is_table and is_named_for_labels(path) and path.stem.lower() != "metadata":
            raise InputError(f"{path} is a table, which is not read in an archive. Unpack it.")
    labels = _label_files(members) if labelled else {}
    texts = with_progress(_labels(archives, [*labels.values()]), "reading labels", len(labels))
    names = {picture: name for picture, name in zip(labels, texts, strict=True) if name}
    used = {labels[picture] for picture in names}
    in_order = sorted(
        (member for member in members if member not in used),
        key=lambda member: normal_name(member.name).split("/"),
    )
    pictures = [member for member in in_order if is_image_name(member.name)]
    tree = Tree.of_paths(archives[0], [member.name for member in in_order])
    survey = Survey.of_tree(tree, ArchivedImages.of(archives, pictures))
    numbers = {member: number for number, member in enumerate(pictures)}
    is_kept = ~survey.annotations.is_mask | keeps_masks
    own = [member for member in members if member in numbers and is_kept[numbers[member]]]

    def reading(source: str, rank: Rank, names: dict[Member, str]) -> Reading[LabelledSamples]:
        """In the archives' own order, in which a tar is quickest to read."""
        kept = np.array([numbers[member] for member in own if member in names], np.int64)
        samples = LabelledSamples.named(
            survey.images.take(kept), [names[pictures[n]] for n in kept]
        )
        return Reading("archives", source, "", (rank,), {"train": Part(samples, kept)})

    readings: list[Reading[LabelledSamples]] = []
    if names or not labelled:
        readings.append(
            reading("the label files", Rank.FORMAT, names or dict.fromkeys(own, "images"))
        )
    elif _are_classes(stems := [normal_name(path.stem) for path in archives]):
        readings.append(reading("the archives", Rank.ARCHIVES, {m: stems[m.archive] for m in own}))
        readings[0].is_weak = True
    return {name: part.samples for name, part in settle(survey, readings, problems).parts.items()}


def _label_files(members: Sequence[Member]) -> dict[Member, Member]:
    """Each picture's. In WebDataset, the names of a sample's files agree up to their first dot."""
    files = [m for kind in reversed(_LABEL_FILES) for m in members if m.name.endswith(f".{kind}")]
    pictures = [member for member in members if files and is_image_name(member.name)]
    by_stem = {_key(file, str.rpartition): file for file in files}
    found = {p: by_stem[key] for p in pictures if (key := _key(p, str.rpartition)) in by_stem}
    taken = {_key(file, str.partition) for file in found.values()}
    by_key = {key: file for file in files if (key := _key(file, str.partition)) not in taken}
    for picture in sorted(
        pictures, key=lambda member: not re.search(r"\.(input|im|rgb)", member.name)
    ):
        if file := by_key.pop(_key(picture, str.partition), None):  # One picture to a sample.
            found[picture] = file
    return found


def _key(member: Member, cut: Callable[[str, str], tuple[str, str, str]]) -> tuple[int, str, str]:
    folder, _, name = member.name.rpartition("/")
    return member.archive, folder, cut(name, ".")[0]


def _labels(archives: Sequence[Path], files: Sequence[Member]) -> Iterator[str]:
    def read(rows: slice) -> list[str]:
        return [_label(archives, file) for file in files[rows]]

    return chain.from_iterable(in_threads(read, chunks(len(files), _CHUNK)))


def _label(archives: Sequence[Path], file: Member) -> str:
    if file.place.size > _LARGEST_LABEL:
        return ""
    try:
        text = read_member(archives[file.archive], file.place).decode("utf-8-sig")
        if file.name.endswith(".json"):
            record = json.loads(text)
            text = next(str(record[key]) for key in _LABEL_FILES if record.get(key) is not None)
    except (ValueError, AttributeError, StopIteration, RecursionError):
        return ""
    return normal_name(text.strip())


def _are_classes(stems: Sequence[str]) -> bool:
    """Whether archives are named for classes, and not numbered as shards are."""
    are_shards = are_parts(stems) or any(re.fullmatch(r"0\d\d+", stem) for stem in stems)
    return len({*stems}) > 1 and not are_shards
