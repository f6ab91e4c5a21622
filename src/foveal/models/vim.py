"""Vision Mamba (Zhu et al., 2024), with the parameter names of the authors' checkpoints."""

import logging
import math
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from foveal.data.config import ImageSize, as_shape
from foveal.models.layers import DropPath, chosen_indices, linear_head, resize_grid, rising_rates
from foveal.ops.mixer import Direction
from foveal.ops.mixer.operator import mix_both_ways
from foveal.ops.norm.operator import rms_norm
from foveal.settings import resolved

log = logging.getLogger(__name__)


class Mixer(nn.Module):
    """A selective scan in each direction. Names with `_b` belong to the backward one."""

    def __init__(
        self, width: int, inner: int, states: int, taps: int, rank: int, depth: int
    ) -> None:
        super().__init__()
        self.in_proj = nn.Linear(width, 2 * inner, bias=False)
        self.conv1d, self.conv1d_b = (nn.Conv1d(inner, inner, taps, groups=inner) for _ in range(2))
        self.x_proj, self.x_proj_b = (
            nn.Linear(inner, rank + 2 * states, bias=False) for _ in range(2)
        )
        self.dt_proj, self.dt_proj_b = (nn.Linear(rank, inner) for _ in range(2))
        rates = torch.arange(1.0, states + 1).log()
        self.A_log, self.A_b_log = (nn.Parameter(rates.repeat(inner, 1)) for _ in range(2))
        self.D, self.D_b = (nn.Parameter(torch.ones(inner)) for _ in range(2))
        self.out_proj = nn.Linear(inner, width, bias=False)

        with torch.no_grad():
            steps = torch.empty(inner).uniform_(math.log(0.001), math.log(0.1)).exp()
            self.dt_proj.bias.copy_(steps.expm1().log())
            self.dt_proj_b.bias.zero_()  # Unlike the forward one, as in the published training.
            self.out_proj.weight /= math.sqrt(depth)

    def forward(self, x: Tensor) -> Tensor:
        ahead = _direction(self.conv1d, self.x_proj, self.dt_proj, self.A_log, self.D)
        back = _direction(self.conv1d_b, self.x_proj_b, self.dt_proj_b, self.A_b_log, self.D_b)
        x_projs = self.x_proj, self.x_proj_b
        called = () if all(map(_is_plain, x_projs)) else x_projs
        mixed: Tensor = self.out_proj(mix_both_ways(self.in_proj(x), ahead, back, called)) / 2
        return mixed


def _is_plain(layer: nn.Module) -> bool:
    """Whether its weight says all that it does. A hook, or an adapter like LoRA, needs a call."""
    hooks = (
        *(layer._forward_pre_hooks, layer._forward_hooks),
        *(layer._backward_pre_hooks, layer._backward_hooks),
    )
    return type(layer) is nn.Linear and not any(hooks)


def _direction(
    conv: nn.Conv1d, x_proj: nn.Linear, dt_proj: nn.Linear, A_log: Tensor, D: Tensor
) -> Direction:
    bias = resolved(conv.bias)
    return Direction(conv.weight, bias, x_proj.weight, dt_proj.weight, dt_proj.bias, A_log, D)


class RMSNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, resolved(self.eps))


class Block(nn.Module):
    def __init__(self, mixer: Mixer, width: int, drop_path_rate: float) -> None:
        super().__init__()
        self.mixer = mixer
        self.norm = RMSNorm(width, eps=1e-5)
        self.drop_path = DropPath(drop_path_rate)

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = x + self.drop_path(self.mixer(self.norm(x)))
        return result


