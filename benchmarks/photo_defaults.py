"""`foveal train --data FOLDER` against five epochs of ResNet-18 fine-tuning in a plain timm loop.

    python benchmarks/photo_defaults.py FOLDER    # with train/ and val/ class folders

Each is a process of its own, timed from start to end, with its weights already downloaded,
and each is scored on its final weights.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

EPOCHS = 5


def plain_loop(folder):
    import timm
    import torch
    from timing import DEVICE
    from torchvision.datasets import ImageFolder

    from foveal.distributed import DistContext
    from foveal.engine.precision import autocast
    from foveal.inference.resources import choose_workers
    from foveal.training.auto import fast_precision

    torch.manual_seed(0)
    train, val = (ImageFolder(folder / split) for split in ("train", "val"))
    model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=len(train.classes))
    model.to(DEVICE, memory_format=torch.channels_last)
    config = timm.data.resolve_model_data_config(model)
    train.transform = timm.data.create_transform(**config, is_training=True)
    val.transform = timm.data.create_transform(**config)
    # What foveal would choose here, so that neither side has the better hardware.
    device = torch.device(DEVICE)
    workers, precision = choose_workers(DistContext(device)), fast_precision(device, is_heavy=True)
    batches = torch.utils.data.DataLoader(train, 32, shuffle=True, num_workers=workers)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, weight_decay=0.05, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS * len(batches))
    for _ in range(EPOCHS):
        for images, labels in batches:
            with autocast(device, precision):
                logits = model.train()(images.to(DEVICE)).float()
            torch.nn.functional.cross_entropy(logits, labels.to(DEVICE)).backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
        with torch.no_grad():  # In every epoch, as timm's train.py does.
            right = sum(
                (model.eval()(images.to(DEVICE)).argmax(1).cpu() == labels).sum().item()
                for images, labels in torch.utils.data.DataLoader(val, 32, num_workers=workers)
            )
    return 100 * right / len(val)


def timed(*arguments):
    started = time.perf_counter()
    done = subprocess.run(
        [sys.executable, *arguments], check=True, stdout=subprocess.PIPE, text=True
    )
    return time.perf_counter() - started, done.stdout


if __name__ == "__main__":
    folder = sys.argv[1]
    if sys.argv[2:] == ["--plain"]:
        print(plain_loop(Path(folder)))
        sys.exit()
    from huggingface_hub import hf_hub_download

    for repository in ("timm/resnet18.a1_in1k", "facebook/dinov2-small"):
        hf_hub_download(repository, "model.safetensors")
    theirs, accuracy = timed(__file__, folder, "--plain")
    print(f"plain loop: {float(accuracy):.1f}% in {theirs:.0f} s", flush=True)
    with tempfile.TemporaryDirectory() as out:
        ours, _ = timed("-m", "foveal", "train", "--data", folder, "--out", out)
        lines = map(json.loads, Path(out, "metrics.jsonl").read_text().splitlines())
        *_, accuracy = (line["val_top1"] for line in lines if "val_top1" in line)
    print(f"foveal: {accuracy:.1f}% in {ours:.0f} s, {ours / theirs:.2f} of the time")
