"""foveal's input pipeline against timm's loader: the same recipe, on one core, in turns.

    python benchmarks/loader.py [FOLDER OF PHOTOS]

Both give normalised batches after a resized crop, a flip, RandAugment and erasing. The JPEGs are
mosaics of real photos at their own scale, so that every size has a photo's detail. Without a
folder, those are the two that come with scikit-learn.
"""

import itertools
import os
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

import timm.data
import torch
from PIL import Image

from foveal.data.config import AugmentConfig, Preprocessing
from foveal.data.images.cache import ImageCache
from foveal.data.loading.image_dataset import ImageDataset
from foveal.data.loading.sampler import StepSampler
from foveal.data.reader import open_reader
from foveal.data.transforms.erasing import erase
from foveal.data.transforms.normalize import Normalizer
from foveal.registry import get_spec

POLICY, BATCH, ROUNDS = "rand-m9-mstd0.5-inc1", 32, 7


def write_jpegs(folder, photos, count, size, kilobytes):
    draw = random.Random(0)
    for number in range(count):
        mosaic = Image.new("RGB", size)
        for corner in itertools.product(*(range(0, side, 200) for side in size)):
            photo = draw.choice(photos)
            left, top = (draw.randrange(side - 199) for side in photo.size)
            mosaic.paste(photo.crop((left, top, left + 200, top + 200)), corner)
        (path := folder / str(number % 2) / f"{number}.jpg").parent.mkdir(
            parents=True, exist_ok=True
        )
        for quality in range(98, 50, -2):
            mosaic.save(path, quality=quality)
            if path.stat().st_size <= 1100 * kilobytes:
                break
    return statistics.mean(path.stat().st_size for path in folder.glob("*/*")) / 1000


def epochs_of_timm(folder):
    loader = timm.data.create_loader(
        timm.data.ImageDataset(str(folder)),
        (3, 224, 224),
        BATCH,
        is_training=True,
        auto_augment=POLICY,
        interpolation="bicubic",
        re_prob=0.25,
        re_mode="pixel",
        num_workers=0,
        persistent_workers=False,
        device=torch.device("cpu"),
    )
    while True:
        yield sum(len(images) for images, _ in loader)


def epochs_of_foveal(folder, cache=None):
    samples = open_reader(get_spec("classification"), {}).splits(str(folder))["train"]
    preprocessing = Preprocessing()
    augment = AugmentConfig(crop="resized", min_area=0.08, flip=0.5, policy=POLICY, erase=0.25)
    source = ImageDataset(samples.images, samples.labels, preprocessing, augment, cache)
    requests = StepSampler(len(samples), 0).requests(range(10**6), BATCH, range(1), BATCH)
    normalize = Normalizer(preprocessing, channels_last=True)
    while True:
        batches = (source.load(next(requests)).batch for _ in range(len(samples) // BATCH))
        yield sum(len(erase(normalize(b["image"]), b["erase"], "noise")) for b in batches)


def compare(title, loaders):
    """The first epoch is not counted. Each ratio is to timm in the same round."""
    rates = {name: [] for name in loaders}
    for _ in range(1 + ROUNDS):
        for name, epochs in loaders.items():
            started = time.perf_counter()
            rates[name].append(next(epochs) / (time.perf_counter() - started))
    for name, own in rates.items():
        ratio = statistics.median(a / b for a, b in zip(own[1:], rates["timm"][1:], strict=True))
        print(
            f"{title}, {name}: {statistics.median(own[1:]):.1f} images/s, {ratio:.2f}x", flush=True
        )


def source_photos():
    if len(sys.argv) > 1:
        opened = map(Image.open, sorted(Path(sys.argv[1]).rglob("*.jpg"))[:200])
        return [photo.convert("RGB") for photo in opened if min(photo.size) >= 200]
    from sklearn.datasets import load_sample_images

    return [Image.fromarray(pixels) for pixels in load_sample_images().images]


if __name__ == "__main__":
    torch.set_num_threads(1)
    photos = source_photos()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["FOVEAL_CACHE"] = scratch
        web, phone = Path(scratch, "web"), Path(scratch, "phone")
        (cache := ImageCache(str(web), 1)).make_room()
        size = write_jpegs(web, photos, 256, (500, 375), 100)
        loaders = {"timm": epochs_of_timm(web), "foveal": epochs_of_foveal(web)}
        compare(f"500 x 375, {size:.0f} kB", loaders | {"cached": epochs_of_foveal(web, cache)})
        size = write_jpegs(phone, photos, 32, (4000, 3000), 3000)
        loaders = {"timm": epochs_of_timm(phone), "foveal": epochs_of_foveal(phone)}
        compare(f"4000 x 3000, {size:.0f} kB", loaders)
