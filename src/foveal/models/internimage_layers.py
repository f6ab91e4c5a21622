"""InternImage's layers, on channels-last maps.

The nested Sequentials give the parameters the numbered names of the authors' checkpoints.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from foveal.ops import dcnv3


class MapConv(nn.Conv2d):
    """A convolution from (batch, height, width, channels) to the same, with no copy."""

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


def norm(channels: int, number: int = 0) -> nn.Sequential:
    return nn.Sequential(*(nn.Identity() for _ in range(number)), nn.LayerNorm(channels, eps=1e-6))


def linear(narrow: int, wide: int, bias: bool = True) -> nn.Linear:
    layer = nn.Linear(narrow, wide, bias)
    initialise(layer)
    return layer


def initialise(module: nn.Module) -> None:
    if isinstance(module, nn.Linear):
        nn.init.normal_(module.weight, std=0.02)
        if module.bias is not None:
            nn.init.zeros_(module.bias)


class Stem(nn.Module):
    def __init__(self, in_chans: int, channels: int) -> None:
        super().__init__()
        self.conv1, self.norm1 = MapConv(in_chans, channels // 2, 3, 2, 1), norm(channels // 2, 1)
        self.conv2, self.norm2 = MapConv(channels // 2, channels, 3, 2, 1), norm(channels, 1)

    def forward(self, images: Tensor) -> Tensor:
        x = functional.gelu(self.norm1(self.conv1(images.permute(0, 2, 3, 1))))
        result: Tensor = self.norm2(self.conv2(x))
        return result


class DCNv3(nn.Module):
    def __init__(
        self,
        channels: int,
        groups: int,
        offset_scale: float,
        dw_kernel_size: int,
        has_gate: bool,
        remove_center: bool,
    ) -> None:
        super().__init__()
        if channels % groups or dw_kernel_size % 2 == 0:
            raise ValueError(
                f"{groups} groups must divide {channels} channels, and dw_kernel_size be odd"
            )
        self.groups, self.offset_scale = groups, offset_scale
        self.has_gate, self.remove_center = has_gate, remove_center
        points = groups * (8 if remove_center else 9)
        depthwise = MapConv(
            channels, channels, dw_kernel_size, 1, dw_kernel_size // 2, groups=channels
        )
        self.dw_conv = nn.Sequential(depthwise, norm(channels, 1), nn.GELU())
        self.offset, self.mask = linear(channels, 2 * points), linear(channels, points)
        self.input_proj, self.output_proj = linear(channels, channels), linear(channels, channels)
        if has_gate:
            self.center_feature_scale_proj_weight = nn.Parameter(torch.zeros(groups, channels))
            self.center_feature_scale_proj_bias = nn.Parameter(torch.zeros(groups))
        for layer in (self.offset, self.mask):
            nn.init.zeros_(layer.weight)
        for layer in (self.input_proj, self.output_proj):
            nn.init.xavier_uniform_(layer.weight)

    def forward(self, x: Tensor) -> Tensor:
        value, features = self.input_proj(x), self.dw_conv(x)
        mask = self._by_group(self.mask(features)).softmax(4).flatten(3)
        y = dcnv3(
            value,
            self.offset(features),
            mask,
            groups=self.groups,
            offset_scale=self.offset_scale,
            remove_center=self.remove_center,
        )
        if self.has_gate:
            weight, bias = (
                self.center_feature_scale_proj_weight,
                self.center_feature_scale_proj_bias,
            )
            gate = functional.linear(features, weight, bias).sigmoid()[..., None]
            y = self._by_group(y).lerp(self._by_group(value), gate).flatten(3)
        result: Tensor = self.output_proj(y)
        return result

    def _by_group(self, x: Tensor) -> Tensor:
        return torch.unflatten(x, 3, (self.groups, -1))


class AttentionPool(nn.Module):
    """One query, made from the mean token, attends to all of them."""

    WIDTH, FEATURES = 1024, 768

    def __init__(self) -> None:
        super().__init__()
        self.norm1_q, self.norm1_k, self.norm1_v = (norm(self.WIDTH) for _ in range(3))
        self.cross_dcn = _CrossAttention(self.WIDTH, self.FEATURES)

    def forward(self, tokens: Tensor) -> Tensor:
        query = self.norm1_q(tokens.mean(1, keepdim=True))
        pooled: Tensor = self.cross_dcn(query, self.norm1_k(tokens), self.norm1_v(tokens))
        return pooled


class _CrossAttention(nn.Module):
    HEADS = 16

    def __init__(self, width: int, features: int) -> None:
        super().__init__()
        self.q_bias, self.k_bias, self.v_bias = (nn.Parameter(torch.zeros(width)) for _ in range(3))
        self.q, self.k, self.v = (linear(width, width, bias=False) for _ in range(3))
        self.proj = linear(width, features)

    def forward(self, query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        parts = (
            (query, self.q, self.q_bias),
            (keys, self.k, self.k_bias),
            (values, self.v, self.v_bias),
        )
        q, k, v = (
            functional.linear(x, layer.weight, bias).unflatten(2, (self.HEADS, -1)).transpose(1, 2)
            for x, layer, bias in parts
        )
        result: Tensor = self.proj(functional.scaled_dot_product_attention(q, k, v).flatten(1))
        return result
