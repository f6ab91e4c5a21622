"""Pixel-word attention (Yang et al., LAVT, 2022): fuses the sentence into a backbone's stage."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional


class Words(NamedTuple):
    states: Tensor
    """(batch, word, width)"""
    is_real: Tensor
    """(batch, word): false on padding."""


def attend_to_words(
    q: Tensor, k: Tensor, v: Tensor, words: Words, heads: int, dropout: float = 0.0
) -> Tensor:
    """Cross-attends, scaled by the full width and not a head's, as the authors' weights expect."""
    scale = q.shape[2] ** -0.5
    q, k, v = (torch.unflatten(part, 2, (heads, -1)).transpose(1, 2) for part in (q, k, v))
    attended = functional.scaled_dot_product_attention(
        q, k, v, words.is_real[:, None, None], dropout, scale=scale
    )
    return attended.transpose(1, 2).flatten(2)


class _Pointwise(nn.Sequential):
    """A linear layer, stored as the authors' convolution of width 1."""

    def __init__(self, narrow: int, wide: int) -> None:
        super().__init__(nn.Conv1d(narrow, wide, 1))

    def forward(self, x: Tensor) -> Tensor:
        layer = self[0]
        assert isinstance(layer, nn.Conv1d)
        return functional.linear(x, layer.weight[..., 0], layer.bias)


class _PixelWordAttention(nn.Module):
    def __init__(self, width: int, text_width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.f_key, self.f_query = _Pointwise(text_width, width), _Pointwise(width, width)
        self.f_value, self.W = _Pointwise(text_width, width), _Pointwise(width, width)

    def forward(self, pixels: Tensor, words: Words) -> Tensor:
        q = _instance_norm(self.f_query(pixels))
        k, v = self.f_key(words.states), self.f_value(words.states)
        return _instance_norm(self.W(attend_to_words(q.to(k.dtype), k, v, words, self.heads)))


class _Fusion(nn.Module):
    def __init__(self, width: int, text_width: int, heads: int) -> None:
        super().__init__()
        self.vis_project = _Pointwise(width, width)
        self.image_lang_att = _PixelWordAttention(width, text_width, heads)
        self.project_mm = _Pointwise(width, width)

    def forward(self, pixels: Tensor, words: Words) -> Tensor:
        product = functional.gelu(self.vis_project(pixels)) * self.image_lang_att(pixels, words)
        return functional.gelu(self.project_mm(product))


class StageFusion(nn.Module):
    """Fuses the words into a stage's output. The last stage's gate is stored but unused."""

    def __init__(self, width: int, text_width: int, heads: int, is_last: bool) -> None:
        super().__init__()
        self.is_last = is_last
        self.pwam_fusion = _Fusion(width, text_width, heads)
        first, second = (nn.Linear(width, width, bias=False) for _ in range(2))
        self.pwam_gate = nn.Sequential(first, nn.ReLU(), second, nn.Tanh())
        for weight in self.pwam_gate.parameters():
            nn.init.normal_(weight, std=0.02).requires_grad_(not is_last)

    def forward(self, x: Tensor, words: Words) -> tuple[Tensor, Tensor]:
        """Returns the next stage's input and the decoder's feature, both channels last."""
        feature = self.pwam_fusion(x.flatten(1, 2), words).view(x.shape)
        return x if self.is_last else x + self.pwam_gate(feature) * feature, feature


def _instance_norm(pixels: Tensor) -> Tensor:
    centred = pixels.float() - pixels.float().mean(1, keepdim=True)
    return centred * torch.rsqrt(centred.square().mean(1, keepdim=True) + 1e-5)
