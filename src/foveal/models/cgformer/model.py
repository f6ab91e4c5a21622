"""CGFormer: a text encoder, a language-aware backbone and a grouping decoder."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn import functional

from foveal.data.config import ImageSize, as_shape
from foveal.models.cgformer.convnet import LanguageAwareConvNet
from foveal.models.cgformer.decoder import GroupingDecoder
from foveal.models.cgformer.fusion import Words
from foveal.models.cgformer.swin import LanguageAwareSwin
from foveal.models.layers import resize_grid
from foveal.models.text import BERT, build_text_encoder

_SWIN_B: dict[str, Any] = {
    "embed_dim": 128,
    "depths": (2, 2, 18, 2),
    "num_heads": (4, 8, 16, 32),
    "window_size": 12,
    "drop_path_rate": 0.3,
}


class Segmentation(NamedTuple):
    logits: Tensor
    """(batch, height, width), at the input's size."""
    groups: list[Tensor]
    """For each of the decoder's steps, the pixels assigned to the object's token."""


class CGFormer(nn.Module):
    """Takes normalised images of any size, token ids, and a mask that is 0 on their padding.

    Args:
        img_size: The size that the position tables are made for. Others are interpolated.
        backbone: "swin", or the name of one of timm's convolutional nets.
        text_encoder: A Transformers model's name or folder, or its config as a dictionary.
        eval_noise: Draw Gumbel noise in evaluation too, as the authors do.
        fast_decoder: Mix channels before each upsampling, not after. The outputs are the same.
        **swin: embed_dim, depths, num_heads, window_size and drop_path_rate.
    """

    def __init__(
        self,
        img_size: ImageSize = 480,
        backbone: str = "swin",
        text_encoder: str | Mapping[str, Any] = BERT,
        token_dim: int = 512,
        num_tokens: int = 2,
        fusion_heads: Sequence[int] = (8, 8, 8, 8),
        eval_noise: bool = False,
        fast_decoder: bool = True,
        **swin: Any,
    ) -> None:
        super().__init__()
        if num_tokens < 2:
            raise ValueError("num_tokens must be at least 2")
        if swin and backbone != "swin":
            raise ValueError(f"{next(iter(swin))} has no effect with the backbone '{backbone}'")
        self.eval_noise = eval_noise
        self.backbone_name = backbone
        self.text_encoder = build_text_encoder(text_encoder)
        text_width = self.text_encoder.config.hidden_size
        self.backbone = (
            LanguageAwareSwin(**_SWIN_B | swin, text_width=text_width, fusion_heads=fusion_heads)
            if backbone == "swin"
            else LanguageAwareConvNet(backbone, text_width, fusion_heads)
        )
        sizes = zip(self.backbone.widths, fusion_heads, strict=True)
        if any(width % heads for width, heads in sizes):
            raise ValueError(f"fusion_heads must divide the stages' widths, {self.backbone.widths}")
        side = max(as_shape(img_size))
        self.decoder = GroupingDecoder(
            self.backbone.widths, token_dim, text_width, side, num_tokens, fast_decoder
        )

    def forward(self, images: Tensor, token_ids: Tensor, attention_mask: Tensor) -> Segmentation:
        encoded = self.text_encoder(input_ids=token_ids, attention_mask=attention_mask)
        words = Words(encoded.last_hidden_state, attention_mask != 0)
        is_noisy = self.training or self.eval_noise
        logits, groups = self.decoder(self.backbone(images, words), words, is_noisy)
        size = images.shape[2:]
        logits = functional.interpolate(logits.float(), size, mode="bilinear", align_corners=True)
        return Segmentation(logits[:, 0], groups)

    def get_classifier(self) -> list[nn.Module]:
        """None of its layers depends on the data's classes."""
        return []

    def adapt_weights(self, stored: dict[str, Tensor]) -> dict[str, Tensor]:
        for key, own in self.state_dict().items():
            if key.endswith("relative_position_index"):
                stored[key] = own
            elif key.endswith("positional_embedding") and key in stored:
                side = math.isqrt(len(own))
                stored[key] = resize_grid(stored[key][None], (side, side))[0]
        return {key: tensor for key, tensor in stored.items() if ".pooler." not in key}
