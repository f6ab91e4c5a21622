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
        tta: Whether evaluation averages the features of four views, at four times the cost: the
            image and its mirror image, each also shifted by a pixel.
    """

    whitening: Tensor

    def __init__(
        self,
        num_classes: int = 10,
        widths: Sequence[int] = (32, 64, 128),
        filters: int = 16,
        tta: bool = False,
    ) -> None:
        super().__init__()
        if not 0 < filters <= 27:
            raise ValueError("filters must be from 1 to 27")
        self.tta = tta
        self.register_buffer("whitening", nn.init.orthogonal_(torch.empty(filters, 3, 3, 3)))
        self.stages = nn.Sequential(*(_stage(*pair) for pair in pairwise((2 * filters, *widths))))
        self.head = nn.Linear(widths[-1], num_classes) if num_classes else nn.Identity()

    def forward(self, images: Tensor) -> Tensor:
        if self.tta and not self.training:
            features = torch.stack([self._features(view) for view in four_views(images)]).mean(0)
        else:
            features = self._features(images)
        logits: Tensor = self.head(features)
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

    def _features(self, images: Tensor) -> Tensor:
        return self.forward_intermediates(images)[0].mean((2, 3))


def four_views(images: Tensor) -> list[Tensor]:
    # A shift changes which pixels are pooled together, so each view makes other mistakes.
    shifted = functional.pad(images[..., :-1, :-1], (1, 0, 1, 0), mode="replicate")
    other_way = functional.pad(images[..., 1:, 1:], (0, 1, 0, 1), mode="replicate")
    return [images, images.flip(-1), shifted, other_way.flip(-1)]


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
