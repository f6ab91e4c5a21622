"""A pre-training step of foveal's masked autoencoder against Transformers', at the base size."""

import torch
from timing import DEVICE, IS_SMOKE, compare
from transformers import ViTMAEConfig, ViTMAEForPreTraining

import foveal

BATCH = 1 if IS_SMOKE else 64 if DEVICE == "cuda" else 4


def step_of(model, loss_of):
    optimizer = torch.optim.AdamW(model.to(DEVICE).train().parameters(), lr=1e-4, fused=True)
    images = torch.randn(BATCH, 3, 224, 224, device=DEVICE)

    def step():
        loss = loss_of(model(images))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


if __name__ == "__main__":
    ours = foveal.create_model("mae_base", decoder=True)
    theirs = ViTMAEForPreTraining(ViTMAEConfig(attn_implementation="sdpa"))
    steps = {
        "foveal": step_of(
            ours, lambda out: torch.nn.functional.mse_loss(out.prediction, out.target)
        ),
        "Transformers": step_of(theirs, lambda out: out.loss),
    }
    compare(f"MAE-Base step, batch {BATCH}", steps, 25)
