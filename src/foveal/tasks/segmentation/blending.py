"""Joins tiles' logits and resamples them to the image's own size, a strip of rows at a time.

Logits are (rows, columns, classes). No more than one row of tiles is ever held.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import chain

import torch
from torch import Tensor

from foveal.data.loading.loader import to_device
from foveal.data.transforms.geometry import Size
from foveal.tasks.segmentation.tiling import Tiling

_VALUES_IN_A_STRIP = 2**23


def strips_of(tiles: Iterator[Tensor], tiling: Tiling, size: Size) -> Iterator[Tensor]:
    """Takes one image's tiles from `tiles`, and yields its logits at `size` from the top down."""
    first, scaled = next(tiles), tiling.scaled(size)
    stride = tiling.tile[1] // len(first)
    lefts, tops = ([start // stride for start in axis] for axis in tiling.starts(scaled))
    strips = _blend(chain([first], tiles), lefts, tops, first)
    return _resample(strips, (scaled[0] / stride, scaled[1] / stride), size)


def _blend(
    tiles: Iterator[Tensor], lefts: Sequence[int], tops: Sequence[int], like: Tensor
) -> Iterator[Tensor]:
    height, width, classes = like.shape
    across, down = to_device((_shares(lefts, width), _shares(tops, height)), like.device)
    unfinished = like[:0, :1]
    for row, top in enumerate(tops):
        total = like.new_zeros(height, lefts[-1] + width, classes)
        total[: len(unfinished)] = unfinished
        for column, left in enumerate(lefts):
            shares = down[row, :, None, None] * across[column, :, None]
            total[:, left : left + width].addcmul_(next(tiles), shares)
        finished = tops[row + 1] - top if row + 1 < len(tops) else height
        yield total[:finished]
        unfinished = total[finished:]


def _shares(starts: Sequence[int], length: int) -> Tensor:
    """Each tile's share of its places. It fades towards its edges, so that no seam shows."""
    places = torch.arange(length)
    window = torch.minimum(places, length - 1 - places) + 0.5
    covered = torch.tensor(starts)[:, None] + places
    weights = window.expand_as(covered)
    totals = torch.zeros(starts[-1] + length).index_add_(0, covered.flatten(), weights.flatten())
    return weights / totals[covered]


def _resample(
    strips: Iterator[Tensor], extent: tuple[float, float], size: Size
) -> Iterator[Tensor]:
    """Bilinear, as `interpolate`. The image covers `extent` of the logits; the rest is padding."""
    columns, rows = _Taps(extent[0], size[0]), _Taps(extent[1], size[1])
    done, top, last_row = 0, 0, None
    for strip in strips:
        # An output row may lie between two strips.
        held = strip if last_row is None else torch.cat([last_row, strip])
        first, top, last_row = top - (len(held) - len(strip)), top + len(strip), strip[-1:]
        ready = int((rows.after < top).sum())
        step = max(1, _VALUES_IN_A_STRIP // (size[0] * strip.shape[2]))
        for start in range(done, ready, step):
            part = slice(start, min(ready, start + step))
            low, high = int(rows.before[part][0]), int(rows.after[part][-1])
            wide = columns.apply(held[low - first : high - first + 1], 1)
            yield rows.apply(wide, 0, part, low)
        done = ready


class _Taps:
    """The two places that each output along an axis lies between."""

    def __init__(self, extent: float, count: int) -> None:
        last = math.ceil(extent) - 1
        places = ((torch.arange(count).double() + 0.5) * extent / count - 0.5).clamp(0, last)
        self.before, self.after = places.long(), (places.long() + 1).clamp(max=last)
        self._weights = places.frac().float()

    def apply(self, x: Tensor, axis: int, part: slice = slice(None), first: int = 0) -> Tensor:
        before, after = (
            x.index_select(axis, to_device(places[part] - first, x.device))
            for places in (self.before, self.after)
        )
        weights = self._weights[part].view(-1, *[1] * (2 - axis))
        return before.lerp_(after, to_device(weights, x.device))
