"""Transformers' `Dinov2Model` (Oquab et al., 2023), under its names."""

import math
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, Self

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn import functional

from foveal.errors import InputError
from foveal.models.layers import Mlp
from foveal.models.stored_names import FixedNames
from foveal.settings import Settings

# Only training, or Transformers' own heads, read these.
_UNUSED = {
    *("architectures", "initializer_range", "layerscale_value"),
    *("attention_probs_dropout_prob", "drop_path_rate", "hidden_dropout_prob"),
    *("apply_layernorm", "out_features", "out_indices", "reshape_hidden_states", "stage_names"),
}


class Dinov2Config(Settings):
    """The entries of Transformers' config, with the values that `Dinov2` can honour."""

    model_type: Literal["dinov2"]
    hidden_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    mlp_ratio: PositiveInt
    layer_norm_eps: PositiveFloat
    image_size: PositiveInt
    patch_size: PositiveInt
    hidden_act: Literal["gelu"]
    num_channels: Literal[3]
    qkv_bias: Literal[True]
    use_mask_token: Literal[True]
    use_swiglu_ffn: Literal[False]

    @classmethod
    def of(cls, stored: Any) -> Self:
        if not isinstance(stored, Mapping):
            raise InputError("The config is not a table.")
        return cls.parse({key: value for key, value in stored.items() if key not in _UNUSED})


class Output(NamedTuple):
    last_hidden_state: Tensor
    hidden_states: list[Tensor]


class Dinov2(nn.Module):
    stored_names = FixedNames("dinov2")
    takes_empty_batch = True

    def __init__(self, config: Dinov2Config) -> None:
        super().__init__()
        self.config, self.embeddings = config, _Embeddings(config)
        layers = nn.ModuleList(_Layer(config) for _ in range(config.num_hidden_layers))
        self.encoder = nn.ModuleDict({"layer": layers})
        self.layernorm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)

    def forward(self, images: Tensor, output_hidden_states: bool = False) -> Output:
        states = [self.embeddings(images)]
        for layer in self.encoder["layer"].children():
            states.append(layer(states[-1] if output_hidden_states else states.pop()))
        return Output(self.layernorm(states[-1]), states)


class _Embeddings(nn.Module):
    def __init__(self, config: Dinov2Config) -> None:
        super().__init__()
        width, patch = config.hidden_size, config.patch_size
        self.cls_token = nn.Parameter(torch.zeros(1, 1, width))
        self.mask_token = nn.Parameter(torch.zeros(1, width))
        count = 1 + (config.image_size // patch) ** 2
        self.position_embeddings = nn.Parameter(torch.zeros(1, count, width))
        self.patch_embeddings = nn.ModuleDict({"projection": nn.Conv2d(3, width, patch, patch)})

    def forward(self, images: Tensor) -> Tensor:
        patches = self.patch_embeddings["projection"](images)
        tokens = torch.cat([self.cls_token.expand(len(images), -1, -1), patches.flatten(2).mT], 1)
        return tokens + self._positions(patches.shape[2:])

    def _positions(self, grid: tuple[int, int]) -> Tensor:
        table = self.position_embeddings
        side = math.isqrt(table.shape[1] - 1)
        if grid == (side, side):
            return table
        square = table[:, 1:].reshape(1, side, side, -1).permute(0, 3, 1, 2)
        resized = functional.interpolate(square, grid, mode="bicubic")
        return torch.cat([table[:, :1], resized.flatten(2).mT], 1)


class _Layer(nn.Module):
    def __init__(self, config: Dinov2Config) -> None:
        super().__init__()
        width = config.hidden_size
        self.norm1, self.norm2 = (nn.LayerNorm(width, config.layer_norm_eps) for _ in range(2))
        self.layer_scale1, self.layer_scale2 = _LayerScale(width), _LayerScale(width)
        self.attention = _Attention(width, config.num_attention_heads)
        self.mlp = Mlp(width, config.mlp_ratio * width)

    def forward(self, x: Tensor) -> Tensor:
        x = self.layer_scale1(self.attention(self.norm1(x))) + x
        return self.layer_scale2(self.mlp(self.norm2(x))) + x  # type: ignore[no-any-return]


class _Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.q_proj, self.k_proj, self.v_proj, self.o_proj = (
            nn.Linear(width, width) for _ in range(4)
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (
            project(x).unflatten(2, (self.heads, -1)).transpose(1, 2)
            for project in (self.q_proj, self.k_proj, self.v_proj)
        )
        mixed = functional.scaled_dot_product_attention(q, k, v, scale=q.shape[-1] ** -0.5)
        return self.o_proj(mixed.transpose(1, 2).flatten(2))  # type: ignore[no-any-return]


class _LayerScale(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.lambda1 = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        return x * self.lambda1
