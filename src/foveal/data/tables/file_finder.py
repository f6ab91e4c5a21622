"""Finds the files that a table's cells name."""

import filecmp
import os
import re
import stat
from collections import Counter
from collections.abc import Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import NamedTuple

from foveal.data.names import folded
from foveal.data.split_names import is_generic, split_named_in, words_of
from foveal.data.survey.survey import Survey
from foveal.data.survey.tree import Tree, is_image_name
from foveal.errors import InputError, listing

_CELLS_TRIED, _CANDIDATES_TRIED = 200, 200_000
_MOST_COPIES = 3
_NEIGHBOURS = re.compile(r"im(g|age)s?|photos?|jpe?g|png|masks?|train(ing)?|val(id|idation)?|test")
_HINTS = {"image": ("im", "photo", "jp"), "mask": ("mask", "seg", "label", "ann")}


class _Way(NamedTuple):
    """How a table's paths lead to files."""

    base: str = ""
    """The folder that they start from, from the table's."""
    dropped: int = 0
    """How many of their first parts belong to another machine."""


class Surroundings:
    """Where a table's files may lie: in the data, or around a table that was given alone."""

    def __init__(self, survey: Survey) -> None:
        self._survey = survey

    def named(self, path: str) -> list[tuple[Survey, int]]:
        """The images whose name this path ends in."""
        survey = self._holding(name := _parts(path)[-1])
        return [(survey, number) for number in survey.named(name)]

    def count(self, path: str) -> int:
        return len(self._holding(name := _parts(path)[-1]).namesakes(name))

    def knows(self, path: str) -> bool:
        return self.count(path) > 0

    def identifies(self, path: str) -> bool:
        """As `knows`, but a bare number, which any table has, must be one image's in a split."""
        if not path.isdigit():
            return self.knows(path)
        survey = self._holding(path)
        numbers = [n for n in survey.namesakes(path)[:9] if not survey.annotations.is_mask[n]]
        folders = [*map(survey.tree.folder_of, numbers)]
        # Copies in another size or format are fine, but not a 1.jpg in each class.
        classes = [folder.within for folder in folders if not is_generic(folder.name)]
        return bool(folders) and len({*classes}) == len(classes)

    def is_file(self, path: str) -> bool:
        """Also notes what the answer depends on: the folder, and where a link leads."""
        self.note(os.path.dirname(path) or ".")  # noqa: PTH120
        try:
            mode = os.lstat(path).st_mode
        except (FileNotFoundError, NotADirectoryError, ValueError):
            return False
        except OSError:  # A refusal can end with no change to the folder.
            self.note(path)
            return False
        if stat.S_ISLNK(mode):
            self.note(path)
            return os.path.isfile(path)  # noqa: PTH113
        return stat.S_ISREG(mode)

    def note(self, path: object) -> None:
        self._survey.consulted.add(str(path))

    def _holding(self, name: str) -> Survey:
        is_below = not self._survey.is_file or len(self._below.namesakes(name))
        return self._below if is_below else self._beside

    @cached_property
    def _below(self) -> Survey:
        return (
            self._also(Survey(self._survey.path.parent)) if self._survey.is_file else self._survey
        )

    @cached_property
    def _beside(self) -> Survey:
        above = self._survey.path.parent / ".."
        try:
            return self._also(Survey.of_tree(Tree.on_disk(above, _is_neighbour)))
        except InputError:
            return self._below

    def _also(self, other: Survey) -> Survey:
        self._survey.others.append(other)
        return other


