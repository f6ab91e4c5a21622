"""Whether folders' names look like classes, or like places to keep files in."""

import re
from collections.abc import Sequence

from foveal.data.split_names import is_generic

_CLASS_WORDS = {"class", "classes", "label", "category", "grade", "level", "stage", "type", "digit"}


def are_serial(names: Sequence[str]) -> bool:
    """Whether they differ only in numbers and single letters, as dates and batch_a do."""
    return len(_skeletons(names)) == 1 or all(map(is_generic, names))


def are_parts(names: Sequence[str]) -> bool:
    """Whether they are serial, and under a word that classes would hardly have, as Tile 1 is."""
    if not are_serial(names):
        return False
    words = {word for skeleton in _skeletons(names) for word in skeleton}
    return bool(words) and not words & _CLASS_WORDS


def _skeletons(names: Sequence[str]) -> set[tuple[str, ...]]:
    def skeleton(name: str) -> tuple[str, ...]:
        shortest = 3 if any(map(str.isdigit, name)) else 2
        return tuple(
            w
            for w in re.findall(r"[^\W\d_]+", name.lower())
            if len(w) >= shortest or not w.isascii()
        )

    return set(map(skeleton, names))
