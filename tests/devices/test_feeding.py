"""What keeps a GPU busy: images held on it, and validation in large batches without syncs."""

from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import foveal
from foveal.data.config import AugmentConfig, Preprocessing
from foveal.data.loading.dataset import Request
from foveal.data.loading.device_images import DeviceImages
from foveal.data.loading.image_dataset import ImageDataset
from foveal.data.stores.arrays import ImageArray
from foveal.data.transforms.normalize import Normalizer
from foveal.distributed import DistContext
from foveal.inference import resources
from foveal.rng import derive_each
from tests.devices.test_gpu import CNN
from tests.pretend_gpu import pretend_gpu
from tests.segmentation_support import write_scenes
from tests.support import StopAt, assert_same_run, write_class_folders

CUDA = torch.device("cuda")


def in_memory(channels, **augment):
    pixels = np.random.default_rng(0).integers(256, size=(20, 9, 12, channels), dtype=np.uint8)
    preprocessing = Preprocessing(image_size=(9, 12), crop_ratio=1)
    images = ImageArray.of("", pixels)
    dataset = ImageDataset(images, np.arange(20), preprocessing, AugmentConfig(**augment))
    dataset.keep_in_memory()
    return dataset


@pytest.mark.parametrize(("channels", "shift", "flip"), [(1, 2, 0.5), (3, 3, 0), (3, None, 0.5)])
def test_images_are_augmented_on_the_gpu_to_the_hosts_bits(gpu, channels, shift, flip):
    dataset = in_memory(channels, crop="shift" if shift else "none", shift=shift, flip=flip)
    request = Request(np.arange(64) % 20, derive_each(0, "sample", np.arange(64)))
    normalize, expected = Normalizer(dataset.preprocessing, True), dataset.load(request).batch
    normalized = normalize(expected["image"])
    with gpu():
        found = dataset.on_device(CUDA).load(request).batch
        assert found["image"].is_cuda
        assert found["image"].cpu().equal(expected["image"])
        torch.testing.assert_close(normalize(found["image"]).cpu(), normalized)
    assert found["label"].equal(expected["label"])


def test_images_stay_on_the_host_for_pillow_or_for_want_of_room():
    plain, jittered = (in_memory(3, crop="none", color_jitter=amount) for amount in (0, 0.4))
    with pretend_gpu():
        assert jittered.on_device(CUDA) is jittered
    with pretend_gpu(gibibytes=0):
        assert plain.on_device(CUDA) is plain


def test_a_run_begun_with_its_images_on_the_host_ends_alike_on_the_gpu(gpu, photos, monkeypatch):
    recipe = CNN | {"data": photos, "steps": 4, "batch_size": 8, "deterministic": True}
    recipe |= {"augment": {"flip": 0.5, "erase": 0.5}, "precision": "fp32"}
    taken, take = [], DeviceImages.take
    monkeypatch.setattr(DeviceImages, "take", lambda *args: taken.append(1) or take(*args))
    with gpu():
        with monkeypatch.context() as before:
            before.setattr(DeviceImages, "fit", lambda *_: False)
            foveal.train(**recipe, out="broken", hooks=[StopAt(1)])
            unbroken = foveal.train(**recipe, out="unbroken")
        assert_same_run(foveal.train(out="broken"), unbroken)
    assert len(taken) == 3


@pytest.mark.parametrize(
    ("gibibytes", "usual", "samples", "expected"),
    [
        (79, 32, 50_000, 256),
        (23, 32, 50_000, 128),
        (8, 32, 50_000, 32),
        (79, 32, 1500, 64),
        (79, 32, 200, 32),
    ],
)
def test_scoring_batches_grow_with_the_gpu_and_the_data(gibibytes, usual, samples, expected):
    with pretend_gpu(gibibytes=gibibytes):
        assert resources.scoring_batch_size(usual, samples, DistContext(CUDA)) == expected
    assert resources.scoring_batch_size(usual, samples, DistContext()) == usual


def test_validation_and_eval_take_the_same_large_batches(photos, cli, monkeypatch):
    monkeypatch.setattr(resources, "_PIXELS_IN_A_PASS", 2 * 12**2)
    monkeypatch.setattr(resources, "_FEWEST_BATCHES", 3)
    sizes = []

    def look(module, inputs):
        if isinstance(module, nn.Linear):
            sizes.append(len(inputs[0]))

    class Clear(foveal.Hook):
        def on_step(self, progress):
            sizes.clear()

    with pretend_gpu(gibibytes=79), nn.modules.module.register_module_forward_pre_hook(look):
        foveal.train(**CNN, data=photos, steps=1, out="run", hooks=[Clear()])
        assert sizes[:3] == [4, 4, 4]
        for flags, expected in [((), [4, 4, 4]), (("--batch-size", 2), [2] * 6)]:
            sizes.clear()
            assert cli("eval", "run", "--workers", 0, *flags).status == 0
            assert sizes[-len(expected) :] == expected


@pytest.mark.parametrize("task", ["classification", "segmentation"])
def test_scoring_waits_for_the_gpu_once_however_many_batches(cli, task):
    if task == "segmentation":
        write_scenes(Path("data"), 4, 4)
        recipe = {"model": "resnet10t", "weights": "none", "image_size": 64}
    else:
        write_class_folders(Path("data"), {"red": 12, "blue": 12})
        recipe = CNN
    foveal.train(**recipe, data="data", steps=1, batch_size=2, device="cpu", workers=0, out="run")
    counts = []
    for size in (1, 4):
        with pretend_gpu(autocast=False) as syncs:
            done = cli("eval", "run", "--device", "cuda", "--batch-size", size, "--workers", 0)
        assert done.status == 0, done.err
        counts.append(Counter(syncs))
    assert counts[0] == counts[1]
    assert sum(n for place, n in counts[0].items() if "evaluation.py" in place) == 1
