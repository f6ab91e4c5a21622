import numpy as np
import pytest
import torch
from PIL import Image
from scipy import stats
from timm.data import create_transform
from torchvision.transforms import RandomResizedCrop

from foveal.data.config import AugmentConfig, Preprocessing
from foveal.data.images.lazy import open_lazily
from foveal.data.loading.dataset import Request
from foveal.data.loading.image_dataset import ImageDataset
from foveal.data.stores.arrays import ImageArray
from foveal.data.transforms.geometry import resized_crop_box
from foveal.data.transforms.normalize import Normalizer
from foveal.data.transforms.paired import draw_view
from foveal.rng import derive_each
from tests.support import reader_of, write_class_folders


def request(indices):
    return Request(np.array(indices), derive_each(0, "sample", np.arange(len(indices))))


@pytest.mark.parametrize("shape", [(50, 81), (77, 40), (20, 20)])
@pytest.mark.parametrize(("fit", "ratio"), [("center", 0.875), ("center", 1.0), ("squash", 0.9)])
@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
def test_evaluation_sees_what_timm_would_show(shape, fit, ratio, interpolation):
    image = Image.fromarray(
        np.random.default_rng(0).integers(256, size=(*shape, 3), dtype=np.uint8)
    )
    preprocessing = Preprocessing(
        image_size=32, crop_ratio=ratio, fit=fit, interpolation=interpolation
    )
    lazy = open_lazily(ImageArray.of("", np.asarray(image)[None]), 0)
    view = torch.tensor(draw_view(lazy.size, preprocessing).image(lazy))
    theirs = create_transform(32, crop_pct=ratio, crop_mode=fit, interpolation=interpolation)(image)
    torch.testing.assert_close(Normalizer(preprocessing, False)(view[None])[0], theirs)


def test_resized_crops_are_distributed_as_torchvisions():
    torch.manual_seed(0)
    image = Image.new("RGB", (300, 200))
    theirs = np.array(
        [RandomResizedCrop.get_params(image, (0.2, 1), (3 / 4, 4 / 3)) for _ in range(2000)]
    )
    keys = derive_each(0, "sample", np.arange(2000)).tolist()
    left, top, right, bottom = np.array([resized_crop_box(300, 200, 0.2, key) for key in keys]).T
    for ours, expected in zip([top, left, bottom - top, right - left], theirs.T, strict=True):
        assert stats.ks_2samp(ours, expected).pvalue > 0.001


def test_shifts_and_flips_reach_every_place_they_should():
    pixels = np.zeros((1, 9, 9), np.uint8)
    pixels[0, 4, 1] = 255
    preprocessing = Preprocessing(image_size=9, crop_ratio=1)
    augment = AugmentConfig(crop="shift", shift=1, flip=0.5)
    dataset = ImageDataset(
        ImageArray.of("dot", pixels), np.zeros(1, np.int64), preprocessing, augment
    )
    dataset.keep_in_memory()
    places = {
        tuple(p) for p in dataset.load(request([0] * 300)).batch["image"].nonzero()[:, 1:3].tolist()
    }
    assert places == {(row, column) for row in (3, 4, 5) for column in (0, 1, 2, 6, 7, 8)}


def test_memory_changes_no_pixel_and_a_bad_file_gives_way_with_its_label(tmp_path):
    write_class_folders(tmp_path, {"blue": 1, "red": 4})
    (tmp_path / "blue" / "0.png").write_bytes(b"")
    samples = reader_of().splits(str(tmp_path))["train"]
    augment = AugmentConfig(crop="shift", shift=2, flip=0.5)
    dataset = ImageDataset(samples.images, samples.labels, Preprocessing(image_size=12), augment)
    streamed = dataset.load(request([0, 1, 0, 2]))
    dataset.keep_in_memory()
    torch.testing.assert_close(dataset.load(request([0, 1, 0, 2])).batch, streamed.batch)
    assert streamed.unreadable == {0: "it is empty or not an image"}
    assert streamed.batch["label"].tolist() == [1, 1, 1, 1]
