"""Tiny backbones for masks and boxes."""

import torch

INTERNIMAGE = {"channels": 8, "depths": [1, 1, 1, 1], "groups": [1, 1, 2, 2]}


def tiny_dinov2(folder):
    from transformers import BitImageProcessor, Dinov2Config, Dinov2Model

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 4, "num_attention_heads": 2, "patch_size": 14}
    Dinov2Model(Dinov2Config(**sizes, image_size=56)).save_pretrained(folder)
    BitImageProcessor().save_pretrained(folder)
    return f"hf:{folder}"
