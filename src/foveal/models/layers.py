"""Layers that several architectures use."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from foveal.models.resizing import deterministic_resizing


class DropPath(nn.Module):
    """Stochastic depth (Huang et al., 2016): drops a residual branch for whole samples."""

    def __init__(self, rate: float) -> None:
        super().__init__()
        if not 0 <= rate < 1:
            raise ValueError("drop_path_rate must be at least 0 and below 1")
        self.rate = rate

    def forward(self, branch: Tensor) -> Tensor:
        if not self.training or not self.rate:
            return branch
        is_kept = (
            torch.rand(branch.shape[0], *[1] * (branch.ndim - 1), device=branch.device) >= self.rate
        )
        return branch * (is_kept.to(branch.dtype) / (1 - self.rate))


class Mlp(nn.Module):
    def __init__(self, width: int, hidden: int, drop_rate: float = 0.0) -> None:
        super().__init__()
        self.fc1 = nn.Linear(width, hidden)
        self.fc2 = nn.Linear(hidden, width)
        self.dropout = nn.Dropout(drop_rate)

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = self.dropout(self.fc2(self.dropout(functional.gelu(self.fc1(x)))))
        return result


class AttentionHead(nn.Module):
    """A learned query pools the tokens, after a BatchNorm without parameters."""

    def __init__(self, width: int, heads: int, num_classes: int) -> None:
        super().__init__()
        self.heads = heads
        self.cls_token = nn.Parameter(0.02 * torch.randn(1, 1, width))
        self.k, self.v = nn.Linear(width, width), nn.Linear(width, width)
        self.linear = nn.Linear(width, num_classes)
        self.bn = nn.BatchNorm1d(width, 1e-6, affine=False)

    def forward(self, tokens: Tensor) -> Tensor:
        tokens = self.bn(tokens.flatten(0, 1)).view(tokens.shape)
        parts = self.cls_token.expand(tokens.shape[0], -1, -1), self.k(tokens), self.v(tokens)
        q, k, v = (torch.unflatten(part, 2, (self.heads, -1)).transpose(1, 2) for part in parts)
        logits: Tensor = self.linear(functional.scaled_dot_product_attention(q, k, v).flatten(1))
        return logits


def rising_rates(last: float, count: int) -> list[float]:
    return [last * index / max(1, count - 1) for index in range(count)]


def linear_head(width: int, num_classes: int) -> nn.Module:
    """Builds a classifier; for 0 classes an Identity, as in timm."""
    if num_classes == 0:
        return nn.Identity()
    head = nn.Linear(width, num_classes)
    nn.init.normal_(head.weight, std=0.02)
    nn.init.zeros_(head.bias)
    return head


def resize_grid(table: Tensor, size: tuple[int, int], antialias: bool = False) -> Tensor:
    """Resizes a square position table of shape (1, rows * columns, width)."""
    side = math.isqrt(table.shape[1])
    grid = table.float().unflatten(1, (side, side)).permute(0, 3, 1, 2)
    with deterministic_resizing():
        resized = functional.interpolate(grid, size, mode="bicubic", antialias=antialias)
    return resized.flatten(2).mT.to(table.dtype)


def chosen_indices(indices: int | Sequence[int] | None, count: int) -> list[int]:
    """Resolves indices as timm does: None for all, n for the last n, or a list."""
    if indices is None or isinstance(indices, int):
        return list(range(count))[-(indices or count) :]
    return [range(count)[index] for index in indices]
