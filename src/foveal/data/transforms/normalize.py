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
        """Converts (n, height, width, 1 or 3) uint8 to (n, 3, height, width) float32."""
        if self.mean.device != images.device:
            self.mean, self.std = self.mean.to(images.device), self.std.to(images.device)
        if images.is_cuda:  # It converts while it subtracts, which spares a pass.
            pixels = (images - self.mean).div_(self.std)
        else:
            # Along whole rows: a CPU does not vectorise an inner loop over three channels.
            width = images.shape[2]
            rows = images.expand(-1, -1, -1, 3).flatten(2).to(torch.float32, copy=True)
            rows.sub_(self.mean.repeat(width)).div_(self.std.repeat(width))
            pixels = rows.unflatten(2, (width, 3))
        normalized = pixels.permute(0, 3, 1, 2)
        return normalized if self.channels_last else normalized.contiguous()

    def invert(self, images: Tensor) -> Tensor:
        """Converts back to (n, height, width, 3) uint8, for pictures."""
        mean, std = self.mean.to(images.device), self.std.to(images.device)
        return (images.permute(0, 2, 3, 1) * std + mean).round().clamp(0, 255).byte()
