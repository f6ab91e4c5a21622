"""Gives the masks' values their names, from a list that fits them or from the user."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from foveal.data.class_files import Listed
from foveal.data.images.codes import parse_code
from foveal.errors import InputError
from foveal.tasks.segmentation.data.encoding import Encoding
from foveal.tasks.segmentation.mask_config import CITYSCAPES

_BACKGROUND = re.compile(r"[\W_]*(background|bg|unlabell?ed|void|none|other)[\W_]*", re.IGNORECASE)
_VOID = re.compile(r"ignore|void|unlabell?ed|border|boundary", re.IGNORECASE)
LABELME_VOID = "__ignore__"
# The 19 classes that the benchmark scores (Cordts et al., 2016), by their ids in labelIds files.
_CITYSCAPES = (
    "7=road,8=sidewalk,11=building,12=wall,13=fence,17=pole,19=traffic light,20=traffic sign,"
    "21=vegetation,22=terrain,23=sky,24=person,25=rider,26=car,27=truck,28=bus,31=train,"
    "32=motorcycle,33=bicycle"
)


class Named(NamedTuple):
    """One code of a class. Several may have the same name."""

    code: int
    name: str
    colour: int | None = None


def given_names(pairs: Sequence[str], encoding: Encoding) -> list[Named]:
    """The classes of the setting `classes`."""
    named: dict[int, Named] = {}
    for pair in _CITYSCAPES.split(",") if tuple(pairs) == (CITYSCAPES,) else pairs:
        value, _, name = pair.partition("=")
        if (code := code_in_masks(value, encoding)) is None:
            raise InputError(
                f"segmentation.classes has '{value}', which is neither a value such as 7 nor a "
                "colour such as #9B9B9B."
            )
        if named.setdefault(code, Named(code, name.strip())).name != name.strip():
            raise InputError(f"segmentation.classes gives {value} two names.")
    return list(named.values())


def code_in_masks(text: str, encoding: Encoding) -> int | None:
    """The code that a typed value or colour has in these masks. None for any other text."""
    if (code := parse_code(text)) is None:
        return None
    return _of_colour(code, encoding) if "#" in text else encoding.found_as(code)


def fitted_names(listed: Sequence[Listed], encoding: Encoding) -> list[Named]:
    """The list's classes with their codes. Empty unless it fits, as a wrong name misleads."""
    listed = [each for each in listed if each.name != LABELME_VOID]
    found = set(encoding.dominant) - encoding.voids
    for codes in _ways_to_read(listed, encoding) if listed else ():
        named = [Named(code, e.name, e.colour) for code, e in zip(codes, listed, strict=True)]
        # Nearly every list has a 0 or a black, so those are no evidence.
        if 2 * len(found.intersection(codes) - {0}) >= max(1, len(found - {0})):
            return [n for n in named if not (n.code in encoding.voids and _VOID.search(n.name))]
    return []


def _ways_to_read(listed: Sequence[Listed], encoding: Encoding) -> Iterator[Sequence[int]]:
    colours = [each.colour for each in listed if each.colour is not None]
    values = [each.value for each in listed if each.value is not None]
    if len(colours) == len(listed) and (encoding.in_colour or not encoding.by_index):
        # Among plain values, a list's colours are for display unless it has all of them.
        codes = [encoding.found_as(colour) for colour in colours]
        if encoding.in_colour or set(encoding.dominant) <= set(codes):
            yield codes
    if encoding.in_colour:
        return
    if len(colours) == len(listed) and encoding.palette:
        codes = [_of_colour(colour, encoding) for colour in colours]
        if 2 * len({*codes} & {*encoding.dominant}) > len(encoding.dominant):
            yield codes
    if len(values) == len(listed):
        yield [encoding.found_as(value) for value in values]
    elif values:
        return
    found = [code for code in encoding.dominant if code not in encoding.voids]
    has_background = bool(_BACKGROUND.fullmatch(listed[0].name))
    if found == [0, 255] and len(listed) == 1 + has_background:
        yield found[-len(listed) :]
    elif values:
        return
    elif found[-1] == len(listed) - 1 or (found[-1] < len(listed) and has_background):
        # A list in alphabetical order, with the background somewhere in it, gives no numbers.
        if not any(each.name.lower() == "background" for each in listed[1:-1]):
            yield range(len(listed))
    elif found[-1] == len(listed) and (found[0] > 0 or not has_background):
        yield range(1, len(listed) + 1)


def _of_colour(colour: int, encoding: Encoding) -> int:
    indices = [index for index, own in encoding.palette.items() if own == colour]
    return min(indices) if indices else encoding.found_as(colour)
