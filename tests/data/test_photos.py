"""The quick ways to a crop, against Pillow's and timm's plain ones."""

import os
import shutil
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from sklearn.datasets import load_sample_image
from timm.data import create_transform

import foveal
from foveal.data import disk_cache
from foveal.data.config import AugmentConfig, Preprocessing
from foveal.data.images import cache as image_cache
from foveal.data.images.cache import ImageCache
from foveal.data.images.lazy import open_lazily
from foveal.data.loading.dataset import Request
from foveal.data.loading.image_dataset import ImageDataset
from foveal.data.stores.arrays import ImageArray
from foveal.data.stores.files import ImageFiles
from foveal.data.transforms.geometry import crop_and_resize, mirror, resized_crop_box
from foveal.data.transforms.paired import draw_view
from foveal.rng import derive_each, uniforms
from tests.support import TINY, StopAt, assert_same_run, write_class_folders


def evaluation_view(image, preprocessing):
    return draw_view(image.size, preprocessing).image(image)


def simple_crop(image, size, interpolation, key):
    preprocessing = Preprocessing(image_size=size, interpolation=interpolation)
    return draw_view(image.size, preprocessing, AugmentConfig(crop="simple"), key).image(image)


def resized_crop(image, box, size, interpolation):
    return crop_and_resize(image, box, (size, size), interpolation)


@cache
def temple():
    return Image.fromarray(load_sample_image("china.jpg")[:421, :563])


def saved(image=None, orientation=1, **options):
    exif = Image.Exif()
    exif[0x112] = orientation
    (image or temple()).save("a.jpg", exif=exif, **options)
    return open_lazily(ImageFiles.of(Path(), ["a.jpg"]), 0)


@pytest.mark.parametrize(
    "options",
    [
        *({"orientation": number} for number in range(1, 9)),
        {"progressive": True},
        {"subsampling": 0},
        {"restart_marker_blocks": 7},
    ],
    ids=str,
)
def test_a_jpeg_decodes_upright_as_in_pillow_at_every_reduction(options):
    image = saved(temple().crop((0, 0, 560, 416)), **options)
    whole = foveal.read_image("a.jpg")
    np.testing.assert_array_equal(image.pixels(1), whole)
    for step in (2, 4, 8):
        assert np.abs(image.pixels(step) - np.int32(Image.fromarray(whole).reduce(step))).mean() < 3


@pytest.mark.parametrize("progressive", [False, True])
def test_a_damaged_jpeg_gives_pillows_pixels_or_pillows_refusal(progressive):
    def outcome(read):
        try:
            return read().tobytes()
        except foveal.InputError:
            return None

    saved(temple().resize((96, 64)), progressive=progressive)
    whole, rng = Path("a.jpg").read_bytes(), np.random.default_rng(0)
    for junk in [b"\xff\xc4", b"\xff\x55", *(rng.bytes(40) for _ in range(8))] * 6:
        at = rng.integers(len(whole) - len(junk))
        Path("a.jpg").write_bytes(whole[:at] + junk + whole[at + len(junk) :])
        found = outcome(lambda: open_lazily(ImageFiles.of(Path(), ["a.jpg"]), 0).pixels(1))
        assert found == outcome(lambda: foveal.read_image("a.jpg"))


@pytest.mark.parametrize("mode", ["L", "CMYK"])
def test_other_kinds_of_jpeg_read_as_ever_and_a_cut_one_is_refused(mode):
    np.testing.assert_array_equal(
        saved(temple().convert(mode)).pixels(1), foveal.read_image("a.jpg")
    )
    Path("a.jpg").write_bytes(Path("a.jpg").read_bytes()[:-2000])
    with pytest.raises(foveal.InputError, match="truncated"):
        open_lazily(ImageFiles.of(Path(), ["a.jpg"]), 0).pixels(1)


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic", "lanczos"])
def test_a_resized_crop_is_pillows(interpolation):
    image = saved()
    for key in range(10):
        box = resized_crop_box(*image.size, 0.08, key)
        expected = (
            Image.open("a.jpg")
            .crop(box)
            .resize((224, 224), Image.Resampling[interpolation.upper()])
        )
        assert np.abs(resized_crop(image, box, 224, interpolation) - np.int32(expected)).max() <= 2


