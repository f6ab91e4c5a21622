"""YOLO's data.yaml, which lists each split's images and names the classes."""

import os
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from foveal.data.limits import LABEL_BYTES, require_size
from foveal.data.split_names import SPLIT_NAMES
from foveal.data.survey.survey import Survey
from foveal.data.survey.tree import Tree
from foveal.errors import InputError, first_line, listing
from foveal.files import read_text

SUFFIXES = (".yaml", ".yml")
_MOST_FILES = 20
_NOTHING: tuple[object, ...] = ("", "~", "null", "None", [])


class YoloConfig(NamedTuple):
    path: Path
    entries: dict[str, Any]

    @property
    def splits(self) -> dict[str, list[str]]:
        """The folders and lists of images, as they are written."""
        return {
            SPLIT_NAMES[key]: [
                str(each) for each in (value if isinstance(value, list) else [value])
            ]
            for key, value in self.entries.items()
            if key in SPLIT_NAMES and value not in _NOTHING and isinstance(value, str | list)
        }

    def locate(self, written: str, *starts: Path) -> Path | None:
        """From the YAML's folder, and then without the leading parts, which are often wrong."""
        first, *rest = written.replace("\\", "/").split("/")
        parts, top = [first, *filter(None, rest)], str(self.entries.get("path") or ".")
        starts = (*starts, self.path.parent / top, self.path.parent)
        # Without its split's name, train/images would lead to the images of every split.
        named = (
            at for at, part in enumerate(parts) if at >= len(parts) - 3 and part in SPLIT_NAMES
        )
        endings = ["/".join(parts[cut:]) for cut in range(max(named, default=len(parts) - 1) + 1)]
        # Roboflow writes ../train for ./train, and the folder above may hold another set's.
        endings.sort(key=lambda ending: ending.startswith("../"))
        places = (os.path.normpath(start / ending) for ending, start in product(endings, starts))
        return next(map(Path, filter(os.path.exists, places)), None)

    def images(self, place: Path) -> Iterator[Path]:
        """Those below a folder, or those that a text file lists."""
        if place.is_dir():
            tree = Tree.on_disk(place)
            yield from (place / path for path in tree.paths.take(tree.below(tree.top)))
            return
        for line in filter(None, map(str.strip, read_text(place).splitlines())):
            yield self.locate(line, place.parent) or place.parent / line


def find_config(survey: Survey, given: Path | None = None) -> YoloConfig | None:
    """The shallowest YAML file that names a split and the classes."""
    paths = [given] if given else [file.path for file in survey.files(SUFFIXES)][:_MOST_FILES]
    configs = [config for path in paths if (config := _read(path, is_meant=path == given))]
    configs = [c for c in configs if len(c.path.parts) == min(len(o.path.parts) for o in configs)]
    configs = [config for config in configs if config.path.stem == "data"] or configs
    if any(config.entries != configs[0].entries for config in configs):
        names = listing(config.path.name for config in configs)
        raise InputError(f"{survey.path} has several sets of splits: {names}. Give --data one.")
    return next(iter(configs), None)


def _read(path: Path, is_meant: bool) -> YoloConfig | None:
    try:
        require_size(path, LABEL_BYTES)
        entries = yaml.load(read_text(path), yaml.BaseLoader)  # As text: a class may be "no".
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        if is_meant or path.stem == "data":
            raise InputError(f"{path} cannot be read: {first_line(error)}") from error
        return None
    if not isinstance(entries, dict) or not entries.keys() & {"names", "nc"}:
        return None
    config = YoloConfig(path, entries)
    return config if config.splits else None
