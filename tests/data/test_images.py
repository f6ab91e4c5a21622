from importlib.util import find_spec

import numpy as np
import pytest
from PIL import Image

import foveal

PIXELS = np.random.default_rng(0).integers(256, size=(6, 4, 3), dtype=np.uint8)


@pytest.mark.parametrize(
    ("orientation", "stored"),
    [
        (2, PIXELS[:, ::-1]),
        (3, PIXELS[::-1, ::-1]),
        (4, PIXELS[::-1]),
        (5, PIXELS.transpose(1, 0, 2)),
        (6, np.rot90(PIXELS)),
        (7, np.rot90(PIXELS)[:, ::-1]),
        (8, np.rot90(PIXELS, -1)),
    ],
)
def test_photos_come_out_upright(orientation, stored):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(stored).save("turned.png", exif=exif)
    assert np.array_equal(foveal.read_image("turned.png"), PIXELS)


def test_sixteen_bits_are_rescaled():
    Image.fromarray(np.array([[0, 257 * 100, 65535]], np.uint16)).save("deep.png")
    assert foveal.read_image("deep.png")[0, :, 0].tolist() == [0, 100, 255]


def test_hidden_colours_become_white():
    Image.new("RGBA", (1, 1), (9, 99, 9, 0)).save("clear.png")
    assert foveal.read_image("clear.png").tolist() == [[[255, 255, 255]]]


def test_the_content_decides_the_format():
    Image.fromarray(PIXELS).save("really-png.jpg", format="PNG")
    assert np.array_equal(foveal.read_image("really-png.jpg"), PIXELS)


@pytest.mark.parametrize("length", [0, 10, 90])
def test_a_cut_file_is_named(tmp_path, length):
    path = tmp_path / "cut.png"
    Image.fromarray(PIXELS).save(path)
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(foveal.InputError, match=r"cut\.png cannot be read"):
        foveal.read_image(path)


def test_floats_from_zero_to_one_are_not_black():
    Image.fromarray(np.array([[0, 0.2, 1]], np.float32)).save("float.tif")
    assert foveal.read_image("float.tif")[0, :, 0].tolist() == [0, 51, 255]


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (np.float32([0, 2570, 65535]), [0, 10, 255]),
        (np.int32([-1000, 0, 4100]), [0, 50, 255]),
    ],
)
def test_scans_in_wider_ranges_are_rescaled_and_never_clipped(values, expected):
    Image.fromarray(values[None]).save("scan.tif")
    assert foveal.read_image("scan.tif")[0, :, 0].tolist() == expected


@pytest.mark.parametrize(
    ("kind", "mode"),
    [("JPEG", "CMYK"), ("JPEG", "L"), ("PNG", "1"), ("BMP", "P"), ("TIFF", "CMYK")],
)
@pytest.mark.parametrize("pixel_range", [None, (0, 9)])
def test_every_mode_becomes_rgb_and_ignores_the_pixel_range(kind, mode, pixel_range):
    Image.new("RGB", (8, 8), "white").convert(mode).save("a.jpg", kind)
    assert (foveal.read_image("a.jpg", pixel_range=pixel_range) == np.full((8, 8, 3), 255)).all()


@pytest.mark.parametrize("kind", ["GIF", "TIFF", "WEBP", "MPO", "PNG"])
def test_the_first_frame_is_taken(kind):
    first, second = (Image.new("RGB", (8, 8), colour) for colour in ("white", "black"))
    first.save("a.jpg", kind, save_all=True, append_images=[second])
    assert foveal.read_image("a.jpg").min() > 250


def test_heic_names_its_plug_in(tmp_path):
    if find_spec("pillow_heif"):
        pytest.skip("it is installed")
    (tmp_path / "a.jpg").write_bytes(b"\0\0\0\x18ftypheic" + bytes(40))
    with pytest.raises(foveal.InputError, match="pip install pillow-heif"):
        foveal.read_image("a.jpg")
