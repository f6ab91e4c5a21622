"""A net for small images in the manner of the CIFAR-10 speed runs (Jordan, 2024)."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

_EPSILON = 5e-4


class WhitenedCNN(nn.Module):
    """A fixed layer decorrelates 3 x 3 patches, and each stage pools after its first convolution.

    Args:
        filters: How many directions of the patches are kept. Grey ones have only nine.
    """

    whitening: Tensor

    def __init__(
        self, num_classes: int = 10, widths: Sequence[int] = (32, 64, 128), filters: int = 16
    ) -> None:
        super().__init__()
        if not 0 < filters <= 27:
            raise ValueError("filters must be from 1 to 27")
        self.register_buffer("whitening", nn.init.orthogonal_(torch.empty(filters, 3, 3, 3)))
        self.stages = nn.Sequential(*(_stage(*pair) for pair in pairwise((2 * filters, *widths))))
        self.head = nn.Linear(widths[-1], num_classes) if num_classes else nn.Identity()

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.head(self.forward_intermediates(images)[0].mean((2, 3)))
        return logits

    def forward_intermediates(self, images: Tensor, *_: object, **__: object) -> list[Tensor]:
        # With both signs, the ReLU loses nothing.
        kernels = torch.cat([self.whitening, -self.whitening])
        return [self.stages(functional.conv2d(images, kernels, padding=1).relu_())]

    def get_classifier(self) -> nn.Module:
        return self.head

    @torch.no_grad()
    def fit_whitening(self, images: Tensor) -> None:
        """Sets the whitening filters from a batch of normalised training images."""
        patches = functional.unfold(images, 3, padding=1).mT.flatten(0, 1).double()
        variances, directions = torch.linalg.eigh(patches.T @ patches / len(patches))
        strongest = (directions / (variances + _EPSILON).sqrt()).T[-len(self.whitening) :]
        self.whitening.copy_(strongest.reshape(self.whitening.shape))


def _stage(narrow: int, wide: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(narrow, wide, 3, padding=1, bias=False),
        nn.MaxPool2d(2, ceil_mode=True),
        nn.BatchNorm2d(wide),
        nn.ReLU(inplace=True),
        nn.Conv2d(wide, wide, 3, padding=1, bias=False),
        nn.BatchNorm2d(wide),
        nn.ReLU(inplace=True),
    )
