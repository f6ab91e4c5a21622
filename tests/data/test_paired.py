"""Masks, boxes and points land on the pixels that the image's do."""

import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from timm.data import create_transform

from foveal.data.config import AugmentConfig, Preprocessing
from foveal.data.images.lazy import open_lazily
from foveal.data.loading.dataset import Request
from foveal.data.loading.image_dataset import ImageDataset
from foveal.data.stores.arrays import ImageArray
from foveal.data.stores.files import ImageFiles
from foveal.data.transforms.paired import draw_view
from foveal.errors import InputError
from foveal.rng import derive_each

CROPS = [{"crop": "resized", "min_area": 0.2}, {"crop": "simple"}, {"crop": "shift", "shift": 3}]
BOX = np.array([10, 6, 30, 20])


def lazy(pixels):
    return open_lazily(ImageArray.of("", pixels[None]), 0)


def random_views(crop):
    rng = np.random.default_rng(0)
    for key in range(60):
        size, shape = (tuple(rng.integers(*span, 2).tolist()) for span in ((32, 70), (20, 90)))
        preprocessing = Preprocessing(
            image_size=shape,
            crop_ratio=rng.choice([0.8, 1, 1.2]),
            fit=["center", "squash", "pad"][key % 3],
            interpolation="nearest",
        )
        yield draw_view(size, preprocessing, AugmentConfig(**crop, flip=0.5), key), shape


def box_mask(size):
    mask = np.zeros(size[::-1], np.uint8)
    mask[BOX[1] : BOX[3], BOX[0] : BOX[2]] = 255
    return mask


@pytest.mark.parametrize("crop", CROPS, ids=str)
def test_masks_and_points_follow_the_image(crop):
    for view, shape in random_views(crop):
        # Each pixel holds its own column and row, and is never black.
        planes = np.stack([*np.indices(view.size[::-1])[::-1], np.ones(view.size[::-1])])
        seen = view.image(lazy(np.uint8(planes.transpose(1, 2, 0)))).transpose(2, 0, 1)
        assert seen.shape == (3, *shape)
        difference = np.abs(view.mask(planes) - seen)
        # Pillow rounds either way where a centre falls on the edge between two pixels.
        assert difference.max() <= 1
        assert difference.mean() < 0.1
        assert not difference[2].any()
        inner = np.s_[4:-4, 4:-4]  # Away from a reflected border.
        centers = np.stack(np.indices(shape)[::-1], -1)[inner] + 0.5
        error = view.inverse_points(centers) - (seen[:2].transpose(1, 2, 0)[inner] + 0.5)
        assert np.abs(error[seen[2][inner] > 0]).max() < 0.501
        np.testing.assert_allclose(view.points(view.inverse_points(centers)), centers)


@pytest.mark.parametrize("crop", CROPS[::2], ids=str)
def test_a_box_bounds_its_drawing_and_comes_back_as_the_part_that_was_shown(crop):
    for view, _ in random_views(crop):
        mask = box_mask(view.size)
        drawn = Image.fromarray(view.image(lazy(mask))).getbbox()
        (box,) = view.boxes([BOX])
        if drawn is None:
            assert (box[2:] - box[:2]).min() <= 1
            continue
        np.testing.assert_allclose(box, drawn, atol=0.51)
        restored = Image.fromarray(view.inverse_mask(view.mask(mask))).getbbox()
        reach = 0.51 + max(view.size) / min(view.resized)
        np.testing.assert_allclose(view.inverse_boxes(box), restored, atol=reach)


