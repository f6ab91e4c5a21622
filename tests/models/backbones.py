"""Tiny Transformers backbones, saved as the hub holds them."""

import json
from pathlib import Path

_VIT = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
_VIT |= {"image_size": 16, "patch_size": 4}
_MLP = _VIT | {"intermediate_size": 8}
_STAGES = {"hidden_sizes": [4, 8], "depths": [1, 2], "num_stages": 2}
CONFIGS = {
    "dinov2": {"model_type": "dinov2", **_VIT},
    "swiglu": {"model_type": "dinov2", "use_swiglu_ffn": True, **_VIT},
    "registers": {"model_type": "dinov2_with_registers", **_VIT},
    "dinov3": {"model_type": "dinov3_vit", **_MLP},
    "dinov3_convnext": {"model_type": "dinov3_convnext", "hidden_sizes": [4, 8], "depths": [1, 2]},
    "vit": {"model_type": "vit", **_MLP},
    "deit": {"model_type": "deit", **_MLP},
    "beit": {"model_type": "beit", "use_relative_position_bias": True, **_MLP},
    "clip": {"model_type": "clip_vision_model", **_MLP},
    "siglip": {"model_type": "siglip_vision_model", **_MLP},
    "convnext": {"model_type": "convnext", **_STAGES},
    "swin": {"model_type": "swin", "embed_dim": 4, "depths": [1, 2], "num_heads": [1, 2]}
    | {"image_size": 16, "patch_size": 2, "window_size": 2},
}


def write_backbone(folder, kind="dinov2", **changes):
    """Returns its name, as --model takes it."""
    from transformers import AutoConfig, AutoModel

    AutoModel.from_config(AutoConfig.for_model(**CONFIGS[kind] | changes)).save_pretrained(folder)
    Path(folder, "preprocessor_config.json").write_text(json.dumps({"size": 16}))
    return f"hf:{folder}"
