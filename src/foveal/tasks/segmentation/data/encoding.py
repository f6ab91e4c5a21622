"""Decides, over a whole set of masks, which values are meant and which are noise."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from foveal.data.images.codes import COLOURED, colours_of, nearest
from foveal.tasks.segmentation.data.scan import Content

_INNER_SHARE = 0.2
_FEWEST_BLENDS = 4
_RIPPLE = 24
"""How far, in any channel, JPEG moves the pixels of an even patch."""
_RARE_SHARE, _SPECK_SHARE = 0.005, 1e-4
_SPECK_PIXELS = 4
_VOIDS = (255, 65535)
_MANY_MASKS = 20
_MOST_PEAKS_TRIED = 2000
_INDEX_GAP, _SMALL_INDEX = 8, 32


@dataclass(frozen=True)
class Encoding:
    by_index: bool
    """Whether palette images are read by their indices."""
    pixels: Counter[int]
    """Of every code."""
    dominant: list[int]
    """The codes that are meant, in rising order."""
    is_soft: bool
    """Whether the others are blended edges and JPEG's ripples. If not, they are stray colours."""
    palette: dict[int, int]
    """The colour's code of each index, if they are read by index."""
    has_two_objects: bool
    """Whether any one mask holds two codes besides 0."""
    lone: set[int]
    """Rare colours that lie almost wholly in one of many masks, as an unpainted part does."""

    @classmethod
    def of(cls, contents: Sequence[Content], by_index: bool | None = None) -> Self:
        if by_index is None:
            by_index = _are_indexed(contents)
        pixels, inner, most, masks = (Counter[int]() for _ in range(4))
        for content in contents:
            rows = zip(content.read_as(by_index), content.pixels, content.inner, strict=True)
            for code, count, inside in rows:
                pixels[code] += count
                inner[code] += inside
                most[code] = max(most[code], count)
                masks[code] += 1
        solid = {code for code, count in pixels.items() if inner[code] >= _INNER_SHARE * count}
        lossy = sum(content.is_lossy for content in contents)
        is_soft = 2 * lossy > len(contents) or _is_blended(pixels, solid)
        usual = {code for code, count in masks.items() if count > max(1, len(contents) / 10)}
        least = max(_SPECK_SHARE * pixels.total(), _SPECK_PIXELS * len(contents))
        specks = {code for code, count in pixels.items() if code not in solid and count < least}
        dominant = (
            _peaks(pixels, solid) if is_soft else _without_strays(pixels, solid, usual, specks)
        )
        lone = set[int]()
        if len(contents) >= _MANY_MASKS and max(dominant) >= COLOURED:
            lone = {c for c in _rare(pixels) & {*dominant} if most[c] >= 0.9 * pixels[c]}
        palette = dict(_palette_entries(contents)) if by_index else {}
        has_two = any(len({*content.read_as(by_index)} - {0}) > 1 for content in contents)
        return cls(by_index, pixels, sorted(dominant), is_soft, palette, has_two, lone)

    @property
    def in_colour(self) -> bool:
        return max(self.dominant) >= COLOURED

    @property
    def is_mixed_binary(self) -> bool:
        """Whether some masks give their object as 1, and the others as 255."""
        return self.dominant == [0, 1, 255] and not self.has_two_objects

    @property
    def voids(self) -> set[int]:
        """The codes that by custom mark unlabelled pixels: 255 beside class numbers, and -1."""
        voids = {code for code in self.dominant if code < 0 or code in _VOIDS}
        rest = [code for code in self.dominant if code not in voids]
        if len(rest) < 2 or self.in_colour or self.is_mixed_binary:
            return set()
        # Levels such as 0, 128 and 255 are spread out to be seen, and are all classes.
        are_numbers = rest[-1] <= _SMALL_INDEX or np.median(np.diff(rest)) <= _INDEX_GAP
        if not are_numbers:
            return set()
        return voids - {255} if rest[-1] > 255 else voids

    def found_as(self, code: int) -> int:
        """The code that stands for this one in the masks. JPEG shifts even a flat colour."""
        return near_miss(code, self.dominant) if self.is_soft else code

    def share(self, codes: Iterable[int]) -> float:
        return sum(self.pixels[code] for code in set(codes)) / self.pixels.total()


