"""A net for small images in the manner of the CIFAR-10 speed runs (Jordan, 2024)."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

_EPSILON = 5e-4


class WhitenedCNN(nn.Module):
    """A fixed layer decorrelates patches, and each stage pools after its first convolution.

    Args:
        filters: How many directions of the patches are kept. Grey ones have only nine, or
            four if `compact`.
        compact: Whitens 2 x 2 patches in place of 3 x 3 and rounds every map's size down, which
            saves a quarter or more of the time. Its stages are residual and start as the identity.
        tta: Whether evaluation averages the features of four views, at four times the cost: the
            image and its mirror image, each also shifted by a pixel.
    """

    whitening: Tensor

    def __init__(
        self,
        num_classes: int = 10,
        widths: Sequence[int] = (32, 64, 128),
        filters: int | None = None,
        compact: bool = False,
        tta: bool = False,
    ) -> None:
        super().__init__()
        self.patch, self.padding, self.tta = (2, 0, tta) if compact else (3, 1, tta)
        filters = (12 if compact else 16) if filters is None else filters
        if not 0 < filters <= 3 * self.patch**2:
            raise ValueError(f"filters must be from 1 to {3 * self.patch**2}")
        kernels = torch.empty(filters, 3, self.patch, self.patch)
        self.register_buffer("whitening", nn.init.orthogonal_(kernels))
        stage = _compact_stage if compact else _stage
        self.stages = nn.Sequential(*(stage(*pair) for pair in pairwise((2 * filters, *widths))))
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
        return [self.stages(functional.conv2d(images, kernels, padding=self.padding).relu_())]

    def get_classifier(self) -> nn.Module:
        return self.head

    @torch.no_grad()
    def fit_whitening(self, images: Tensor) -> None:
        """Sets the whitening filters from a batch of normalised training images."""
        patches = functional.unfold(images, self.patch, padding=self.padding)
        patches = patches.mT.flatten(0, 1).double()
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


class _Residual(nn.Sequential):
    def forward(self, maps: Tensor) -> Tensor:
        change: Tensor = super().forward(maps)  # type: ignore[no-untyped-call]
        return maps + change


def _compact_stage(narrow: int, wide: int) -> nn.Sequential:
    return nn.Sequential(
        _identity_conv(narrow, wide),
        nn.MaxPool2d(2),
        nn.BatchNorm2d(wide),
        nn.ReLU(inplace=True),
        _Residual(_identity_conv(wide, wide), nn.BatchNorm2d(wide), nn.ReLU(inplace=True)),
    )


def _identity_conv(narrow: int, wide: int) -> nn.Conv2d:
    """Its first outputs start as copies of its inputs."""
    conv = nn.Conv2d(narrow, wide, 3, padding=1, bias=False)
    nn.init.dirac_(conv.weight[:narrow])
    return conv
