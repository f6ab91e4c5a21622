"""Finds the files that a table's cells name."""

import os
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from foveal.data.images.decode import SUFFIXES
from foveal.data.names import normal_name
from foveal.data.split_names import split_named_in
from foveal.errors import InputError, listing

_CELLS_TRIED = 50
_FOLDERS_TRIED = 200


class FileFinder:
    """Paths start from the table. If they lead nowhere, they start from the one folder near it
    where they do: one folder for all, so that a missing file never gets a namesake's place."""

    def __init__(self, table: Path, cells: Sequence[str], hints: Sequence[str]) -> None:
        """`hints` are names that the right folder is likely to begin with, the split's first."""
        self._root = table.parent
        self._names = cache(self._list)
        tried = cells[:: max(1, len(cells) // _CELLS_TRIED)]
        self._base = ""
        if 2 * sum(self.find(cell) is not None for cell in tried) <= len(tried):
            self._base = self._vote(table, tried, hints)

    def find(self, cell: str) -> str | None:
        """The path from the table's folder. Letter case, accents and the extension may differ."""
        for spelling in dict.fromkeys((cell, cell.replace("\\", "/"))):
            path = os.path.join(self._base, os.path.expanduser(spelling))  # noqa: PTH111, PTH118
            if os.path.isfile(os.path.join(self._root, path)):  # noqa: PTH113, PTH118
                return path
        found = "/" if path.startswith("/") else ""
        for part in filter(None, path.split("/")):
            names = [part] if part in (".", "..") else self._names(found).get(_key(part), [])
            if len(names) != 1:
                return None
            found = os.path.join(found, names[0])  # noqa: PTH118
        return found if (self._root / found).is_file() else None

    def _vote(self, table: Path, cells: Sequence[str], hints: Sequence[str]) -> str:
        near = self._folders("")
        votes = {}
        for folder in ["", *near, *(f for top in near for f in self._folders(top)), ".."]:
            self._base = folder
            if count := sum(self.find(cell) is not None for cell in cells):
                votes[folder] = count
        # Splits often number their files alike, so one's own folder beats one with more matches.
        split = split_named_in(hints[0])
        votes = {f: n for f, n in votes.items() if split and split_named_in(f) == split} or votes
        best = [folder for folder, count in votes.items() if count == max(votes.values())]
        if "" in best:
            return ""
        for hint in map(_key, hints):
            best = [f for f in best if any(p.startswith(hint) for p in _key(f).split("/"))] or best
        if len(best) > 1:
            raise InputError(
                f"The files of {table} could be those in any of {listing(best)}. "
                "Begin each path with the right folder."
            )
        return best[0] if best else ""

    def _folders(self, within: str) -> list[str]:
        names = {name for names in self._names(within).values() for name in names}
        paths = (f"{within}/{name}".lstrip("/") for name in sorted(names) if "." not in name)
        return [path for path in paths if (self._root / path).is_dir()][:_FOLDERS_TRIED]

    def _list(self, folder: str) -> dict[str, list[str]]:
        try:
            names = os.listdir(self._root / folder)  # noqa: PTH208
        except (OSError, ValueError):
            return {}
        found: dict[str, list[str]] = {}
        for name in names:
            found.setdefault(_key(name), []).append(name)
            if name.lower().endswith(SUFFIXES):
                found.setdefault(_key(name.rpartition(".")[0]), []).append(name)
        return found


def _key(name: str) -> str:
    return normal_name(name).casefold()
