import itertools
import pickle

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import stats
from timm.data import create_transform
from timm.data.auto_augment import NAME_TO_OP, AugmentOp
from timm.data.random_erasing import RandomErasing
from torchvision import transforms

from foveal.data.config import AugmentConfig, Preprocessing
from foveal.data.images.lazy import open_lazily
from foveal.data.loading.image_dataset import ImageDataset
from foveal.data.loading.sampler import StepSampler
from foveal.data.stores.arrays import ImageArray
from foveal.data.transforms.color import build_distortions, three_augment
from foveal.data.transforms.erasing import draw_erasures, erase
from foveal.data.transforms.fast_ops import FILTERS, OPERATIONS
from foveal.data.transforms.paired import draw_view
from foveal.rng import derive_each, seed_generators

PIXELS = np.random.default_rng(0).integers(256, size=(24, 24, 3), dtype=np.uint8)
IMAGE = Image.fromarray(PIXELS)


@pytest.mark.parametrize("interpolation", ["bicubic", "bilinear", "nearest"])
@pytest.mark.parametrize("policy", ["rand-m9-mstd0.5-inc1", "rand-m5-n3", "original"])
def test_policies_make_timms_draws(policy, interpolation):
    preprocessing = Preprocessing(image_size=24, interpolation=interpolation)
    (ours,) = build_distortions(AugmentConfig(policy=policy), preprocessing)
    theirs = create_transform(
        24, is_training=True, auto_augment=policy, interpolation=interpolation, separate=True
    )[1]
    for key in range(60):
        seed_generators(key)
        expected = np.asarray(theirs(IMAGE))
        seed_generators(key)
        # One level can become many, at the threshold of a later operation.
        assert (np.abs(ours(PIXELS.copy()) - expected.astype(int)) > 2).mean() < 0.02


@pytest.mark.parametrize("name", [n for n, op in NAME_TO_OP.items() if op.__name__ in OPERATIONS])
def test_each_faster_operation_is_within_one_level_of_timms(name):
    for magnitude, resample, rows in itertools.product((0, 3.3, 9, 10), FILTERS, (24, 17, 2)):
        hints = {"translate_const": 10, "img_mean": (9, 99, 199), "interpolation": resample}
        seed_generators(rows)
        op = AugmentOp(name, 1, magnitude, hints)
        for _ in range(4):
            amounts = op.level_fn(magnitude, hints) if op.level_fn else ()
            expected = np.asarray(op.aug_fn(Image.fromarray(PIXELS[:rows]), *amounts, **op.kwargs))
            found = OPERATIONS[op.aug_fn.__name__](PIXELS[:rows], *amounts, **op.kwargs)
            assert found.dtype == np.uint8
            assert np.abs(found - expected.astype(int)).max() <= 1


def test_three_augment_does_one_of_three_things_with_equal_odds():
    seed_generators(0)
    results = [np.asarray(three_augment(IMAGE)) for _ in range(600)]
    grey = sum((pixels == pixels[..., :1]).all() for pixels in results)
    solar = sum(
        np.array_equal(pixels, np.where(PIXELS < 128, PIXELS, 255 - PIXELS)) for pixels in results
    )
    assert stats.chisquare([grey, solar, 600 - grey - solar]).pvalue > 0.001


def test_the_simple_crop_gives_the_crops_that_torchvision_can():
    image = IMAGE.crop((0, 0, 24, 18))
    resize = transforms.Resize(6, transforms.InterpolationMode.BICUBIC)
    crop = transforms.Compose([resize, transforms.RandomCrop(6, 4, padding_mode="reflect")])
    torch.manual_seed(0)
    theirs = {crop(image).tobytes() for _ in range(1500)}
    lazy = open_lazily(ImageArray.of("", np.asarray(image)[None]), 0)
    rule, augment = Preprocessing(image_size=6), AugmentConfig(crop="simple")
    views = {draw_view(lazy.size, rule, augment, key) for key in range(1500)}
    assert {view.image(lazy).tobytes() for view in views} == theirs


@pytest.mark.parametrize("count", [1, 3])
def test_erased_areas_are_distributed_as_timms(count):
    seed_generators(0)
    boxes = draw_erasures(derive_each(0, "sample", np.arange(1500)), 24, 0.7, count)
    ours = erase(torch.ones(1500, 3, 24, 24), torch.from_numpy(boxes), "mean")
    theirs = RandomErasing(0.7, min_count=count, device="cpu")(torch.ones(1500, 3, 24, 24))
    assert stats.ks_2samp(ours.sum((1, 2, 3)), theirs.sum((1, 2, 3))).pvalue > 0.001
    torch.testing.assert_close(ours.mean(0), theirs.mean(0), atol=0.07, rtol=0)


@pytest.mark.parametrize(("fill", "values"), [("noise", 3 * 2 * 5), ("colour", 3), ("mean", 1)])
def test_erasing_fills_its_box_alone(fill, values):
    images = erase(torch.full((1, 3, 8, 8), 9.0), torch.tensor([[[1, 2, 3, 7]]]), fill)
    assert len(images[:, :, 1:3, 2:7].unique()) == values
    assert (images != 9).sum() == 3 * 2 * 5


def test_a_steps_micro_batches_share_one_of_the_scales():
    augment = AugmentConfig(crop="resized", min_area=0.5, scales=(8, 12, 16))
    dataset = ImageDataset(
        ImageArray.of("", PIXELS[None]), np.zeros(1, np.int64), Preprocessing(), augment
    )
    requests = StepSampler(1, 0).requests(range(30), 2, range(2), 1)
    sizes = [dataset.load(request).batch["image"].shape[1] for request in requests]
    assert sizes[::2] == sizes[1::2]
    assert set(sizes) == {8, 12, 16}


@pytest.mark.parametrize("policy", ["rand-m9-mstd0.5-inc1", "rand-t3a", "v0", "three"])
def test_a_dataset_can_be_sent_to_a_spawned_worker(policy):
    augment = AugmentConfig(crop="resized", min_area=0.5, policy=policy, color_jitter=0.2)
    images = ImageArray.of("", PIXELS[None])
    dataset = ImageDataset(images, np.zeros(1, np.int64), Preprocessing(image_size=16), augment)
    request = next(StepSampler(1, 0).requests(range(1), 8, range(1), 8))
    found = pickle.loads(pickle.dumps(dataset)).load(request)
    torch.testing.assert_close(found.batch, dataset.load(request).batch)
