"""The Vision Transformer that a masked autoencoder trains."""

import math
from collections import OrderedDict
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from foveal.data.config import ImageSize, as_shape
from foveal.models.layers import DropPath, Mlp, resize_grid, rising_rates


class Attention(nn.Module):
    def __init__(self, width: int, heads: int, drop_rate: float) -> None:
        super().__init__()
        if width % heads:
            raise ValueError(f"{heads} heads must divide a width of {width}")
        self.heads = heads
        self.qkv_proj = nn.Linear(width, 3 * width)
        self.proj = nn.Linear(width, width)
        self.dropout = nn.Dropout(drop_rate)

    def forward(self, x: Tensor, first: int) -> Tensor:
        q, k, v = (
            part.transpose(1, 2)
            for part in self.qkv_proj(x).unflatten(2, (3, self.heads, -1)).unbind(2)
        )
        rate = self.dropout.p if self.training else 0.0
        mixed = functional.scaled_dot_product_attention(
            from_token(q, first, 2), k, v, dropout_p=rate
        )
        result: Tensor = self.dropout(self.proj(mixed.transpose(1, 2).flatten(2)))
        return result


class Block(nn.Module):
    def __init__(
        self, width: int, heads: int, eps: float, drop_rate: float, drop_path_rate: float = 0
    ) -> None:
        super().__init__()
        self.norm1, self.attn = nn.LayerNorm(width, eps), Attention(width, heads, drop_rate)
        self.norm2, self.mlp = nn.LayerNorm(width, eps), Mlp(width, 4 * width)
        self.drop_path = DropPath(drop_path_rate)
        self.apply(xavier)

    def forward(self, x: Tensor, first: int = 0) -> Tensor:
        """Tokens before `first` serve as keys and values, and are left out of the result."""
        x = from_token(x, first, 1) + self.drop_path(self.attn(self.norm1(x), first))
        result: Tensor = x + self.drop_path(self.mlp(self.norm2(x)))
        return result


class Encoder(nn.Module):
    """The ViT, shared by pre-training and fine-tuning.

    Args:
        form: Decides the class token, the position table, and the defaults of the next two.
        norm_eps: 1e-6 in Facebook's form and 1e-5 in yjh0410's.
        drop_rate: Dropout in attention; none in Facebook's form and 0.1 in yjh0410's.
    """

    def __init__(
        self,
        img_size: ImageSize = 224,
        patch_size: int = 16,
        embed_dim: int = 768,
        depth: int = 12,
        num_heads: int = 12,
        form: Literal["facebook", "yjh0410"] = "facebook",
        norm_eps: float | None = None,
        drop_rate: float | None = None,
        drop_path_rate: float = 0.0,
    ) -> None:
        super().__init__()
        if form not in ("facebook", "yjh0410"):
            raise ValueError("form must be facebook or yjh0410")
        rows, columns = self.shape = as_shape(img_size)
        if rows % patch_size or columns % patch_size:
            raise ValueError(f"patches of {patch_size} pixels must tile the image")
        self.is_facebook = form == "facebook"
        self.patch_size, self.grid = patch_size, (rows // patch_size, columns // patch_size)
        self.side = max(self.grid)  # The position table is square, so that it loads at any size.
        self.width, self.heads = embed_dim, num_heads
        self.eps = norm_eps or (1e-6 if self.is_facebook else 1e-5)
        self.drop_rate = (0.0 if self.is_facebook else 0.1) if drop_rate is None else drop_rate
        self.class_tokens = int(self.is_facebook)

        self.pos_embed = nn.Parameter(self.position_table(embed_dim))
        self.cls_token = (
            nn.Parameter(0.02 * torch.randn(1, 1, embed_dim)) if self.is_facebook else None
        )
        projection = nn.Conv2d(3, embed_dim, patch_size, patch_size)
        if self.is_facebook:
            nn.init.xavier_uniform_(projection.weight.view(embed_dim, -1))
        self.patch_embed = nn.ModuleDict(OrderedDict(proj=projection))
        self.blocks = nn.ModuleList(
            Block(embed_dim, num_heads, self.eps, self.drop_rate, rate)
            for rate in rising_rates(drop_path_rate, depth)
        )
        self.norm_layer: nn.Module = nn.LayerNorm(embed_dim, self.eps)

    def forward(self, images: Tensor, visible: Tensor | None = None) -> Tensor:
        """Returns the class token if there is one, then the `visible` patches, or all."""
        if images.shape[2:] != tuple(self.shape):
            raise ValueError(f"it was built for {self.shape[0]}x{self.shape[1]} pixels")
        patches, places = patchify(images, self.patch_size), self.pos_embed[:, self.class_tokens :]
        if self.grid != (self.side, self.side):
            places = resize_grid(places, self.grid)
        if visible is not None:
            patches, places = pick(patches, visible), places[0, visible]
        # The convolution as a matrix, so that hidden patches cost nothing.
        weight, bias = (
            self.patch_embed.get_parameter(f"proj.{name}") for name in ("weight", "bias")
        )
        x = functional.linear(patches, weight.permute(0, 2, 3, 1).flatten(1), bias) + places
        if self.cls_token is not None:
            x = torch.cat(
                [(self.cls_token + self.pos_embed[:, :1]).expand(x.shape[0], -1, -1), x], 1
            )
        for block in self.blocks:
            x = block(x)
        tokens: Tensor = self.norm_layer(x)
        return tokens

    def pooled(self, tokens: Tensor) -> Tensor:
        """Pools to one vector per image, with no new weights."""
        return tokens[:, 0] if self.class_tokens else tokens.mean(1)

    def position_table(self, width: int) -> Tensor:
        """Builds the 2-D sin-cos position table, with a row of zeros for a class token."""
        if width % 4:
            raise ValueError(f"a width of {width} is not a multiple of 4")
        frequencies = 10000 ** -(torch.arange(width // 4).double() / (width // 4))
        places = torch.arange(self.side).double()
        if not self.is_facebook:
            places *= 2 * math.pi / (self.side + 1e-6)
        angles = places[:, None] * frequencies
        waves = torch.stack([angles.sin(), angles.cos()], 1 if self.is_facebook else 2).flatten(1)
        rows, columns = waves.repeat_interleave(self.side, 0), waves.repeat(self.side, 1)
        table = torch.cat([columns, rows] if self.is_facebook else [rows, columns], 1)
        return functional.pad(table, (0, 0, self.class_tokens, 0))[None].float()

    def layer_number(self, name: str) -> int:
        """Numbers parameters for layer decay. Those outside the encoder come last."""
        if name.startswith("blocks."):
            return int(name.split(".")[1]) + 1
        return (
            0
            if name.startswith(("pos_embed", "cls_token", "patch_embed"))
            else len(self.blocks) + 1
        )


def patchify(images: Tensor, size: int) -> Tensor:
    """Returns (batch, patches, values), with values ordered by row, column and colour."""
    tiles = torch.unflatten(torch.unflatten(images, 3, (-1, size)), 2, (-1, size))
    return tiles.permute(0, 2, 4, 3, 5, 1).flatten(3).flatten(1, 2)


def pick(tokens: Tensor, indices: Tensor) -> Tensor:
    return tokens.gather(1, indices[:, :, None].expand(-1, -1, tokens.shape[2]))


def from_token(x: Tensor, first: int, axis: int) -> Tensor:
    return x.narrow(axis, first, x.shape[axis] - first) if first else x


def xavier(module: nn.Module) -> None:
    if isinstance(module, nn.Linear):
        nn.init.xavier_uniform_(module.weight)
        nn.init.zeros_(module.bias)
