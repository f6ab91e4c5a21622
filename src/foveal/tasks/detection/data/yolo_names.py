"""The names of YOLO's class ids."""

import re
from pathlib import Path
from typing import NamedTuple

from foveal.data.class_files import find_class_files
from foveal.data.limits import LABEL_BYTES, require_size
from foveal.data.names import normal_name
from foveal.data.survey.survey import Survey
from foveal.files import read_text
from foveal.tasks.detection.data.source import Source
from foveal.tasks.detection.data.yolo_config import YoloConfig

MOST_CLASSES = 10_000

_LIST = re.compile(r".*\.(names|labels)|_?(predefined_)?class(es|_?names|_list)\.txt")
_NUMBERED = re.compile(r"(\d+)[:,\s]+(.+)")


class _Names(NamedTuple):
    path: Path
    names: dict[int, str]


def name_classes(source: Source, survey: Survey, config: YoloConfig | None) -> None:
    """The boxes come named by their ids. An id without a name stays so."""
    lists, ids = _find(survey, config), {-1}
    by_folder = {each.path.parent: each for each in reversed(lists)}
    for labels in source.labels:
        # labelImg keeps a list in each folder, and their orders may differ.
        near = (by_folder[up] for up in (labels.file or Path()).parents if up in by_folder)
        own = next(near, lists[0] if lists else None)
        for at, box in enumerate(labels.boxes):
            if own and (name := own.names.get(int(box.name))):
                labels.boxes[at] = box._replace(name=name)
                continue
            ids.add(int(box.name))
            if own:
                how = f"the class {box.name}, for which {own.path.name} has no name"
                source.problems.note(labels.file, f"{box.place} has {how}")
    first = lists[0].names if lists else {}
    for number in range(1 + max([*ids, *first])):
        source.classes.setdefault(first.get(number) or str(number), number)
    source.files |= {each.path: "train" for each in lists}


def _find(survey: Survey, config: YoloConfig | None) -> list[_Names]:
    """The YAML's names, else the lists with a name in each line, else any file of classes."""
    written = config.entries.get("names") if config else None
    if config and isinstance(written, dict | list):
        pairs = written.items() if isinstance(written, dict) else enumerate(written)
        own = {int(n): name for n, name in pairs if str(n).isdecimal() and isinstance(name, str)}
        return [_tidied(config.path, own)]
    files = (file.path for file in survey.files((".txt", ".names", ".labels")))
    if paths := [path for path in files if _LIST.fullmatch(path.name.lower())]:
        return [_tidied(path, _lines(path)) for path in paths]
    return [
        _tidied(path, {at if c.value is None else c.value: c.name for at, c in enumerate(classes)})
        for path, classes in survey.remembered(find_class_files)[:1]
    ]


def _lines(path: Path) -> dict[int, str]:
    require_size(path, LABEL_BYTES)
    lines = read_text(path).rstrip().splitlines()
    numbered = [_NUMBERED.fullmatch(line) for line in lines]
    if all(match and match[1] == str(at) for at, match in enumerate(numbered)):
        return {at: match[2] for at, match in enumerate(numbered) if match}
    return dict(enumerate(lines))


def _tidied(path: Path, names: dict[int, str]) -> _Names:
    kept = {n: normal_name(name.strip()) for n, name in names.items() if 0 <= n < MOST_CLASSES}
    return _Names(path, kept)
