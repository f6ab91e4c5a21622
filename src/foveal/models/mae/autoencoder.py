"""The encoder and its decoder, for pre-training."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from foveal.errors import InputError
from foveal.models.mae.encoder import Block, Encoder, patchify, pick, xavier
from foveal.models.mae.key_maps import has_decoder, to_own_layout


class Reconstruction(NamedTuple):
    """The predicted and true patches at `indices`, each as (batch, patches, values)."""

    prediction: Tensor
    target: Tensor
    indices: Tensor


class Decoder(nn.Module):
    def __init__(self, encoder: Encoder, width: int, depth: int, heads: int) -> None:
        super().__init__()
        self.class_tokens = encoder.class_tokens
        self.mask_token = nn.Parameter(0.02 * torch.randn(1, 1, width))
        self.decoder_pos_embed = nn.Parameter(encoder.position_table(width), requires_grad=False)
        self.decoder_embed = nn.Linear(encoder.width, width).apply(xavier)
        self.blocks = nn.ModuleList(
            Block(width, heads, encoder.eps, encoder.drop_rate) for _ in range(depth)
        )
        self.decoder_norm = nn.LayerNorm(width, encoder.eps)
        self.decoder_pred = nn.Linear(width, 3 * encoder.patch_size**2).apply(xavier)

    def forward(self, encoded: Tensor, order: Tensor, first: int) -> Tensor:
        """Predicts the patches `order[:, first:]`. Attention ignores order, so none is restored."""
        table = self.decoder_pos_embed[0]
        places = torch.cat(
            [
                table[: self.class_tokens].expand(order.shape[0], -1, -1),
                table[order + self.class_tokens],
            ],
            1,
        )
        blanks = self.mask_token.expand(order.shape[0], places.shape[1] - encoded.shape[1], -1)
        x = torch.cat([self.decoder_embed(encoded), blanks], 1) + places
        for block in self.blocks:
            x = block(x, first + self.class_tokens if block is self.blocks[-1] else 0)
        prediction: Tensor = self.decoder_pred(self.decoder_norm(x))
        return prediction


class MaskedAutoencoder(nn.Module):
    def __init__(
        self,
        decoder_dim: int = 512,
        decoder_depth: int = 8,
        decoder_heads: int = 16,
        **encoder: Any,
    ) -> None:
        super().__init__()
        if decoder_depth < 1:
            raise ValueError("decoder_depth must be at least 1")
        self.mae_encoder = Encoder(**encoder)
        if len(set(self.mae_encoder.grid)) > 1:
            raise InputError("A masked autoencoder needs a square --image-size, such as 224.")
        self.mae_encoder.pos_embed.requires_grad_(False)
        self.mae_decoder = Decoder(self.mae_encoder, decoder_dim, decoder_depth, decoder_heads)

    @property
    def patch_count(self) -> int:
        return self.mae_encoder.side**2

    def forward(
        self,
        images: Tensor,
        mask_ratio: float = 0.75,
        noise: Tensor | None = None,
        all_patches: bool = False,
    ) -> Reconstruction:
        """Masks the patches with the greatest `noise`, and predicts them, or all."""
        if noise is None:
            noise = torch.rand(images.shape[0], self.patch_count, device=images.device)
        order, visible = noise.argsort(dim=1, stable=True), int(self.patch_count * (1 - mask_ratio))
        if not 0 < visible < self.patch_count:
            raise ValueError(
                f"a mask_ratio of {mask_ratio} shows {visible} of {self.patch_count} patches"
            )
        first = 0 if all_patches else visible
        prediction = self.mae_decoder(self.mae_encoder(images, order[:, :visible]), order, first)
        patches = patchify(images, self.mae_encoder.patch_size)
        return Reconstruction(prediction, pick(patches, order[:, first:]), order[:, first:])

    def embed(self, images: Tensor) -> Tensor:
        return self.mae_encoder.pooled(self.mae_encoder(images))

    def get_classifier(self) -> list[nn.Module]:
        return []

    def layer_number(self, name: str) -> int:
        return self.mae_encoder.layer_number(name.removeprefix("mae_encoder."))

    def adapt_weights(self, stored: dict[str, Tensor]) -> dict[str, Tensor]:
        if not has_decoder(stored):
            raise InputError(
                "These weights have no decoder. They serve fine-tuning, probes and --features."
            )
        return to_own_layout(stored, "mae_encoder")