def near_miss(code: int, among: Sequence[int]) -> int:
    """The closest of these codes if it is within a ripple, and otherwise the code itself."""
    closest = among[nearest(np.array([code]), among)[0]]
    return closest if _neighbours(code, [closest]) else code


def _palette_entries(contents: Sequence[Content]) -> set[tuple[int, int]]:
    """Each index that is used, with each colour that it has."""
    indexed = (each for each in contents if each.indices is not None)
    return {pair for each in indexed for pair in zip(each.read_as(True), each.codes, strict=True)}


def _are_indexed(contents: Sequence[Content]) -> bool:
    """Indices mean something if all palettes agree, and the masks without one use them too."""
    entries = _palette_entries(contents)
    if not entries or len(dict(entries)) < len(entries):
        return False
    plain = {code for each in contents if each.indices is None for code in each.codes}
    indices, colours = map(set, zip(*entries, strict=True))
    return max(plain, default=0) < COLOURED and len(plain & indices) >= len(plain & colours)


def _is_blended(pixels: Counter[int], solid: Collection[int]) -> bool:
    """Whether most codes occur only along edges, in a set whose codes lie far apart."""
    blends = [count for code, count in pixels.items() if code not in solid]
    are_many = len(blends) >= max(_FEWEST_BLENDS, len(solid))
    highest = max((code for code in pixels if code not in _VOIDS), default=0)
    return are_many and 2 * sum(blends) < pixels.total() and highest > 4 * _RIPPLE


def _peaks(pixels: Counter[int], solid: Collection[int]) -> list[int]:
    """The codes that fill patches, and are commoner than all that are near them."""
    codes, counts = np.array(pixels.most_common(_MOST_PEAKS_TRIED)).T
    colours = colours_of(codes)
    tops = [
        at
        for at, colour in enumerate(colours)
        if not (np.abs(colours[:at] - colour).max(1) <= _RIPPLE).any()
    ]
    peaks = [at for at in tops if at == 0 or codes[at] in solid]
    if len(peaks) == 1 and tops[1:]:  # Thin lines fill no patch.
        peaks.append(
            max(tops, key=lambda at: counts[at] * np.square(colours[at] - colours[0]).sum())
        )
    return [int(codes[at]) for at in peaks]


def _without_strays(
    pixels: Counter[int], solid: Collection[int], usual: Collection[int], specks: set[int]
) -> list[int]:
    """A rare class number is a class. A rare colour or grey is a slip if a near miss, or specks."""
    rare = _rare(pixels)
    common = [code for code in pixels if code not in rare]
    # Where even common colours lie close, they are class numbers in one channel.
    are_apart = all(_neighbours(code, common) == 1 for code in common)
    levels = pixels.keys() - specks - {0}
    are_greys = are_apart and 255 in common and all(_SMALL_INDEX < c < 256 for c in levels)
    if max(pixels) < COLOURED and not are_greys:
        return list(pixels)

    def is_stray(code: int) -> bool:
        is_specks = code in specks or (code not in solid and code not in usual)
        return is_specks or (are_apart and _neighbours(code, common) > 0)

    kept = common + [code for code in rare if not is_stray(code)]
    return kept if len(kept) > 1 else list(pixels)


def _rare(pixels: Counter[int]) -> set[int]:
    least = _RARE_SHARE * pixels.total()
    return {code for code, count in pixels.items() if count < least}


def _neighbours(code: int, among: Sequence[int]) -> int:
    """How many of these codes are within a ripple of this one."""
    distances = np.abs(colours_of(np.array(among, np.int64)) - colours_of(np.array(code)))
    return int(np.count_nonzero(distances.max(1) <= _RIPPLE))
