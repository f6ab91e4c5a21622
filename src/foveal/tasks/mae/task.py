"""The loss on hidden patches, and pictures of what the model makes of them."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional

from foveal.data.transforms.normalize import Normalizer
from foveal.errors import InputError
from foveal.protocols import Task
from foveal.rng import derive_each, uniforms
from foveal.tasks.mae import MaeConfig
from foveal.user_loss import UserLoss

_GREY, _WHITE = 127, 255
_LEAST_SIDE = 192


class MaskedModelling(Task):
    """A batch's "label" is each image's index, which fixes its mask outside training."""

    def __init__(
        self,
        normalize: Normalizer,
        config: MaeConfig,
        patch_count: int,
        user_loss: UserLoss | None = None,
    ) -> None:
        if not 0 < int(patch_count * (1 - config.mask_ratio)) < patch_count:
            raise InputError(
                f"With {patch_count} patches, a mask_ratio of {config.mask_ratio} hides them "
                "all. Lower it, or the patch size."
            )
        self.normalize = normalize
        self.config = config
        self.patch_count = patch_count
        self.user_loss = user_loss

    def loss(self, model: nn.Module, batch: Mapping[str, Tensor]) -> Tensor | dict[str, Tensor]:
        prediction, target, _ = output = model(
            self.normalize(batch["image"]), self.config.mask_ratio
        )
        if self.user_loss is not None:
            return self.user_loss(output, self._to_predict(target))
        return self.errors(prediction, target).mean()

    def score(self, model: nn.Module, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        prediction, target, _ = self._with_fixed_masks(model, batch)
        return {"loss": self.errors(prediction, target)}

    def errors(self, prediction: Tensor, target: Tensor) -> Tensor:
        """Each image's mean squared error."""
        target = self._to_predict(target)
        return functional.mse_loss(prediction.float(), target, reduction="none").mean((1, 2))

    def draw(self, model: nn.Module, batch: Mapping[str, Tensor]) -> Tensor:
        """Original, masked and reconstructed, side by side: (n, height, width, 3) uint8."""
        prediction, _, hidden = self._with_fixed_masks(model, batch)
        originals = batch["image"].expand(-1, -1, -1, 3)
        side = round(self.patch_count**0.5)
        # (n, patch, row, column, colour)
        tiles = (
            originals.unflatten(1, (side, -1))
            .unflatten(3, (side, -1))
            .transpose(2, 3)
            .flatten(1, 2)
        )
        rows = torch.arange(len(tiles), device=tiles.device)[:, None]
        if self.config.normalize_targets:
            patches = ((tiles - self.normalize.mean) / self.normalize.std).flatten(2)
            mean, std = _guessed_statistics(patches, hidden, side)
            prediction = prediction * std + mean
        pixels = (
            prediction.float().unflatten(2, tiles.shape[2:]) * self.normalize.std
            + self.normalize.mean
        )
        masked, restored = tiles.clone(), tiles.clone()
        masked[rows, hidden], restored[rows, hidden] = _GREY, pixels.round().clamp(0, 255).byte()

        zoom = -(-_LEAST_SIDE // originals.shape[1])
        panels = []
        for panel in (tiles, masked, restored):
            image = panel.unflatten(1, (side, side)).transpose(2, 3).reshape(originals.shape)
            image = image.repeat_interleave(zoom, 1).repeat_interleave(zoom, 2)
            panels.append(functional.pad(image, (0, 0, 2, 2), value=_WHITE))
        return torch.cat(panels, 2)

    def _to_predict(self, patches: Tensor) -> Tensor:
        if not self.config.normalize_targets:
            return patches
        mean, std = _statistics(patches)
        return (patches - mean) / std

    def _with_fixed_masks(
        self, model: nn.Module, batch: Mapping[str, Tensor]
    ) -> tuple[Tensor, ...]:
        keys = derive_each(0, "mask", batch["label"].cpu().numpy())
        noise = torch.from_numpy(uniforms(keys, "mask", self.patch_count)).float()
        images = self.normalize(batch["image"])
        return tuple(model(images, self.config.mask_ratio, noise.to(images.device)))


def _statistics(patches: Tensor) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(patches, 2, keepdim=True)
    return mean, (variance + 1e-6).sqrt()


def _guessed_statistics(patches: Tensor, hidden: Tensor, side: int) -> tuple[Tensor, ...]:
    """From the visible patches nearby. The true ones would show what the model never knew."""
    places = torch.cartesian_prod(*[torch.arange(float(side), device=patches.device)] * 2)
    nearness = -torch.cdist(places, places).square()[hidden]
    weights = nearness.scatter(
        2, hidden[:, None].expand(-1, hidden.shape[1], -1), -torch.inf
    ).softmax(2)
    return tuple(weights @ statistic for statistic in _statistics(patches))
