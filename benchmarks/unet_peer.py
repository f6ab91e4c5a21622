"""segmentation-models-pytorch's U-Net on a pretrained ResNet-18, for so many seconds of training.

    python benchmarks/unet_peer.py RUN SECONDS

It trains on the split of foveal's run, and prints its mIoU at the masks' own size. Reading and
scoring do not count against its time.
"""

import json
import math
import sys
import time
from pathlib import Path

import numpy as np
import segmentation_models_pytorch as smp
import torch
from sklearn.metrics import confusion_matrix
from torch.nn import functional
from torchvision.transforms import v2
from torchvision.tv_tensors import Image, Mask

from foveal.config.recipe_files import read_recipe
from foveal.data.reader import open_reader
from foveal.data.run_data import RunData
from foveal.registry import get_spec
from foveal.training.auto import has_bf16

CROP, BATCH, RATE, IGNORE = 224, 8, 1e-3, 255
NORMALIZE = v2.Normalize((123.675, 116.28, 103.53), (58.395, 57.12, 57.375))


def splits_of(run):
    recipe = read_recipe(run / "recipe.toml")
    reader = open_reader(get_spec("segmentation"), recipe)
    found = RunData.read(reader, recipe["data"], recipe.get("val_data"))
    found = found.as_stored(json.loads((run / "data.json").read_text()))
    return found.by_group(recipe.get("val_by_group")).split(recipe.get("val_share"))


def pairs_of(samples):
    return [
        (Image(samples.images.open(index)), Mask(np.array(samples.mask(index))))
        for index in range(len(samples))
    ]


def fit(model, pairs, seconds):
    crop = v2.RandomCrop(CROP, pad_if_needed=True, fill={Image: 0, Mask: IGNORE})
    augment = v2.Compose([crop, v2.RandomHorizontalFlip()])
    dice = smp.losses.DiceLoss("multiclass", ignore_index=IGNORE)
    optimizer, started = torch.optim.AdamW(model.parameters(), fused=True), time.perf_counter()
    while (done := (time.perf_counter() - started) / seconds) < 1:
        rate = RATE * min(0.01 + done / 0.05, (1 + math.cos(math.pi * done)) / 2)
        optimizer.param_groups[0]["lr"] = rate
        drawn = [augment(*pairs[index]) for index in torch.randint(len(pairs), (BATCH,))]
        images, masks = (torch.stack(each) for each in zip(*drawn, strict=True))
        images = NORMALIZE(images.float()).contiguous(memory_format=torch.channels_last)
        with torch.autocast("cpu", enabled=has_bf16(images.device)):
            logits = model(images).float().contiguous()
        loss = functional.cross_entropy(logits, masks.long(), ignore_index=IGNORE)
        optimizer.zero_grad()
        (loss + dice(logits, masks.long())).backward()
        optimizer.step()


@torch.no_grad()
def mean_iou(model, pairs, classes):
    cells = np.zeros((classes, classes))
    for image, mask in pairs:
        height, width = mask.shape
        padded = functional.pad(image.float(), (0, -width % 32, 0, -height % 32))
        answer = model(NORMALIZE(padded)[None])[0, :, :height, :width].argmax(0)
        cells += confusion_matrix(mask.flatten(), answer.flatten(), labels=range(classes))
    union = cells.sum(0) + cells.sum(1) - cells.diagonal()
    return 100 * np.mean(cells.diagonal()[union > 0] / union[union > 0])


if __name__ == "__main__":
    torch.manual_seed(0)
    train, val = splits_of(Path(sys.argv[1]))
    count = len(train.legend.names)
    unet = smp.Unet("tu-resnet18", encoder_weights=True, classes=count)
    fit(unet.to(memory_format=torch.channels_last), pairs_of(train), float(sys.argv[2]))
    print(mean_iou(unet.eval(), pairs_of(val), count))
