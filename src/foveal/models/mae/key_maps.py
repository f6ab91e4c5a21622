"""The names that yjh0410, Facebook and Transformers give to the same weights."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

# In order. They bring every layout to yjh0410's, with "encoder." in front of the encoder.
_RENAMES = (
    (r"^(vit|mae_encoder)\.(?!encoder\.layer)", "encoder."),
    (r"^(vit\.)?encoder\.layers?\.", "encoder.blocks."),
    (r"^(encoder\.)?embeddings\.position_embeddings", "encoder.pos_embed"),
    (r"^(encoder\.)?embeddings\.patch_embeddings\.projection", "encoder.patch_embed.proj"),
    (r"^(encoder\.)?embeddings\.", "encoder."),
    (r"^(encoder\.layernorm|layernorm|norm)\.", "encoder.norm_layer."),
    (r"^(?=cls_token|pos_embed|patch_embed\.|blocks\.|norm_layer\.)", "encoder."),
    (
        r"^decoder\.(decoder_layers|decoder_encoder\.layer)\.|^decoder_blocks\.",
        "mae_decoder.blocks.",
    ),
    (r"^decoder\.|^(?=decoder_|mask_token)", "mae_decoder."),
    (r"^fc_norm\.", "classifier.norm."),
    (r"^head\.", "classifier.linear."),
    (r"\.layernorm_before\.", ".norm1."),
    (r"\.layernorm_after\.", ".norm2."),
    (r"\.attention\.output\.dense\.", ".attn.proj."),
    (r"\.attention\.attention\.", ".attn."),
    (r"\.intermediate\.dense\.", ".mlp.fc1."),
    (r"\.output\.dense\.", ".mlp.fc2."),
    (r"\.attn\.qkv\.", ".attn.qkv_proj."),
)
_SIZES = {192: "tiny", 384: "small", 1024: "large", 1280: "huge"}


def to_own_layout(stored: dict[str, Tensor], encoder: str) -> dict[str, Tensor]:
    tensors = {_renamed(key, encoder): tensor for key, tensor in stored.items()}
    for query in [key for key in tensors if ".attn.query." in key]:
        parts = [query.replace("query", part) for part in ("query", "key", "value")]
        if all(part in tensors for part in parts):
            tensors[query.replace("query", "qkv_proj")] = torch.cat(
                [tensors.pop(part) for part in parts]
            )
    return tensors


def has_decoder(stored: Mapping[str, Tensor]) -> bool:
    return any(key.endswith("decoder_pred.weight") for key in stored)


def card_from_transformers(config: Mapping[str, Any]) -> dict[str, Any]:
    """Translates a ViTMAE's config.json to the fields of a ModelConfig."""
    names = {
        "img_size": "image_size",
        "patch_size": "patch_size",
        "embed_dim": "hidden_size",
        "depth": "num_hidden_layers",
        "num_heads": "num_attention_heads",
        "norm_eps": "layer_norm_eps",
        "decoder_dim": "decoder_hidden_size",
        "decoder_depth": "decoder_num_hidden_layers",
        "decoder_heads": "decoder_num_attention_heads",
    }
    return {
        "task": "mae",
        "architecture": f"mae_{_SIZES.get(config.get('hidden_size', 0), 'base')}",
        "model_args": {"decoder": True}
        | {ours: config[theirs] for ours, theirs in names.items() if theirs in config},
        "classes": (),
        "preprocessing": {"image_size": config.get("image_size", 224)},
        "task_args": {
            "mask_ratio": config.get("mask_ratio", 0.75),
            "normalize_targets": config.get("norm_pix_loss", False),
        },
    }


def _renamed(key: str, encoder: str) -> str:
    for pattern, replacement in _RENAMES:
        key = re.sub(pattern, replacement, key)
    return re.sub(r"^encoder\.", f"{encoder}.", key)