def test_a_coarser_decoding_is_antialiased_and_never_coarser_than_the_crop_needs(monkeypatch):
    image, steps = saved(quality=95), []
    pixels = image.pixels
    monkeypatch.setattr(image, "pixels", lambda step: steps.append(step) or pixels(step))
    for side in (63, 64, 127, 128, 255, 256, 400):
        box = (16, 8, 16 + 400, 8 + side)
        expected = Image.open("a.jpg").crop(box).resize((32, 32), Image.BICUBIC)
        assert np.abs(resized_crop(image, box, 32, "bicubic") - np.int32(expected)).mean() < 2.5
    assert steps == [1, 2, 2, 4, 4, 8, 8]
    stripes = saved(Image.fromarray(np.tile(np.uint8([0, 255]), (512, 256))), quality=100)
    assert np.abs(resized_crop(stripes, (0, 0, 512, 512), 37, "bicubic") - 127.5).max() < 3


@pytest.mark.parametrize(("size", "bound"), [(96, 0), (48, 1), (20, 1)])
def test_evaluation_is_timms_to_the_pixel_up_to_four_times_the_size_and_near_it_above(size, bound):
    ours = evaluation_view(saved(), Preprocessing(image_size=size))
    theirs = create_transform(size, interpolation="bicubic", use_prefetcher=True)(
        Image.open("a.jpg")
    )
    assert np.abs(ours - np.int32(theirs).transpose(1, 2, 0)).mean() <= bound


def noise(width, height):
    pixels = np.random.default_rng(0).integers(256, size=(height, width, 3), dtype=np.uint8)
    return open_lazily(ImageArray.of("noise", pixels[None]), 0)


def enlarged(image, side, interpolation):
    size = tuple(int(side * length / min(image.size)) for length in image.size)
    return Image.fromarray(image.pixels(1)).resize(size, Image.Resampling[interpolation.upper()])


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic", "lanczos"])
@pytest.mark.parametrize(
    ("shape", "bound"),
    [((37, 23), 0), ((5, 160), 0), ((2000, 50), 0), ((101, 3), 2), ((1, 400), 2)],
    ids=str,
)
@pytest.mark.parametrize("size", [3, 16])
def test_a_view_is_a_crop_of_the_whole_resized_image(size, shape, bound, interpolation):
    image = noise(*shape)
    for ratio in (0.875, 1.3):
        whole = enlarged(image, int(size / ratio), interpolation)
        left, top = (round((length - size) / 2) for length in whole.size)
        expected = np.int32(whole.crop((left, top, left + size, top + size)))
        rule = Preprocessing(image_size=size, crop_ratio=ratio, interpolation=interpolation)
        assert np.abs(evaluation_view(image, rule) - expected).max() <= bound
    padded = np.pad(enlarged(image, size, interpolation), ((4, 4), (4, 4), (0, 0)), "reflect")
    for key in range(40):
        draws = uniforms(np.array([key], np.uint64), "crop", 2)[0]
        top, left = (draws * (np.array(padded.shape[:2]) - size + 1)).astype(int)
        expected = np.int32(padded[top : top + size, left : left + size])
        assert np.abs(simple_crop(image, size, interpolation, key) - expected).max() <= bound


@pytest.mark.parametrize("shape", [(20_000, 3), (3, 20_000)], ids=str)
def test_a_thin_strip_costs_one_view(shape, monkeypatch):
    resize = Image.Image.resize

    def bounded(image, size, *rest):
        assert max(size) <= 256
        return resize(image, size, *rest)

    monkeypatch.setattr(Image.Image, "resize", bounded)
    assert evaluation_view(noise(*shape), Preprocessing()).shape == (224, 224, 3)
    assert simple_crop(noise(*shape), 224, "bicubic", 0).shape == (224, 224, 3)


def test_large_images_are_mirrored_as_small_ones_are():
    images = np.random.default_rng(0).integers(256, size=(2, 3, 71, 3), dtype=np.uint8)
    mirror(found := images.copy(), np.array([False, True]))
    np.testing.assert_array_equal(found, [images[0], images[1, :, ::-1]])


def batch(gigabytes=None, data="data"):
    images = ImageFiles.of(Path(data), sorted(path.name for path in Path(data).iterdir()))
    kept = ImageCache(data, gigabytes) if gigabytes else None
    if kept:
        kept.make_room()
    augment = AugmentConfig(crop="resized", min_area=0.08)
    dataset = ImageDataset(images, np.arange(6), Preprocessing(image_size=70), augment, kept)
    positions = np.arange(24)
    return (
        dataset.load(Request(positions % 6, derive_each(0, "a", positions))).batch["image"].numpy()
    )


def cached_bytes():
    return sum(path.stat().st_size for path in Path(".cache/images").glob("*/*"))


@pytest.fixture
def _roomy_disk(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=2**40, free=2**40))


@pytest.fixture
def _data(_roomy_disk):
    for folder in map(Path, ("data", "other")):
        folder.mkdir()
        for number in range(6):
            temple().rotate(40 * number).save(folder / f"{number}.{'jpg' if number else 'png'}")


