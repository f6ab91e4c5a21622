"""The last step of preprocessing, done on the device: uint8 is a quarter of the traffic."""

import torch
from torch import Tensor

from foveal.data.config import Preprocessing


class Normalizer:
    def __init__(self, preprocessing: Preprocessing, channels_last: bool) -> None:
        self.mean = torch.tensor(preprocessing.mean) * 255
        self.std = torch.tensor(preprocessing.std) * 255
        self.channels_last = channels_last

    def __call__(self, images: Tensor) -> Tensor:
        """(n, height, width, 1 or 3) uint8 to (n, 3, height, width) float32."""
        if self.mean.device != images.device:
            self.mean, self.std = self.mean.to(images.device), self.std.to(images.device)
        normalized = (images - self.mean).div_(self.std).permute(0, 3, 1, 2)
        return normalized if self.channels_last else normalized.contiguous()