def test_a_letterbox_is_pillows_and_loses_nothing():
    mask = box_mask((40, 20))
    view = draw_view((40, 20), Preprocessing(image_size=(60, 80), crop_ratio=1, fit="pad"))
    expected = ImageOps.pad(Image.fromarray(mask).convert("RGB"), (80, 60))
    np.testing.assert_array_equal(view.image(lazy(mask)), expected)
    assert (view.mask(mask, fill=7) == 7).sum() == 20 * 80
    np.testing.assert_array_equal(view.inverse_mask(view.mask(mask, fill=7)), mask)
    assert view.inverse_boxes([0, 0, 80, 60]).tolist() == [0, 0, 40, 20]
    assert view.boxes(np.empty((0, 4))).shape == (0, 4)
    with pytest.raises(ValueError, match="expected a mask of shape"):
        view.mask(mask.T)


@pytest.mark.parametrize("fit", ["center", "squash"])
@pytest.mark.parametrize("shape", [(16, 32), (32, 16)])
def test_a_wide_or_tall_evaluation_view_is_timms_or_pillows(shape, fit):
    pixels = np.random.default_rng(0).integers(256, size=(50, 50, 3), dtype=np.uint8)
    view = draw_view((50, 50), Preprocessing(image_size=shape, crop_ratio=0.8, fit=fit))
    if fit == "squash":
        options = {"crop_pct": 0.8, "crop_mode": fit, "interpolation": "bicubic"}
        transform = create_transform((3, *shape), use_prefetcher=True, **options)
        expected = np.asarray(transform(Image.fromarray(pixels))).transpose(1, 2, 0)
    else:
        top, left = ((40 - side) // 2 for side in shape)
        whole = np.asarray(Image.fromarray(pixels).resize((40, 40), Image.BICUBIC))
        expected = whole[top : top + shape[0], left : left + shape[1]]
    np.testing.assert_array_equal(view.image(lazy(pixels)), expected)


def mask_of(index, view):
    return view.mask(box_mask(view.size))


def boxes_of(index, view):
    return view.boxes(np.tile(BOX, (index, 1)))


def load(labels, augment=None, in_memory=False, **options):
    Path("0.png").write_bytes(b"")
    for number in (1, 2):
        Image.fromarray(box_mask((40 + number, 30))).save(f"{number}.png")
    images = ImageFiles.of(Path(), ["0.png", "1.png", "2.png"])
    preprocessing = Preprocessing(image_size=(16, 24), interpolation="nearest")
    dataset = ImageDataset(
        images, labels, preprocessing, augment and AugmentConfig(**augment), **options
    )
    if in_memory:
        dataset.keep_in_memory()
    request = Request(np.arange(12) % 3, derive_each(0, "sample", np.arange(12)))
    return pickle.loads(pickle.dumps(dataset)).load(request)


@pytest.mark.parametrize("crop", [None, *CROPS], ids=str)
def test_a_dataset_carries_targets_through_the_view_and_past_a_bad_file(crop):
    augment = crop and crop | {"flip": 0.5, "scales": (8,), "erase": 1}
    batch, unreadable = load(mask_of, augment, in_memory=True)
    assert list(unreadable) == [0]
    assert batch["label"].shape == ((12, 8, 12) if crop else (12, 16, 24))
    assert (batch["label"] != batch["image"][..., 0]).float().mean() < 0.01
    if crop:
        assert 8 < batch["erase"][..., 3].max() <= 12
        assert batch["erase"][..., 2].max() <= 8
    boxes = load(boxes_of, augment, ragged=True).batch["label"]
    assert [len(each) for each in boxes[1::3] + boxes[2::3]] == [1] * 4 + [2] * 4


@pytest.mark.parametrize("augment", [None, CROPS[2] | {"flip": 0.5, "policy": "rand-m9"}], ids=str)
def test_wide_images_are_the_same_from_memory(augment):
    kept, streamed = (load(np.arange(3), augment, in_memory) for in_memory in (True, False))
    torch.testing.assert_close(kept.batch, streamed.batch)
    assert kept.unreadable == streamed.unreadable


def test_a_policy_that_moves_pixels_is_refused_with_targets():
    with pytest.raises(InputError, match="targets would not follow"):
        load(mask_of, {"policy": "rand-m9"})
