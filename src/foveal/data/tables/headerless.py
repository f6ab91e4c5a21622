"""Lists without a header: what their fields hold says what they are."""

import re
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import TypeAlias

from foveal.data.images.decode import SUFFIXES
from foveal.data.split_names import SPLIT_NAMES
from foveal.data.survey.tree import is_image_name
from foveal.data.tables.records import BLANKS, Record, lines_of, mentions_an_image

Knows: TypeAlias = Callable[[str], bool]
"""Whether a path, with or without its suffix, ends in the name of one of the data's images."""

LONE_FIELD = "value"
"""The name of the only field besides the image. Several are named by their numbers, from 1."""
SAMPLED = 200

_NUMBER = re.compile(r"[-+]?[\d.]+(e[-+]?\d+)?", re.IGNORECASE)
_PATH = re.compile(rf"""(.*?(?:{"|".join(map(re.escape, SUFFIXES))}))"?(?=\s|$)""", re.IGNORECASE)
_LONGEST_PATH = 12  # In words.


def image_field(rows: Sequence[list[str]], knows: Knows) -> int | None:
    """The first field in which most rows name an image."""
    for is_image in (is_image_name, knows):
        for at in range(max(map(len, rows[:20]), default=0)):
            if 2 * sum(at < len(row) and is_image(row[at]) for row in rows[:20]) >= len(rows[:20]):
                return at
    return None


def header_for(rows: Sequence[list[str]], image: int) -> list[str]:
    """Names for the fields of these rows."""
    header = [str(at + 1) for at in range(max(map(len, rows)))]
    for at in range(len(header)):
        cells = [row[at] for row in rows if at < len(row)]
        if at == image:
            header[at] = "image"
        elif "split" not in header and 2 * sum(c.lower() in SPLIT_NAMES for c in cells) > len(
            cells
        ):
            # Alone, "train" or "valid" may be a class.
            if len(header) > 2 or {cell.lower() for cell in cells} <= SPLIT_NAMES.keys():
                header[at] = "split"
        elif "mask" not in header and all(map(is_image_name, cells)):
            header[at] = "mask"
        elif at == 0 and all(map(str.isdigit, cells)) and len({*cells}) == len(cells):
            header[at] = "id"
    if len(fields := [name for name in header if name.isdigit()]) == 1:
        header[header.index(fields[0])] = LONE_FIELD
    return header


def spaced_records(text: str, knows: Knows) -> Iterator[Record]:
    """Both the path and the label may hold spaces, so the path's end is found first."""

    def lines() -> Iterator[tuple[int, list[str], str]]:
        for number, line in enumerate(lines_of(text), 1):
            if (line := line.strip(BLANKS)) and (line[0] != "#" or mentions_an_image(line)):
                yield number, *_cut(line, knows)

    rests = [rest.split() for _, _, rest in islice(lines(), SAMPLED)]
    are_fields = 2 * sum(all(map(_NUMBER.fullmatch, rest)) for rest in rests) > len(rests)
    have_split = all(len(rest) > 1 and rest[-1].lower() in SPLIT_NAMES for rest in rests)
    for number, cells, rest in lines():
        fields = rest.split() if are_fields else rest.rsplit(None, 1) if have_split else [rest]
        yield number, [cell.strip('"') for cell in (*cells, *fields) if cell]


def _cut(line: str, knows: Knows) -> tuple[list[str], str]:
    """The path, after an id if there is one, and the rest of the line."""
    if match := _PATH.match(line):
        lead, _, path = match[1].partition(" ")
        has_id = lead.isdigit() and path and not line[match.end() :]
        # "7 cat.jpg" may be one name.
        is_apart = has_id and ("/" in path or not knows(match[1]))
        return [lead, path.strip()] if is_apart else [match[1]], line[match.end() :].strip(BLANKS)
    ends = [word.end() for word in islice(re.finditer(r"\S+", line), _LONGEST_PATH)]
    if len(ends) > 1:
        guess = ends[0] if all(map(_NUMBER.fullmatch, line.split()[1:])) else ends[-2]
        ends = [next((end for end in reversed(ends) if knows(line[:end].strip('"'))), guess)]
    return [line[: ends[0]]], line[ends[0] :].strip(BLANKS)
