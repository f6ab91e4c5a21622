"""A bilinear upsampling and then a padded 3 x 3 convolution, in a cheaper order.

Upsampling treats all channels alike, so each of the nine taps can mix the channels first, on a
quarter of the pixels. Small matrices then upsample, shift and add the products along each axis.
"""

import math
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import functional

# Small enough for a tile's nine products to stay in cache, large enough that its rim is little.
_TILE = 60


def upsampled_conv(
    pixels: Tensor,
    weight: Tensor,
    size: Sequence[int],
    align_corners: bool = False,
    finish: Callable[[Tensor], Tensor] = lambda tile: tile,
) -> Tensor:
    """`finish` acts on each pixel alone, and gets each tile while that is still in cache."""
    taps = weight.permute(3, 2, 0, 1).flatten(0, 2)
    columns, bands = list(_tiles(pixels.shape[3], size[1], align_corners, pixels)), []
    for rows, down in _tiles(pixels.shape[2], size[0], align_corners, pixels):
        band, tiles = pixels.permute(0, 2, 3, 1)[:, rows], []
        for span, across in columns:
            x = functional.linear(band[:, :, span].contiguous(), taps)
            # (batch, row, column and its tap, the row's tap and channel)
            x = across @ torch.unflatten(x, 3, (3, -1)).flatten(2, 3)
            # (batch, row and its tap, new column and channel)
            x = down @ torch.unflatten(x, 3, (3, -1)).transpose(2, 3).flatten(3).flatten(1, 2)
            x = torch.unflatten(x, 2, (len(across), -1))
            tiles.append(finish(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1))
        bands.append(torch.cat(tiles, 2))
    return torch.cat(bands, 1).permute(0, 3, 1, 2)


def _tiles(old: int, new: int, align_corners: bool, like: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Along one axis, each tile's inputs and the matrix from their three taps to its outputs."""
    stride = (old - 1) / max(1, new - 1) if align_corners else old / new
    origin = 0 if align_corners else stride / 2 - 0.5
    sources = [min(max(origin + stride * place, 0), old - 1) for place in range(new)]
    for start in range(0, new, _TILE):
        places = range(start - 1, min(start + _TILE, new) + 1)
        within = sources[max(0, places.start) : places.stop]
        first, last = math.floor(within[0]), math.ceil(within[-1])
        # The convolution's padding lies far from every input.
        at = [sources[place] - first if 0 <= place < new else -2 for place in places]
        exact = torch.promote_types(like.dtype, torch.float32)
        distances = like.new_tensor(at, dtype=exact)[:, None] - torch.arange(
            last - first + 1, device=like.device
        )
        upsample = (1 - distances.abs()).clamp(min=0).to(like.dtype)
        shifted = torch.stack([upsample[:-2], upsample[1:-1], upsample[2:]], 2)
        yield slice(first, last + 1), shifted.flatten(1)