@pytest.mark.usefixtures("_data")
def test_the_cache_changes_no_pixel_spares_the_decoder_and_notices_a_changed_file(monkeypatch):
    opened, open_original = [], image_cache.open_lazily
    monkeypatch.setattr(
        image_cache, "open_lazily", lambda *a: opened.append(a[1]) or open_original(*a)
    )
    np.testing.assert_array_equal(batch(1), batch())
    opened.clear()
    np.testing.assert_array_equal(batch(1), batch())
    assert opened == []
    before = Path("data/2.jpg").stat()
    temple().rotate(7).save("data/2.jpg")
    os.utime("data/2.jpg", ns=(before.st_atime_ns, before.st_mtime_ns))
    np.testing.assert_array_equal(batch(1), batch())
    assert set(opened) == {2}


@pytest.mark.usefixtures("_data")
def test_the_cache_outlives_what_a_kill_or_a_power_cut_leaves():
    batch(1)
    cut, zeroed, unfinished, *_ = sorted(Path(".cache/images").glob("*/*"))
    cut.write_bytes(cut.read_bytes()[:999])
    zeroed.write_bytes(zeroed.read_bytes()[:999].ljust(zeroed.stat().st_size, b"\0"))
    unfinished.rename(f"{unfinished}-1.partial")
    np.testing.assert_array_equal(batch(1), batch())
    assert not list(Path(".cache").rglob("*.partial"))


@pytest.mark.usefixtures("_data")
def test_the_cache_is_bounded_and_gives_way_to_the_data_in_use():
    for data, limit in (("data", 2**20), ("other", 2**20), ("other", 2**18)):
        np.testing.assert_array_equal(batch(limit / 2**30, data), batch(data=data))
        assert limit / 2 < cached_bytes() <= limit
        assert len([path for path in Path(".cache/images").iterdir() if path.is_dir()]) == 1


@pytest.mark.usefixtures("_data")
def test_the_cache_deletes_and_overwrites_only_its_own_files():
    batch(1)
    root, name = Path(".cache/images"), "0" * 32
    (own,) = filter(Path.is_dir, root.iterdir())
    theirs = [root / "holiday/1.jpg", root / name / "1.jpg", root / "ledger", own / "my.partial"]
    theirs += [root / "holiday" / f"{name}-1", Path(f"far/{name}-1"), Path("far/notes")]
    for path in theirs:
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(b"mine" * 2**16)
    links = {root / ("1" * 32): "far", own / f"{name}-2": "far/notes"}
    for link, target in links.items():
        link.symlink_to(Path(target).resolve())
    for data in ("data", "other", "data"):
        np.testing.assert_array_equal(batch(2**-12, data), batch(data=data))
    assert all(path.read_bytes() == b"mine" * 2**16 for path in theirs)
    assert all(link.is_symlink() for link in links)


def test_nothing_is_remembered_through_a_link():
    disk_cache.remember("subject", "stamp", b"first")
    (entry,) = Path(".cache/listings").iterdir()
    Path("notes").write_bytes(b"mine")
    entry.unlink()
    entry.symlink_to(Path("notes").resolve())
    disk_cache.remember("subject", "stamp", b"second")
    assert Path("notes").read_bytes() == b"mine"
    assert disk_cache.recall("subject", "stamp") == b"second"


@pytest.mark.usefixtures("_data")
@pytest.mark.parametrize("gigabytes", [50, 1e308])
def test_the_cache_leaves_the_disk_a_reserve(gigabytes, monkeypatch, caplog):
    for spare in (2**21, 2**20):  # The second time, something else has taken space.

        def disk(_, spare=spare):
            return SimpleNamespace(total=2**40, free=16 * 2**30 + spare - cached_bytes())

        monkeypatch.setattr(shutil, "disk_usage", disk)
        np.testing.assert_array_equal(batch(gigabytes), batch())
        assert 0 < cached_bytes() <= spare
    assert "The cache is limited" in caplog.text


@pytest.mark.usefixtures("_roomy_disk")
def test_workers_share_the_cache_and_a_run_resumes_to_the_same_bits_with_it():
    data = write_class_folders(Path("data"), {"red": 9, "blue": 9}, size=(90, 70), suffix=".jpg")
    augment = {"crop": "resized", "policy": "rand-m9", "erase": 0.5}
    settings = TINY | {"data": data, "steps": 6, "augment": augment}
    foveal.train(**settings, out="broken", cache=1, workers=2, hooks=[StopAt(3)])
    assert cached_bytes() > 0
    resumed = foveal.train(**settings, out="broken", cache=0.5, workers=0)
    assert_same_run(foveal.train(**settings, out="whole"), resumed)