class VisionMamba(nn.Module):
    """Takes images of any size; the position table is square, and is resized to suit.

    Args:
        class_token: Its place in the sequence. "random" draws one for each batch in training,
            and is "first" in evaluation.
        random_token_order: In training, shuffle the tokens anew for each batch.
    """

    def __init__(
        self,
        img_size: ImageSize = 224,
        patch_size: int = 16,
        stride: int = 16,
        in_chans: int = 3,
        num_classes: int = 1000,
        embed_dim: int = 192,
        depth: int = 24,
        d_state: int = 16,
        d_conv: int = 4,
        expand: int = 2,
        dt_rank: int | None = None,
        class_token: Literal["first", "middle", "random"] = "middle",
        random_token_order: bool = False,
        drop_rate: float = 0.0,
        drop_path_rate: float = 0.0,
    ) -> None:
        super().__init__()
        if class_token not in ("first", "middle", "random"):
            raise ValueError("class_token must be first, middle or random")
        if not 0 < stride <= patch_size <= min(as_shape(img_size)):
            raise ValueError("it needs stride <= patch_size <= img_size, or pixels would go unseen")
        self.num_classes, self.num_features = num_classes, embed_dim
        self.class_token, self.random_token_order = class_token, random_token_order
        self.side = (max(as_shape(img_size)) - patch_size) // stride + 1
        self.feature_info = [
            {"module": f"layers.{index}", "num_chs": embed_dim, "reduction": stride}
            for index in range(depth)
        ]

        projection = nn.Conv2d(in_chans, embed_dim, patch_size, stride)
        self.patch_embed = nn.Sequential(OrderedDict(proj=projection))
        self.cls_token = nn.Parameter(0.02 * torch.randn(1, 1, embed_dim))
        self.pos_embed = nn.Parameter(0.02 * torch.randn(1, self.side**2 + 1, embed_dim))
        self.dropout = nn.Dropout(drop_rate)
        sizes = embed_dim, expand * embed_dim, d_state, d_conv, dt_rank or math.ceil(embed_dim / 16)
        self.layers = nn.ModuleList(
            Block(Mixer(*sizes, depth), embed_dim, rate)
            for rate in rising_rates(drop_path_rate, depth)
        )
        self.norm_f = nn.RMSNorm(embed_dim, eps=1e-5)
        self.head = linear_head(embed_dim, num_classes)

        # LeCun's normal: the divisor makes up for what cutting at two sigmas takes away.
        std = (in_chans * patch_size**2) ** -0.5 / 0.87962566
        nn.init.trunc_normal_(projection.weight, std=std, a=-2 * std, b=2 * std)
        nn.init.zeros_(projection.get_parameter("bias"))

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.head(self.forward_features(images))
        return logits

    def forward_features(self, images: Tensor) -> Tensor:
        """Returns the class token's features, (batch, width)."""
        x, slots, _ = self._embed(images)
        for layer in self.layers:
            x = layer(x)
        features: Tensor = self.norm_f(x[:, slots[:1]][:, 0])
        return features

    def forward_intermediates(
        self, images: Tensor, indices: int | Sequence[int] | None = None, norm: bool = False,
        output_fmt: str = "NCHW", intermediates_only: bool = False,
    ) -> Any:  # fmt: skip
        """Returns (features, the chosen layers' maps) or only the maps, as timm does."""
        wanted, maps = chosen_indices(indices, len(self.layers)), {}
        x, slots, grid = self._embed(images)
        for index, layer in enumerate(self.layers):
            x = layer(x)
            if index in wanted:
                patches = (self.norm_f(x) if norm else x)[:, slots[1:]]
                maps[index] = {"NCHW": patches.mT.unflatten(2, grid), "NLC": patches}[output_fmt]
        chosen = [maps[index] for index in wanted]
        return chosen if intermediates_only else (self.norm_f(x[:, slots[:1]][:, 0]), chosen)

    def get_classifier(self) -> nn.Module:
        return self.head

    def reset_classifier(self, num_classes: int) -> None:
        self.num_classes = num_classes
        self.head = linear_head(self.num_features, num_classes).to(self.cls_token)

    def no_weight_decay(self) -> set[str]:
        return {"cls_token", "pos_embed"}

    def layer_number(self, name: str) -> int:
        if name.startswith("layers."):
            return int(name.split(".")[1]) + 1
        return len(self.layers) + 1 if name.startswith(("norm_f", "head")) else 0

    def adapt_weights(self, stored: dict[str, Tensor]) -> dict[str, Tensor]:
        table, wanted = stored.get("pos_embed"), self.pos_embed
        if table is None or table.shape == wanted.shape or table.shape[::2] != wanted.shape[::2]:
            return stored
        if math.isqrt(table.shape[1] - 1) ** 2 != table.shape[1] - 1:
            return stored
        log.info(f"The position table is resized to {self.side} patches a side.")
        return stored | {"pos_embed": self._resized(table, (self.side, self.side))}

    def _embed(self, images: Tensor) -> tuple[Tensor, Tensor, tuple[int, int]]:
        """Returns the tokens, the positions of the class token and patches, and the grid size."""
        patches = self.patch_embed(images)
        grid = (patches.shape[2], patches.shape[3])
        count = grid[0] * grid[1]
        slot = self._class_slot(count)
        if self.training and self.class_token == "random":
            slot = int(torch.randint(count + 1, ()))
        token = self.cls_token.expand(patches.shape[0], -1, -1)
        x = _insert(patches.flatten(2).mT.to(token.dtype), token, slot)
        is_own_size = grid == (self.side, self.side)
        x = x + (self.pos_embed if is_own_size else self._resized(self.pos_embed, grid))
        places = torch.arange(count + 1, device=x.device)
        slots = torch.cat([places[slot : slot + 1], places[:slot], places[slot + 1 :]])
        if self.training and self.random_token_order:
            order = torch.randperm(count + 1, device=x.device)
            x, slots = x[:, order], order.argsort()[slots]
        return self.dropout(x), slots, grid

    def _class_slot(self, patches: int) -> int:
        return patches // 2 if self.class_token == "middle" else 0

    def _resized(self, table: Tensor, grid: tuple[int, int]) -> Tensor:
        """Resizes all but the class token's row, which the original resizes with the patches."""
        slot = self._class_slot(table.shape[1] - 1)
        patches = resize_grid(torch.cat([table[:, :slot], table[:, slot + 1 :]], 1), grid)
        return _insert(patches, table[:, slot : slot + 1], self._class_slot(patches.shape[1]))


def _insert(sequence: Tensor, token: Tensor, slot: int) -> Tensor:
    return torch.cat([sequence[:, :slot], token, sequence[:, slot:]], 1)
