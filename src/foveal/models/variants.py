"""foveal's architectures by name, with their published sizes and weights. Imports no torch."""

from collections.abc import Mapping
from importlib import import_module
from typing import Any, NamedTuple

_CGFORMER = "cgformer.CGFormer"


class Variant(NamedTuple):
    family: str
    """The module in this package and the class or function in it, joined by a dot."""
    options: Mapping[str, Any]
    image_size: int | None = None
    """None for a model that has no size of its own."""
    crop_ratio: float = 0.875
    weights: str | None = None
    """The authors' weights, from ImageNet-1k."""
    signature_key: tuple[str, int] | None = None
    """A tensor's name suffix and length, to recognise its weights without building the model."""
    backbone_weights: str | None = None
    """For a model that is put together from pretrained parts: where its Swin's weights are."""

    @property
    def takes_text(self) -> bool:
        """Whether its inputs are an image and a sentence."""
        return self.family == _CGFORMER

    def factory(self) -> Any:
        module, _, name = self.family.partition(".")
        return getattr(import_module(f"foveal.models.{module}"), name)


def _vim(width: int, stride: int, repository: str, file: str | None) -> Variant:
    weights = (
        file and f"hf:hustvl/Vim-{repository}-midclstok/vim_{repository[0]}_midclstok_{file}.pth"
    )
    return Variant(
        "vim.VisionMamba",
        {"embed_dim": width, "stride": stride},
        224,
        weights=weights,
        signature_key=("norm_f.weight", width),
    )


def _internimage(
    letter: str, size: int, channels: int, depths: tuple[int, ...], groups: int, **options: Any
) -> Variant:
    sizes = {
        "channels": channels,
        "depths": depths,
        "groups": tuple(groups * 2**i for i in range(4)),
    }
    file = f"internimage_{letter}_{'1k' if size == 224 else '22kto1k'}_{size}.pth"
    return Variant(
        "internimage.InternImage",
        sizes | options,
        size,
        1.0,
        f"hf:OpenGVLab/InternImage/{file}",
        ("patch_embed.conv2.bias", channels),
    )


def _largest(last_normed_block: int) -> dict[str, Any]:
    return {
        "dw_kernel_size": 5,
        "center_feature_scale": True,
        "use_clip_projector": True,
        "level2_post_norm": True,
        "level2_post_norm_block_ids": tuple(range(5, last_normed_block + 1, 6)),
    }


def _mae(
    form: str, width: int, depth: int, heads: int, patch: int = 16, hub: str | None = None
) -> Variant:
    options = {
        "form": form,
        "embed_dim": width,
        "depth": depth,
        "num_heads": heads,
        "patch_size": patch,
    }
    weights = hub and f"hf:facebook/vit-mae-{hub}"
    return Variant(
        "mae.build", options, 224, weights=weights, signature_key=("patch_embed.proj.bias", width)
    )


def _cgformer(size: str, width: int, depth: int, window: int) -> Variant:
    options = {
        "embed_dim": width,
        "depths": (2, 2, depth, 2),
        "num_heads": tuple(width // 32 * 2**stage for stage in range(4)),
        "window_size": window,
    }
    return Variant(
        _CGFORMER,
        options,
        480,
        1.0,
        signature_key=("backbone.norm0.bias", width),
        backbone_weights=f"hf:timm/swin_{size}_patch4_window{window}_{32 * window}.ms_in22k",
    )


_SMALL_CGFORMER = {
    "backbone": "resnet18.a1_in1k",
    "text_encoder": "sentence-transformers/all-MiniLM-L6-v2",
    "token_dim": 48,
}
_POST = {"post_norm": True, "layer_scale": 1e-5}
_WIDE = {**_POST, "offset_scale": 2.0}

VARIANTS = {
    "small_cnn": Variant("small_cnn.SmallCNN", {}),
    "whitened_cnn": Variant("whitened_cnn.WhitenedCNN", {}),
    "vim_tiny": _vim(192, 16, "tiny", "76p1acc"),
    "vim_tiny_stride8": _vim(192, 8, "tiny", "ft_78p3acc"),
    "vim_small": _vim(384, 16, "small", "80p5acc"),
    "vim_small_stride8": _vim(384, 8, "small", "ft_81p6acc"),
    "vim_base": _vim(768, 16, "base", "81p9acc"),
    "vim_base_stride8": _vim(768, 8, "base", None),
    "cgformer_small": Variant(_CGFORMER, _SMALL_CGFORMER, 192, 1.0),
    "cgformer_swin_t": _cgformer("tiny", 96, 6, 7),
    "cgformer_swin_s": _cgformer("small", 96, 18, 7),
    "cgformer_swin_b": _cgformer("base", 128, 18, 12),
    "cgformer_swin_l": _cgformer("large", 192, 18, 12),
    "mae_tiny": _mae("facebook", 192, 12, 3),
    "mae_small": _mae("facebook", 384, 12, 6),
    "mae_base": _mae("facebook", 768, 12, 12, hub="base"),
    "mae_large": _mae("facebook", 1024, 24, 16, hub="large"),
    "mae_huge": _mae("facebook", 1280, 32, 16, patch=14, hub="huge"),
    "mae_vit_t": _mae("yjh0410", 192, 12, 3),
    "mae_vit_s": _mae("yjh0410", 384, 12, 6),
    "mae_vit_b": _mae("yjh0410", 768, 12, 12),
    "mae_vit_l": _mae("yjh0410", 1024, 24, 16),
    "mae_vit_h": _mae("yjh0410", 1280, 32, 16),
    "internimage_t": _internimage("t", 224, 64, (4, 4, 18, 4), 4, drop_path_rate=0.1),
    "internimage_s": _internimage("s", 224, 80, (4, 4, 21, 4), 5, drop_path_rate=0.4, **_POST),
    "internimage_b": _internimage("b", 224, 112, (4, 4, 21, 4), 7, drop_path_rate=0.5, **_POST),
    "internimage_l": _internimage("l", 384, 160, (5, 5, 22, 5), 10, drop_path_rate=0.1, **_WIDE),
    "internimage_xl": _internimage("xl", 384, 192, (5, 5, 24, 5), 12, drop_path_rate=0.2, **_WIDE),
    "internimage_h": _internimage(
        "h", 640, 320, (6, 6, 32, 6), 10, drop_path_rate=0.2, res_post_norm=True, **_largest(29)
    ),
    "internimage_g": _internimage(
        "g", 512, 512, (2, 2, 48, 4), 16, drop_path_rate=0.4, post_norm=True, **_largest(47)
    ),
}
