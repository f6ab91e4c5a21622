"""The classes of a model or a data set, and how masks encode them."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Annotated, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator

from foveal.data.images.codes import Codes, Colour, nearest, parse_code, spread_colours
from foveal.settings import Settings

IGNORE = 255
"""The class number of pixels that are neither learnt nor scored."""
MOST_CLASSES = 255

_Channel = Annotated[int, Field(ge=0, le=255)]


class Legend(Settings):
    """Values and colours are kept as text, such as "7" and "#9B9B9B"."""

    names: tuple[str, ...] = Field(min_length=2, max_length=MOST_CLASSES)
    colours: tuple[tuple[_Channel, _Channel, _Channel], ...]
    """A distinct one to show each class in."""
    values: tuple[tuple[str, ...], ...]
    """For each class, the values or colours that stand for it in the masks."""
    ignored: tuple[str, ...] = ()
    ignored_names: tuple[str, ...] = ()
    """Ignored classes, which other data may give other values."""
    by_index: bool = False
    """Whether a palette image is read by its indices, and not by their colours."""
    snaps: bool = False
    """Whether an unlisted value counts as the nearest listed one. Otherwise it is ignored."""

    @model_validator(mode="after")
    def _check_classes(self) -> Self:
        if not len(self.names) == len(self.colours) == len(self.values):
            raise ValueError("a legend needs a colour and values for each name")
        if len(set(self.colours)) < len(self.colours):
            raise ValueError("a legend's colours must differ")
        if any(parse_code(text) is None for own in (*self.values, self.ignored) for text in own):
            raise ValueError("a legend's values must be numbers, or colours such as #9B9B9B")
        return self

    @classmethod
    def of_names(cls, names: Sequence[str], first: int = 0) -> Self:
        """The legend in which the classes have the values from `first` on."""
        values = [[str(first + number)] for number in range(len(names))]
        colours = distinct_colours([None] * len(names))
        return cls.parse({"names": names, "colours": colours, "values": values, "by_index": True})

    @property
    def table(self) -> Mapping[int, int]:
        """The class number of each listed code."""
        return _table(self.values, self.ignored)

    def classes_of(self, codes: Codes) -> NDArray[np.uint8]:
        table = self.table
        distinct, places = np.unique(codes, return_inverse=True)
        if self.snaps:
            classes = np.array([*table.values()], np.uint8)[nearest(distinct, [*table])]
        else:
            classes = np.array([table.get(code, IGNORE) for code in distinct.tolist()], np.uint8)
        return classes[places]


def distinct_colours(wanted: Sequence[Colour | None]) -> list[Colour]:
    """These colours, with a new one wherever one is missing or repeats."""
    spare = (colour for colour in spread_colours() if colour not in wanted)
    colours: list[Colour] = []
    for colour in wanted:
        while colour is None or colour in colours:
            colour = next(spare)
        colours.append(colour)
    return colours


@lru_cache
def _table(values: tuple[tuple[str, ...], ...], ignored: tuple[str, ...]) -> Mapping[int, int]:
    rows = [*enumerate(values), (IGNORE, ignored)]
    codes = ((parse_code(text), number) for number, texts in rows for text in texts)
    return {code: number for code, number in codes if code is not None}
