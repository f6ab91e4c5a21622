"""InternImage (Wang et al., 2023), with the parameter names of the authors' checkpoints."""

import logging
import re
from collections import OrderedDict
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from foveal.models.internimage_layers import AttentionPool, DCNv3, MapConv, Stem, initialise, norm
from foveal.models.layers import DropPath, Mlp, chosen_indices, linear_head, rising_rates

log = logging.getLogger(__name__)


class Block(nn.Module):
    def __init__(
        self,
        dcn: DCNv3,
        mlp: Mlp,
        drop_path_rate: float,
        post_norm: bool,
        res_post_norm: bool,
        layer_scale: float | None,
    ) -> None:
        super().__init__()
        channels = mlp.fc1.in_features
        self.post_norm = post_norm
        self.gamma1, self.gamma2 = (
            nn.Parameter(torch.full((channels,), float(layer_scale))) if layer_scale else None
            for _ in range(2)
        )
        self.norm1, self.dcn = norm(channels), dcn
        self.norm2, self.mlp = norm(channels), mlp.apply(initialise)
        self.res_post_norm1, self.res_post_norm2 = (
            norm(channels) if res_post_norm else nn.Identity() for _ in range(2)
        )
        self.drop_path = DropPath(drop_path_rate)

    def forward(self, x: Tensor) -> Tensor:
        for layer, own_norm, extra_norm, gamma in (
            (self.dcn, self.norm1, self.res_post_norm1, self.gamma1),
            (self.mlp, self.norm2, self.res_post_norm2, self.gamma2),
        ):
            branch = own_norm(layer(x)) if self.post_norm else extra_norm(layer(own_norm(x)))
            x = x + self.drop_path(branch if gamma is None else gamma * branch)
        return x


