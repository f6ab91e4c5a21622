"""The roles of a table's columns, and its rows by those roles."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from foveal.errors import InputError, listing

_GROUPS = "patient subject case person video scene lesion study slide sequence session group"
# For each role, the usual names of its column, best first.
USUAL_NAMES = {
    "image": (
        "imagepath imgpath filepath path filename imagefile imagename imgname file fname "
        "image img photo picture imageid imgid id"
    ),
    "label": (
        "label labels classname labelname class classes category categories target tags tag "
        "classid labelid categoryid species breed y predictionstring"
    ),
    "split": "split subset set partition",
    "group": " ".join(
        group + ending for group in _GROUPS.split() for ending in ("id", "no", "number", "name", "")
    ),
    "text": "text sentence sentences sent expression phrase prompt query caption description",
    "mask": "mask maskpath maskfile maskfilename maskname segmentation",
    "category": "category class label",
}
IDENTIFIER = re.compile(r"(?i:(^|[\W_])(u?id|idx|index|key|k?fold)|unnamed: 0)$|[a-z]I[dD]$")
"""Matches the names of columns that number or identify the rows."""
OBJECT_CLASS = "object_class"
"""A column of this name holds the class of a box, and never that of an image."""


class MissingColumns(InputError):
    pass


class Row(NamedTuple):
    line: int
    cells: dict[str, tuple[str, ...] | str]
    """By role. Only JSON can hold a list."""
    fault: str | None = None
    others: dict[str, str] | None = None
    """The cells that have no role, by their column's name, if they were asked for."""

    def text(self, role: str) -> str:
        cell = self.cells.get(role, "")
        return cell if isinstance(cell, str) else " ".join(cell)

    def texts(self, role: str) -> tuple[str, ...]:
        cell = self.cells.get(role, "")
        return tuple(filter(None, (cell,) if isinstance(cell, str) else cell))


class Columns(NamedTuple):
    """The roles that a reader wants, and the user's own names for any of them."""

    required: Sequence[str]
    optional: Sequence[str]
    named: Mapping[str, str]
    with_others: bool = False
    encoding: str | None = None
    """The table's, if the user named it."""

    def match(self, header: Sequence[str]) -> dict[str, int] | None:
        """Each role's position, or None if this is not the header."""
        keys, places = [column_key(cell) for cell in header], dict[str, int]()
        # Of Spacing[x,y] without quotes, the second half is not the label y.
        usual = [
            "" if "]" in cell and "[" not in cell else k
            for k, cell in zip(keys, header, strict=True)
        ]
        for role in sorted((*self.required, *self.optional), key=lambda r: r not in self.named):
            names = (
                [column_key(self.named[role])] if role in self.named else USUAL_NAMES[role].split()
            )
            among = keys if role in self.named else usual
            free = (among.index(name) for name in names if name in among)
            if (place := next((p for p in free if p not in places.values()), None)) is not None:
                places[role] = place
            elif role in self.required or role in self.named:
                return None
        return places

    def naming(self, **names: str) -> "Columns":
        """With these names for the wanted roles that the user has not named."""
        wanted = {r: name for r, name in names.items() if r in (*self.required, *self.optional)}
        return self._replace(named={**wanted, **self.named})

    def refusal(self, path: Path, header: Iterable[str]) -> MissingColumns:
        roles = [role for role in self.optional if role in self.named]
        wanted = [self.named.get(role, role) for role in (*self.required, *roles)]
        example = " ".join(f"{role}=NAME" for role in self.required)
        numbers = ", or target=NAME for numbers to predict" * ("label" in self.required)
        return MissingColumns(
            f"{path} should have columns for {listing(wanted)}, but has: "
            f"{listing(header, 12) or 'nothing'}. Name yours with --columns {example}{numbers}."
        )


def column_key(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def column_for(role: str, names: Iterable[str]) -> str | None:
    """The best of these names for a role."""
    keys = {column_key(name): name for name in names}
    return next((keys[key] for key in USUAL_NAMES[role].split() if key in keys), None)
