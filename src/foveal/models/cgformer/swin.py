"""Swin (Liu et al., 2021) with language fusion after each stage, for any size of image."""

import math
import re
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from foveal.models.cgformer.fusion import StageFusion, Words
from foveal.models.layers import DropPath, Mlp, resize_grid, rising_rates


class LanguageAwareSwin(nn.Module):
    def __init__(
        self,
        embed_dim: int,
        depths: Sequence[int],
        num_heads: Sequence[int],
        window_size: int,
        drop_path_rate: float,
        text_width: int,
        fusion_heads: Sequence[int],
    ) -> None:
        super().__init__()
        self.widths = [embed_dim * 2**stage for stage in range(4)]
        self.patch_embed = _PatchEmbed(embed_dim)
        rates = iter(rising_rates(drop_path_rate, sum(depths)))
        self.layers = nn.ModuleList()
        stages = zip(self.widths, depths, num_heads, fusion_heads, strict=True)
        for stage, (width, depth, heads, listening_heads) in enumerate(stages):
            blocks = [
                _Block(width, heads, window_size, index % 2 * (window_size // 2), next(rates))
                for index in range(depth)
            ]
            self.layers.append(_Stage(blocks, width, text_width, listening_heads, stage == 3))
            self.add_module(f"norm{stage}", nn.LayerNorm(width))
        for module in self.modules():
            if isinstance(module, nn.Linear):
                nn.init.normal_(module.weight, std=0.02)
                if module.bias is not None:
                    nn.init.zeros_(module.bias)

    def forward(self, images: Tensor, words: Words) -> list[Tensor]:
        x, features = self.patch_embed(images), []
        for number, stage in enumerate(self.layers):
            x, feature = stage(x, words)
            features.append(self.get_submodule(f"norm{number}")(feature).permute(0, 3, 1, 2))
        return features

    def adapt_weights(self, stored: dict[str, Tensor]) -> dict[str, Tensor]:
        """Renames Microsoft's or timm's Swin weights, and adds the fusion layers' initial ones."""
        if "layers.3.downsample.norm.weight" in stored:  # timm merges at the next stage's start.
            stored = {
                re.sub(r"\d(?=\.downsample)", lambda found: str(int(found[0]) - 1), key): tensor
                for key, tensor in stored.items()
            }
        own = self.state_dict()
        for key in own.keys() & stored.keys():
            if key.endswith("bias_table"):
                side = math.isqrt(len(own[key]))
                stored[key] = resize_grid(stored[key][None], (side, side))[0]
        fresh = {key: own[key] for key in own if re.search(r"^norm\d|\.pwam_|_index$", key)}
        return {k: v for k, v in stored.items() if not k.startswith(("norm.", "head."))} | fresh


class _PatchEmbed(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.proj, self.norm = nn.Conv2d(3, width, 4, 4), nn.LayerNorm(width)

    def forward(self, images: Tensor) -> Tensor:
        padded = functional.pad(images, (0, -images.shape[3] % 4, 0, -images.shape[2] % 4))
        patches: Tensor = self.norm(self.proj(padded).permute(0, 2, 3, 1))
        return patches


class _Stage(StageFusion):
    def __init__(
        self, blocks: Sequence[nn.Module], width: int, text_width: int, heads: int, is_last: bool
    ) -> None:
        super().__init__(width, text_width, heads, is_last)
        self.blocks = nn.Sequential(*blocks)
        self.downsample = nn.Identity() if is_last else _PatchMerging(width)

    def forward(self, x: Tensor, words: Words) -> tuple[Tensor, Tensor]:
        x, feature = super().forward(self.blocks(x), words)
        return self.downsample(x), feature


class _PatchMerging(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.reduction = nn.Linear(4 * width, 2 * width, bias=False)
        self.norm = nn.LayerNorm(4 * width)

    def forward(self, x: Tensor) -> Tensor:
        x = _padded(x, 2)
        corners = [x[:, row::2, column::2] for column in (0, 1) for row in (0, 1)]
        merged: Tensor = self.reduction(self.norm(torch.cat(corners, 3)))
        return merged


class _Block(nn.Module):
    def __init__(self, width: int, heads: int, window: int, shift: int, drop_path: float) -> None:
        super().__init__()
        self.norm1, self.attn = nn.LayerNorm(width), _WindowAttention(width, heads, window, shift)
        self.norm2, self.mlp = nn.LayerNorm(width), Mlp(width, 4 * width)
        self.drop_path = DropPath(drop_path)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.drop_path(self.attn(self.norm1(x)))
        result: Tensor = x + self.drop_path(self.mlp(self.norm2(x)))
        return result


class _WindowAttention(nn.Module):
    """Padding is not masked, and windows never shrink: the authors' weights expect both."""

    relative_position_index: Tensor

    def __init__(self, width: int, heads: int, window: int, shift: int) -> None:
        super().__init__()
        self.heads, self.window, self.shift = heads, window, shift
        span = 2 * window - 1
        self.relative_position_bias_table = nn.Parameter(0.02 * torch.randn(span**2, heads))
        places = (torch.arange(window)[:, None] * span + torch.arange(window)).flatten()
        self.register_buffer("relative_position_index", places[:, None] - places + span**2 // 2)
        self.qkv, self.proj = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        height, width = x.shape[1:3]
        x = _padded(x, self.window)
        rolled = x.roll((-self.shift, -self.shift), (1, 2)) if self.shift else x
        # Each is (batch, window and head, pixel, channel), so that one bias serves every image.
        q, k, v = (
            torch.unflatten(self.qkv(self._windows(rolled)), 3, (3, self.heads, -1))
            .permute(3, 0, 1, 4, 2, 5)
            .flatten(2, 3)
        )
        seen = functional.scaled_dot_product_attention(q, k, v, self._bias(x).to(q.dtype))
        grid = (x.shape[1] // self.window, x.shape[2] // self.window, self.heads)
        seen = seen.reshape(x.shape[0], *grid, self.window, self.window, -1)
        x = seen.permute(0, 1, 4, 2, 5, 3, 6).reshape(x.shape)
        x = x.roll((self.shift, self.shift), (1, 2)) if self.shift else x
        result: Tensor = self.proj(x[:, :height, :width])
        return result

    def _windows(self, x: Tensor) -> Tensor:
        """(batch, row, column, channel) to (batch, window, pixel, channel)."""
        x = torch.unflatten(torch.unflatten(x, 2, (-1, self.window)), 1, (-1, self.window))
        return x.transpose(2, 3).flatten(3, 4).flatten(1, 2)

    def _bias(self, x: Tensor) -> Tensor:
        """Pixels that the roll has brought together from opposite edges don't see each other."""
        to_end = [torch.arange(length, 0, -1, device=x.device) for length in x.shape[1:3]]
        rows, columns = ((distance <= self.shift).long() for distance in to_end)
        bands = self._windows((2 * rows[:, None] + columns)[None, :, :, None])[0]
        apart = (bands != bands.mT)[:, None]
        table = self.relative_position_bias_table[self.relative_position_index].permute(2, 0, 1)
        return (table.contiguous() - 100.0 * apart).flatten(0, 1)[None]


def _padded(x: Tensor, multiple: int) -> Tensor:
    below, right = -x.shape[1] % multiple, -x.shape[2] % multiple
    return functional.pad(x, (0, 0, 0, right, 0, below)) if below or right else x
