"""CGFormer's full-size forward pass with the fast decoder, against the direct form."""

from functools import partial

import torch
from timing import DEVICE, IS_SMOKE, compare

import foveal


@torch.no_grad()
def forward(model, inputs, is_fast):
    for module in (*model.decoder.fuses, model.decoder.proj):
        module.is_fast = is_fast
    return model(*inputs).logits.sum()


if __name__ == "__main__":
    model = foveal.create_model("cgformer_swin_b").eval()
    model.to(DEVICE, memory_format=torch.channels_last)
    size = 96 if IS_SMOKE else 480
    inputs = torch.randn(1, 3, size, size), torch.randint(999, (1, 20)), torch.ones(1, 20)
    passes = partial(forward, model, [tensor.to(DEVICE) for tensor in inputs])
    works = {"foveal": partial(passes, True), "direct": partial(passes, False)}
    compare(f"CGFormer Swin-B forward pass at {size}", works, 3)