class FileFinder:
    """Paths start from the table. If they lead nowhere, they start from the one folder where they
    do: one for all, so that a missing file never gets a namesake's place. Only where many rows
    lie in other folders is each looked for by its name, which must then be unique."""

    def __init__(
        self, table: Path, cells: Sequence[str], around: Surroundings, role: str, split: str = ""
    ) -> None:
        self._root, self._around, self._role = table.parent, around, role
        self._names = cache(self._list)
        self._way, self._is_scattered = _Way(), False
        # Images in these splits' folders may be meant. None for any.
        self._splits: set[str | None] | None = {None, "train", split} if split else None
        tried = [cell for cell in cells[:: max(1, len(cells) // _CELLS_TRIED)] if cell]
        found = sum(self.find(cell) is not None for cell in tried)
        if 10 * found <= 9 * len(tried):
            # Thousands of folders may each hold a view1.jpg.
            stride = 1 + sum(map(around.count, tried)) // _CANDIDATES_TRIED
            self._search(table, tried[::stride], split, keeps_way=2 * found > len(tried))

    def find(self, cell: str) -> str | None:
        """The path from the table's folder. Letter case, accents and the extension may differ."""
        if (path := self._follow(cell, self._way)) or not self._is_scattered:
            return path
        ways = self._ways(cell)
        return self._follow(cell, ways[0]) if len(ways) == 1 else None

    def why_not(self, cell: str) -> str:
        """What is wrong with a row whose file was not found."""
        if self._is_scattered and len(ways := self._ways(cell)) > 1:
            return f"could mean the {self._role} in any of {listing(way.base for way in ways)}"
        return f"names this {self._role}, which is missing" if cell else f"has no {self._role}"

    def _search(self, table: Path, cells: Sequence[str], split: str, keeps_way: bool) -> None:
        # Splits often number their files alike, so one's own folder beats one with more matches.
        named = (pair for cell in cells for pair in self._around.named(cell))
        if split and any(survey.tree.folder_of(n).within == split for survey, n in named):
            self._splits = {split}
        ways = [self._ways(cell) for cell in cells]
        votes = Counter(way for own in ways for way in set(own))
        most = max(votes.values(), default=0)
        best = [way for way, count in votes.items() if count == most]
        best = [_Way()] if keeps_way or _Way() in best or not best else best
        for hint in ("train", *_HINTS[self._role]):
            best = [
                w for w in best if any(p.startswith(hint) for p in _parts(folded(w.base)))
            ] or best
        unique = [own[0] for own in ways if len(own) == 1]
        elsewhere = sum(way != best[0] for way in unique)
        is_spread = elsewhere >= max(2, len(cells) / 10) or len(best) > 1
        if is_spread and 2 * len(unique) > sum(map(bool, ways)):
            self._is_scattered = True
        elif len(best) > 1:
            raise InputError(
                f"The files of {table} could be those in any of {listing(w.base for w in best)}. "
                "Begin each path with the right folder."
            )
        else:
            self._way = best[0]

    def _ways(self, cell: str) -> list[_Way]:
        """The ways to the images that match most of the cell's last parts."""
        parts, found = _parts(folded(cell)), list[_Way]()
        for survey, number in self._around.named(cell):
            is_mask = self._role == "image" and survey.annotations.is_mask[number]
            within = survey.tree.folder_of(number).within
            if is_mask or (self._splits is not None and within not in self._splits):
                continue
            own, shared = survey.tree.paths[number].split("/"), 1
            while shared < min(len(own), len(parts)) and folded(own[~shared]) == parts[~shared]:
                shared += 1
            # cat/1.jpg is not dog/1.jpg, and test/1.jpg is not train/1.jpg.
            above = parts[~shared] if shared < len(parts) else ""
            is_other = above in survey.folder_names and shared == 1 < len(own)
            if not is_other and not (within and split_named_in(above) not in (None, within)):
                base = _relative(str(survey.tree.root.joinpath(*own[:-shared])), str(self._root))
                found.append(_Way(base, len(parts) - shared))
        fewest = min((way.dropped for way in found), default=0)
        found = [way for way in found if way.dropped == fewest]
        return found[:1] if self._are_copies(cell, found) else found

    def _are_copies(self, cell: str, ways: Sequence[_Way]) -> bool:
        """Whether they all lead to the same bytes, as when a download holds its images twice."""
        if not 1 < len(ways) <= _MOST_COPIES:
            return False
        first, *others = (self._root / (self._follow(cell, way) or "") for way in ways)
        for path in (first, *others):
            self._around.note(path)
        try:
            return all(filecmp.cmp(first, other, shallow=False) for other in others)
        except OSError:
            return False

    def _follow(self, cell: str, way: _Way) -> str | None:
        cell = "/".join(_parts(cell)[way.dropped :]) if way.dropped else cell
        for spelling in dict.fromkeys((cell, cell.replace("\\", "/"))):
            path = os.path.join(way.base, os.path.expanduser(spelling))  # noqa: PTH111, PTH118
            if self._around.is_file(os.path.join(self._root, path)):  # noqa: PTH118
                return path
        found = "/" if path.startswith("/") else ""
        for part in filter(None, path.split("/")):
            names = [part] if part in (".", "..") else self._names(found).get(folded(part), [])
            names = [part] if part in names else names
            if len(names) > 1:  # NAME.png beside NAME.jpg may be its mask.
                names = [name for name in names if not self._is_mask(found, name)]
            if len(names) != 1:
                return None
            found = os.path.join(found, names[0])  # noqa: PTH118
        return found if self._around.is_file(str(self._root / found)) else None

    def _is_mask(self, folder: str, name: str) -> bool:
        path = os.path.abspath(self._root / folder / name)  # noqa: PTH100
        return self._role == "image" and any(
            survey.annotations.is_mask[n] and os.path.abspath(survey.images.name(n)) == path  # noqa: PTH100
            for survey, n in self._around.named(name)
        )

    def _list(self, folder: str) -> dict[str, list[str]]:
        self._around.note(self._root / folder)
        try:
            names = os.listdir(self._root / folder)  # noqa: PTH208
        except (OSError, ValueError):
            return {}
        found: dict[str, list[str]] = {}
        for name in names:
            found.setdefault(folded(name), []).append(name)
            if is_image_name(name):
                found.setdefault(folded(name.rpartition(".")[0]), []).append(name)
        return found


def _is_neighbour(name: str) -> bool:
    """Whether a folder beside the table's is named like a part of the same data."""
    words = words_of(name)
    return 0 < len(words) <= 3 and bool(_NEIGHBOURS.fullmatch(words[0]))


def _relative(folder: str, start: str) -> str:
    return "" if (path := os.path.relpath(folder, start)) == "." else path.replace(os.sep, "/")


def _parts(path: str) -> list[str]:
    parts = [part for part in re.split(r"[/\\]", path) if part != "."]
    return parts or [""]