class Stage(nn.Module):
    def __init__(
        self,
        blocks: list[Block],
        channels: int,
        normed_blocks: Sequence[int],
        has_norm: bool,
        is_last: bool,
    ) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(blocks)
        self.norm = norm(channels) if has_norm else nn.Identity()
        self.normed_blocks = list(normed_blocks)
        self.post_norms = nn.ModuleList(norm(channels) for _ in normed_blocks)
        self.downsample: nn.Module = nn.Identity()
        if not is_last:
            conv = MapConv(channels, 2 * channels, 3, 2, 1, bias=False)
            self.downsample = nn.Sequential(OrderedDict(conv=conv, norm=norm(2 * channels, 1)))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the stage's output, and the next stage's input."""
        for index, block in enumerate(self.blocks):
            x = block(x)
            if index in self.normed_blocks:
                x = self.post_norms[self.normed_blocks.index(index)](x)
        x = self.norm(x)
        return x, self.downsample(x)


class InternImage(nn.Module):
    """The arguments have the names of the authors' configuration files.

    Args:
        post_norm: Normalise each branch's output, not its input.
        res_post_norm: Normalise both.
        layer_scale: The first value of a learned factor on each branch; None or 0 for none.
        center_feature_scale: A gate between each pixel's own value and what it samples.
        level2_post_norm: Normalise the stream after `level2_post_norm_block_ids` of stage 2.
        use_clip_projector: Pool by attention over the last two stages.
    """

    def __init__(
        self,
        channels: int = 64,
        depths: Sequence[int] = (4, 4, 18, 4),
        groups: Sequence[int] = (4, 8, 16, 32),
        num_classes: int = 1000,
        in_chans: int = 3,
        mlp_ratio: float = 4.0,
        drop_rate: float = 0.0,
        drop_path_rate: float = 0.0,
        layer_scale: float | None = None,
        offset_scale: float = 1.0,
        post_norm: bool = False,
        res_post_norm: bool = False,
        dw_kernel_size: int = 3,
        center_feature_scale: bool = False,
        remove_center: bool = False,
        level2_post_norm: bool = False,
        level2_post_norm_block_ids: Sequence[int] | None = None,
        use_clip_projector: bool = False,
        cls_scale: float = 1.5,
    ) -> None:
        super().__init__()
        normed_blocks = list(level2_post_norm_block_ids or ()) if level2_post_norm else []
        if len(depths) != len(groups) or (
            len(depths) != 4 and (use_clip_projector or normed_blocks)
        ):
            raise ValueError("depths and groups need one entry for each stage")
        if res_post_norm and (post_norm or layer_scale):
            raise ValueError("res_post_norm has no effect with post_norm or layer_scale")
        if level2_post_norm and not (normed_blocks and max(normed_blocks) < depths[2]):
            raise ValueError("level2_post_norm_block_ids must name blocks of stage 2")
        widths = [channels * 2**stage for stage in range(len(depths))]
        self.depths, self.remove_center, self.use_clip_projector = (
            list(depths),
            remove_center,
            use_clip_projector,
        )
        self.feature_info = [
            {"module": f"levels.{stage}", "num_chs": width, "reduction": 4 * 2**stage}
            for stage, width in enumerate(widths)
        ]

        self.patch_embed = Stem(in_chans, channels)
        self.dropout = nn.Dropout(drop_rate)
        self.levels = nn.ModuleList()
        rates = iter(rising_rates(drop_path_rate, sum(depths)))
        for stage, width in enumerate(widths):
            dcn = groups[stage], offset_scale, dw_kernel_size, center_feature_scale, remove_center
            form = post_norm, res_post_norm, layer_scale
            blocks = [
                Block(
                    DCNv3(width, *dcn),
                    Mlp(width, int(width * mlp_ratio), drop_rate),
                    next(rates),
                    *form,
                )
                for _ in range(depths[stage])
            ]
            # The gate brings the stage's norm with it, and the weights of G depend on that.
            has_norm = center_feature_scale or not post_norm
            self.levels.append(
                Stage(
                    blocks,
                    width,
                    normed_blocks if stage == 2 else [],
                    has_norm,
                    width == widths[-1],
                )
            )

        if use_clip_projector:
            self.num_features = AttentionPool.FEATURES
            self.dcnv3_head_x4 = nn.Sequential(
                nn.Conv2d(widths[3], 4 * AttentionPool.WIDTH, 1), nn.PixelShuffle(2)
            )
            self.dcnv3_head_x3 = nn.Conv2d(widths[2], AttentionPool.WIDTH, 1)
            self.clip_projector = AttentionPool()
            self.fc_norm = norm(self.num_features)
        else:
            self.num_features = int(cls_scale * widths[-1])
            self.conv_head = nn.Sequential(
                nn.Conv2d(widths[-1], self.num_features, 1, bias=False),
                nn.Sequential(nn.BatchNorm2d(self.num_features)),
                nn.GELU(),
            )
        self.num_classes = num_classes
        self.head = linear_head(self.num_features, num_classes)

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.head(self.forward_features(images))
        return logits

    def forward_features(self, images: Tensor) -> Tensor:
        """Returns the head's input, (batch, features)."""
        return self._pool(self._stages(images))

    def forward_intermediates(
        self, images: Tensor, indices: int | Sequence[int] | None = None, norm: bool = True,
        output_fmt: str = "NCHW", intermediates_only: bool = False,
    ) -> Any:  # fmt: skip
        """Returns (features, the chosen stages' maps) or only the maps, as timm does.

        `norm` is for timm's sake: a stage's own norm, if it has one, is always applied.
        """
        maps = self._stages(images)
        order = {"NCHW": (0, 1, 2, 3), "NHWC": (0, 2, 3, 1)}[output_fmt]
        chosen = [maps[index].permute(order) for index in chosen_indices(indices, len(maps))]
        return chosen if intermediates_only else (self._pool(maps), chosen)

    def get_classifier(self) -> nn.Module:
        return self.head

    def reset_classifier(self, num_classes: int) -> None:
        self.num_classes = num_classes
        self.head = linear_head(self.num_features, num_classes).to(self.patch_embed.conv1.weight)

    def layer_number(self, name: str) -> int:
        """Numbers blocks for layer decay. The stem and downsampling count as the next block."""
        firsts = [0, *accumulate(self.depths)]
        if match := re.match(r"levels\.(\d+)\.blocks\.(\d+)", name):
            return firsts[int(match[1])] + int(match[2])
        if match := re.match(r"levels\.(\d+)\.(norm|downsample)", name):
            return min(firsts[int(match[1]) + 1], firsts[-1] - 1)
        return 0 if name.startswith("patch_embed") else firsts[-1] - 1

    def adapt_weights(self, stored: dict[str, Tensor]) -> dict[str, Tensor]:
        # The conversions for Transformers renamed the layer scales.
        stored = {key.replace(".layer_scale", ".gamma"): tensor for key, tensor in stored.items()}
        with_centre = [
            name
            for name, weight in self.named_parameters()
            if re.search(r"\.dcn\.(offset|mask)\.", name)
            and name in stored
            and 8 * len(stored[name]) == 9 * len(weight)
        ]
        if self.remove_center and with_centre:
            log.info("The weights' centre points are dropped, which changes the outputs.")
            for name in with_centre:
                by_point = stored[name].unflatten(0, (-1, 9, 2 if ".offset." in name else 1))
                stored[name] = torch.cat([by_point[:, :4], by_point[:, 5:]], 1).flatten(0, 2)
        return stored

    def _stages(self, images: Tensor) -> list[Tensor]:
        x, maps = self.dropout(self.patch_embed(images)), []
        for level in self.levels:
            output, x = level(x)
            maps.append(output.permute(0, 3, 1, 2))
        return maps

    def _pool(self, maps: list[Tensor]) -> Tensor:
        if not self.use_clip_projector:
            features: Tensor = self.conv_head(maps[-1]).mean((2, 3))
            return features
        if maps[2].shape[2] % 2 or maps[2].shape[3] % 2:
            raise ValueError("attention pooling needs sides that are multiples of 32")
        tokens = (self.dcnv3_head_x4(maps[3]) + self.dcnv3_head_x3(maps[2])).flatten(2).mT
        pooled: Tensor = self.fc_norm(self.clip_projector(tokens))
        return pooled
