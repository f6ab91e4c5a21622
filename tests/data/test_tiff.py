"""TIFFs of many bands and of every depth, written by tifffile."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps

import foveal
from tests.support import TINY, TINY_FLAGS, write_class_folders

tifffile = pytest.importorskip("tifffile")

LEVELS = np.random.default_rng(0).integers(120, size=(18, 20, 13))


def write(path, values, photometric="minisblack", planar=False, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    order = None if values.shape[2] == 1 else "separate" if planar else "contig"
    values = values[..., 0] if order is None else np.moveaxis(values, 2, 0) if planar else values
    tifffile.imwrite(path, values, photometric=photometric, planarconfig=order, **options)
    return path


def write_set(count=13, top=4000, dtype=np.uint16, **options):
    rng = np.random.default_rng(0)
    for name in ("field", "lake"):
        for number in range(4):
            values = rng.integers(top, size=(16, 16, count)).astype(dtype)
            write(f"data/{name}/{number}.tif", values, **options)


def retag(path, **values):
    with tifffile.TiffFile(path, mode="r+b") as file:
        for name, value in values.items():
            file.pages.first.tags[name].overwrite(value)


@pytest.mark.parametrize("dtype", ["u1", "i1", "u2", "i2", "u4", "i4", "f2", "f4", "f8"])
@pytest.mark.parametrize(
    ("count", "photometric", "bands"),
    [
        (1, "minisblack", None),
        (3, "rgb", None),
        (3, "rgb", (3, 2, 1)),
        (3, "minisblack", None),
        (4, "rgb", None),
        (4, "rgb", (4, 1, 2)),
        (13, "minisblack", (4, 3, 13)),
        (13, "minisblack", (1,)),
    ],
)
def test_every_layout_gives_the_chosen_bands(dtype, count, photometric, bands):
    gain, offset = {"u1": (1, 0), "i1": (1, -60), "u4": (2, 2**31)}.get(dtype, (7, 0))
    offset = -60 if dtype[0] in "if" else offset
    values = (LEVELS[..., :count] * gain + offset).astype(dtype)
    expected = LEVELS[..., [band - 1 for band in bands or range(1, min(count, 3) + 1)]]
    extras = {"extrasamples": [0]} if count == 4 else {}
    for options in (
        {},
        {"planar": True},
        {"byteorder": ">"},
        {"compression": "zlib", "bigtiff": True},
        {"compression": "zlib", "byteorder": ">", "tile": (16, 16)},
        {"compression": "zlib", "planar": True},
    ):
        write("a.tif", values, photometric, **options, **extras)
        found = foveal.read_image("a.tif", pixel_range=(offset, offset + 255 * gain), bands=bands)
        assert (found == expected).all(), options


@pytest.mark.parametrize("orientation", range(2, 9))
@pytest.mark.parametrize("count", [3, 13])
def test_they_are_turned_upright(orientation, count):
    picture = Image.fromarray(LEVELS[..., :3].astype(np.uint8))
    picture.getexif()[274] = orientation
    kind, tag = "rgb" if count == 3 else "minisblack", (274, "H", 1, orientation)
    write("a.tif", LEVELS[..., :count].astype(np.uint16), kind, extratags=[tag])
    found = foveal.read_image("a.tif", pixel_range=(0, 255), bands=(1, 2, 3))
    assert np.array_equal(found, ImageOps.exif_transpose(picture))


def test_a_tagged_no_data_value_is_black_and_not_measured():
    values = np.float32([[[7777], [7777], [0], [0.2], [1]]])
    write("a.tif", values, extratags=[(42113, "s", 0, "7777")])
    assert foveal.read_image("a.tif", bands=[1])[0, :, 0].tolist() == [0, 0, 0, 51, 255]


@pytest.mark.parametrize(("role", "colour"), [("unassalpha", 500), ("assocalpha", 100)])
def test_a_band_tagged_as_alpha_is_blended_unless_it_is_chosen(role, colour):
    write("a.tif", np.uint16([[[colour] * 3 + [65535 // 5]]]), "rgb", extrasamples=[role])
    assert foveal.read_image("a.tif", pixel_range=(0, 2550)).tolist() == [[[214] * 3]]
    assert foveal.read_image("a.tif", pixel_range=(0, 65535), bands=[4]).tolist() == [[[51] * 3]]


def test_an_untagged_fourth_band_is_alpha_only_to_models_stored_without_bands():
    write_set(4, 256, np.uint8, photometric="rgb", extrasamples=[0])
    for path in Path("data").glob("*/*"):  # Renumbers the ExtraSamples tag to an unknown one.
        path.write_bytes(path.read_bytes().replace(b"\x52\x01\x03\x00", b"\x58\x01\x03\x00", 1))
    stored = tifffile.imread(path)
    assert foveal.train(**TINY, data="data", dry_run=True).settings["bands"] == [1, 2, 3]
    assert np.array_equal(foveal.read_image(path, bands=(1, 2, 3)), stored[..., :3])
    blended = Image.alpha_composite(Image.new("RGBA", (16, 16), "white"), Image.fromarray(stored))
    assert np.array_equal(foveal.read_image(path), blended.convert("RGB"))


@pytest.mark.parametrize("planar", [False, True])
def test_many_bands_are_refused_until_some_are_chosen(planar, cli):
    write_set(planar=planar)
    for command in (["check", "data"], ["train", "--data", "data", *TINY_FLAGS, "--steps", 1]):
        done = cli(*command)
        assert (done.status, "13 bands" in done.err, "--bands" in done.err) == (2, True, True)
        done = cli(*command, "--bands", 1, 2, 14)
        assert (done.status, "asks for 14" in done.err) == (2, True)
        done = cli(*command, "--bands", 4, 3, 2)
        assert (done.status, "bands 4, 3, 2 as red" in done.out + done.err) == (0, True)
    (run,) = Path("runs").iterdir()
    config = json.loads((run / "best/config.json").read_text())
    assert (config["format"], config["preprocessing"]["bands"]) == (2, [4, 3, 2])
    rendered = tifffile.imread("data/lake/0.tif")
    rendered = (np.moveaxis(rendered, 0, 2) if planar else rendered)[..., [3, 2, 1]] / 4095 * 255
    Image.fromarray(rendered.round().astype(np.uint8)).save("same.png")
    first, second = foveal.load(run, batch_size=1).embed(["data/lake/0.tif", "same.png"]).values()
    assert np.array_equal(first, second)
    tuned = foveal.train(weights=run, data="data", dry_run=True)
    assert tuned.settings["bands"] == [4, 3, 2]


def test_one_stray_file_of_many_bands_is_only_named(cli):
    write_class_folders(Path("data"), {"red": 15, "blue": 15})
    write("data/red/stray.tif", LEVELS.astype(np.uint16))
    done = cli("check", "data")
    assert (done.status, "stray.tif: it has 13 bands" in done.out) == (0, True)


def test_an_array_that_was_written_row_by_row_is_refused(cli):
    write_set()
    tifffile.imwrite("data/lake/0.tif", LEVELS.astype(np.uint16))
    tifffile.imwrite("data/lake/1.tif", LEVELS.astype(np.uint16))
    done = cli("check", "data", "--bands", 1)
    assert (done.status, "planarconfig" in done.err) == (2, True)


def test_a_missing_extra_or_codec_is_named(monkeypatch):
    write("many.tif", LEVELS.astype(np.uint16))
    write("rgb.tif", LEVELS[..., :3].astype(np.uint16), "rgb")
    retag(write("lzw.tif", LEVELS.astype(np.uint16)), Compression=5)
    if "imagecodecs" not in sys.modules:
        with pytest.raises(foveal.InputError, match="pip install imagecodecs"):
            foveal.read_image("lzw.tif", bands=[1])
    monkeypatch.setitem(sys.modules, "tifffile", None)
    with pytest.raises(foveal.InputError, match="pip install tifffile"):
        foveal.read_image("many.tif", bands=[1])
    assert (foveal.read_image("rgb.tif", pixel_range=(0, 255)) == LEVELS[..., :3]).all()


@pytest.mark.parametrize(
    ("tags", "cause"),
    [
        ({"ImageWidth": 30_000, "ImageLength": 30_000}, "limit of 500,000,000 pixels"),
        ({"ImageWidth": 15_000, "ImageLength": 15_000}, "5.4 GiB, and the limit is 2"),
        ({"TileWidth": 32_000, "TileLength": 32_000}, "the limit is 2"),
    ],
)
def test_limits_are_read_from_the_header(tags, cause):
    retag(write("a.tif", LEVELS.astype(np.uint16), tile=(16, 16)), **tags)
    with pytest.raises(foveal.InputError, match=cause):
        foveal.read_image("a.tif", bands=[1])
