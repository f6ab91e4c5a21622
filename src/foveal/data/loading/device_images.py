"""Small images that are held on the GPU, and shifted and flipped there."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from foveal.data.images.decode import Pixels

# The rest of the GPU's memory is the model's.
_LARGEST_SHARE = 1 / 8
_IMAGES_COPIED_AT_ONCE = 4096


class DeviceImages:
    """Holds the images with a black border, so that one gather picks, shifts and flips a batch."""

    def __init__(self, pixels: Pixels, border: int, device: torch.device) -> None:
        _, self._height, self._width, _ = pixels.shape
        self._border = border
        self._padded = torch.zeros(_padded_shape(pixels, border), dtype=torch.uint8, device=device)
        inner = self._padded[:, border : border + self._height, border : border + self._width]
        for start in range(0, len(pixels), _IMAGES_COPIED_AT_ONCE):
            part = slice(start, start + _IMAGES_COPIED_AT_ONCE)
            inner[part] = torch.from_numpy(pixels[part].copy()).to(device)

    @staticmethod
    def fit(pixels: Pixels, border: int, device: torch.device) -> bool:
        if device.type != "cuda":
            return False
        room = _LARGEST_SHARE * torch.cuda.get_device_properties(device).total_memory
        return bool(np.prod(_padded_shape(pixels, border)) <= room)

    def take(
        self, indices: NDArray[np.int64], shifts: NDArray[np.int64], flips: NDArray[np.bool_]
    ) -> Tensor:
        """The bits that `shift_each` and then `mirror` would give."""
        left, top = (shifts.T + self._border)[:, :, None]
        rows, columns = top + np.arange(self._height), left + np.arange(self._width)
        columns[flips] = columns[flips, ::-1]
        table = torch.from_numpy(np.concatenate([indices[:, None], rows, columns], 1))
        table = table.pin_memory().to(self._padded.device, non_blocking=True)
        image, row, column = table.split_with_sizes([1, self._height, self._width], 1)
        return self._padded[image[:, :, None], row[:, :, None], column[:, None]]


def _padded_shape(pixels: Pixels, border: int) -> tuple[int, ...]:
    count, height, width, channels = pixels.shape
    return count, height + 2 * border, width + 2 * border, channels
