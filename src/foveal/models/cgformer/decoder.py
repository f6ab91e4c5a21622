"""The decoder. At each scale every pixel is assigned to a token; the last predicts the mask."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from foveal.models.cgformer.fusion import Words, attend_to_words
from foveal.models.cgformer.head import MaskHead, conv_norm_relu
from foveal.models.cgformer.upsampled_conv import upsampled_conv
from foveal.models.layers import Mlp, resize_grid

_DROPOUT = 0.1


class GroupingDecoder(nn.Module):
    def __init__(
        self,
        widths: Sequence[int],
        width: int,
        text_width: int,
        img_size: int,
        num_tokens: int,
        is_fast: bool,
    ) -> None:
        super().__init__()
        self.tokens = nn.Embedding(num_tokens, width)
        nn.init.normal_(self.tokens.weight, std=0.02)
        self.cgattention1, self.cgattention2 = _Grouping(width), _Grouping(width)
        self.layers = nn.ModuleList(
            _Step(width, math.ceil(img_size / stride), text_width if stride < 16 else None)
            for stride in (16, 8, 4)
        )
        self.fuses = nn.ModuleList(
            _Fuse(coarse + fine, width, is_fast)
            for coarse, fine in zip((widths[3], width, width), widths[2::-1], strict=True)
        )
        self.proj = MaskHead(width, is_fast)

    def forward(
        self, features: list[Tensor], words: Words, is_noisy: bool
    ) -> tuple[Tensor, list[Tensor]]:
        """Returns the mask logits, and for each step the pixels assigned to the last token."""
        pixels, *skips = reversed(features)
        tokens = self.tokens.weight.expand(pixels.shape[0], -1, -1)
        groupings, won = (self.cgattention1, self.cgattention2, self.cgattention2), []
        for skip, fuse, step, group in zip(skips, self.fuses, self.layers, groupings, strict=True):
            pixels = fuse(pixels, skip)
            tokens, owners = group(*step(tokens, pixels, words), is_noisy)
            won.append(torch.unflatten(owners[:, -1], 1, pixels.shape[2:]))
        return self.proj(pixels, tokens[:, -1]), won


class _Fuse(nn.Module):
    def __init__(self, joined: int, width: int, is_fast: bool) -> None:
        super().__init__()
        self.is_fast = is_fast
        self.fusion = nn.Sequential(
            *conv_norm_relu(joined, width, bias=True), *conv_norm_relu(width, width, bias=True)
        )

    def forward(self, coarse: Tensor, fine: Tensor) -> Tensor:
        first, size = self.fusion[0], fine.shape[2:]
        assert isinstance(first, nn.Conv2d)
        if self.is_fast:
            of_coarse, of_fine = first.weight.split([coarse.shape[1], fine.shape[1]], 1)
            x = functional.conv2d(fine, of_fine, first.bias, padding=1)
            x = x + upsampled_conv(coarse, of_coarse, size, align_corners=True)
        else:
            coarse = functional.interpolate(coarse, size, mode="bilinear", align_corners=True)
            x = first(torch.cat([coarse, fine.to(coarse.dtype)], 1))
        fused: Tensor = self.fusion[1:](x)
        return fused


class _Step(nn.Module):
    """Adds position embeddings to the pixels, and lets the last token attend to the sentence."""

    def __init__(self, width: int, side: int, text_width: int | None) -> None:
        super().__init__()
        self.positional_embedding = nn.Parameter(torch.randn(side**2, width) / width**0.5)
        self.loadtoken = None if text_width is None else _LoadLanguage(width, text_width)
        if text_width is not None:
            self.norm, self.mlp = nn.LayerNorm(width), Mlp(width, 2 * width)

    def forward(self, tokens: Tensor, pixels: Tensor, words: Words) -> tuple[Tensor, Tensor]:
        if self.loadtoken is not None:
            referent = self.loadtoken(tokens[:, -1:], words)
            tokens = self.mlp(self.norm(torch.cat([tokens[:, :-1], referent], 1)))
        table, (rows, columns) = self.positional_embedding[None], pixels.shape[2:]
        if not rows**2 == columns**2 == table.shape[1]:
            table = resize_grid(table, (rows, columns))
        return tokens, pixels.flatten(2).mT + table


class _LoadLanguage(nn.Module):
    def __init__(self, width: int, text_width: int) -> None:
        super().__init__()
        self.cross_attn = nn.ModuleDict(
            {
                "q_proj": nn.Linear(width, width, bias=False),
                "k_proj": nn.Linear(text_width, width, bias=False),
                "v_proj": nn.Linear(text_width, width, bias=False),
                "proj": nn.Linear(width, width),
            }
        )
        self.normq, self.normk = nn.LayerNorm(width), nn.LayerNorm(text_width)
        # Never used, but held so that checkpoints pass to and from the authors' code.
        self.norm = nn.LayerNorm(width).requires_grad_(False)
        self.mlp = Mlp(width, 2 * width).requires_grad_(False)

    def forward(self, token: Tensor, words: Words) -> Tensor:
        to_q, to_k, to_v, project = self.cross_attn.values()
        states, dropout = self.normk(words.states), _DROPOUT * self.training
        q, k, v = to_q(self.normq(token)), to_k(states), to_v(states)
        attended = project(attend_to_words(q, k, v, words, 1, dropout))
        return token + functional.dropout(attended, _DROPOUT, self.training)


class _Grouping(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.tau = nn.Parameter(torch.ones(1))
        self.norm_v, self.norm_t, self.norm = (nn.LayerNorm(width) for _ in range(3))
        self.q_proj, self.k_proj = nn.Linear(width, width), nn.Linear(width, width)
        self.v_proj, self.proj = nn.Linear(width, width), nn.Linear(width, width)
        self.mlp = Mlp(width, 2 * width, _DROPOUT)

    def forward(self, tokens: Tensor, pixels: Tensor, is_noisy: bool) -> tuple[Tensor, Tensor]:
        """Returns the new tokens, and the one-hot assignment of pixels: (batch, token, pixel)."""
        pixels = self.norm_v(pixels)
        scores = self.cosines(tokens, pixels)
        if is_noisy:
            scores = scores - torch.empty_like(scores).exponential_().clamp(min=1e-20).log()
        soft = (scores / self.tau.clamp(max=0).exp()).softmax(1)
        numbers = torch.arange(soft.shape[1], device=soft.device)[:, None]
        owners = (soft.argmax(1, keepdim=True) == numbers) + (soft - soft.detach())
        # Dividing first keeps the sum over thousands of pixels within half precision.
        pooled = (owners / (owners.sum(2, keepdim=True) + 1)) @ self.v_proj(pixels)
        tokens = tokens + functional.dropout(self.proj(pooled), _DROPOUT, self.training)
        return self.mlp(self.norm(tokens)), owners

    def cosines(self, tokens: Tensor, pixels: Tensor) -> Tensor:
        q, k = self.q_proj(self.norm_t(tokens)), self.k_proj(pixels)
        q, k = (functional.normalize(part.float(), dim=2) for part in (q, k))
        return (q @ k.mT).float()
