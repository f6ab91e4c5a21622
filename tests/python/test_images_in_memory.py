"""An image in memory is read as the same image in a file is."""

import io
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

import foveal
from foveal.data.config import Decoding
from foveal.data.loading import loader
from foveal.inference.inputs import find_inputs
from tests.support import TINY

PIXELS = np.random.default_rng(0).integers(256, size=(20, 24, 3), dtype=np.uint8)
GREY = PIXELS[..., 0]
CHW = torch.from_numpy(PIXELS).permute(2, 0, 1)


@pytest.fixture(scope="module")
def run(photos, tmp_path_factory):
    return foveal.train(**TINY, data=photos, steps=4, out=tmp_path_factory.mktemp("run")).path


def opened(given, **decoding):
    images = find_inputs(given, (), False, {}).images.with_decoding(Decoding(**decoding))
    return [np.asarray(images.open(index)) for index in range(len(images))]


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (PIXELS, [PIXELS]),
        (PIXELS[:, ::-1], [PIXELS[:, ::-1]]),
        (PIXELS.astype(np.int64), [PIXELS]),
        (PIXELS / 255, [PIXELS]),
        (np.stack([PIXELS, ~PIXELS]), [PIXELS, ~PIXELS]),
        (GREY, [np.dstack([GREY] * 3)]),
        (np.stack([GREY] * 2), [np.dstack([GREY] * 3)] * 2),
        (np.dstack([PIXELS, 0 * GREY]), [np.full_like(PIXELS, 255)]),
        (np.stack([GREY[:8, :8]] * 9), [np.dstack([GREY[:8, :8]] * 3)] * 9),
        (CHW[:, None], [np.dstack([PIXELS[..., band]] * 3) for band in range(3)]),
        (CHW, [PIXELS]),
        (torch.from_numpy(PIXELS), [PIXELS]),
        ((CHW / 255).requires_grad_(), [PIXELS]),
        (torch.stack([CHW, ~CHW]), [PIXELS, ~PIXELS]),
        ([CHW[None], PIXELS, Image.fromarray(PIXELS)], [PIXELS] * 3),
        (np.zeros((0, 20, 24, 3)), []),
    ],
)
def test_arrays_and_tensors(given, expected):
    np.testing.assert_equal(opened(given), expected)


@pytest.mark.parametrize("is_loaded", [False, True])
@pytest.mark.parametrize(
    ("mode", "suffix"),
    [
        *((mode, ".png") for mode in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")),
        *(("CMYK", ".jpg"), ("RGB", ".jpg"), ("RGB", ".webp"), ("RGB", ".tif"), ("F", ".tif")),
    ],
)
def test_a_pil_image_of_any_mode_is_turned_upright(mode, suffix, is_loaded):
    image = Image.fromarray(np.dstack([PIXELS, GREY.T.reshape(GREY.shape)]))
    image = Image.fromarray(GREY * np.uint16(9)) if mode == "I;16" else image.convert(mode)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    image.save(path := f"x{suffix}", exif=exif)
    for decoding in ({}, {"pixel_range": (0, 4095)}):
        expected = foveal.read_image(path, **decoding)
        assert expected.shape == (24, 20, 3)
        with Image.open(path) as image:
            np.testing.assert_equal(
                opened(image.copy() if is_loaded else image, **decoding), [expected]
            )
            image.load()  # It is still of use to its owner.


@pytest.mark.parametrize("mode", ["HSV", "YCbCr", "RGBX", "RGBa", "PA"])
def test_modes_that_no_file_has(mode):
    image = Image.fromarray(PIXELS).convert("RGBA" if mode == "RGBa" else "RGB").convert(mode)
    np.testing.assert_equal(opened(image), [np.asarray(image.convert("RGBA"))[..., :3]])


def test_deep_values_are_scaled_by_the_models_range():
    (found,) = opened(GREY * np.uint16(4), pixel_range=(0, 1020))
    np.testing.assert_equal(found[..., 1], GREY)


@pytest.mark.gpu
def test_a_tensor_may_lie_on_the_gpu():
    np.testing.assert_equal(opened([CHW.cuda(), CHW.cuda().half()[None] / 255]), [PIXELS] * 2)


@pytest.mark.parametrize("buffer", [PIXELS.copy(), np.stack([PIXELS] * 2), torch.stack([CHW] * 2)])
def test_a_buffer_that_is_filled_again_is_copied(buffer):
    def frames():
        for level in (0, 9):
            buffer[:] = level
            yield buffer

    count = len(buffer) if buffer.ndim == 4 else 1
    assert [each.max() for each in opened(frames())] == [0] * count + [9] * count


def test_a_large_jpeg_gets_its_files_answer_in_every_form(run):
    Image.fromarray(PIXELS).resize((200, 160), 0).save("x.jpg")
    buffer = io.BytesIO()
    buffer.write(content := Path("x.jpg").read_bytes())
    with Image.open("x.jpg") as image, Path("x.jpg").open("rb") as file:
        given = ["x.jpg", content, bytearray(content), buffer, file, image, {"bytes": content}]
        model = foveal.load(run, batch_size=1)
        assert len({each.top for each in model.predict(paths=given, top_k=3)}) == 1
        features = model.embed(paths=[*given, b""])
    assert [*features] == ["x.jpg", *(f"<image {n}>" for n in range(1, 7))]
    assert len({each.tobytes() for each in features.values()}) == 1


def test_broken_images_get_an_error(run):
    Image.fromarray(PIXELS).save("x.png")
    with Image.open("x.png") as closed:
        pass
    cut = Path("x.png").read_bytes()[:200]
    answers = foveal.load(run).predict([cut, Image.open(io.BytesIO(cut)), closed, PIXELS])
    assert ["truncated" in each.error for each in answers[:2]] == [True, True]
    assert "closed" in answers[2].error
    assert answers[3].label


def test_a_few_images_start_no_workers(run, monkeypatch):
    monkeypatch.delattr(loader, "WorkerPool")
    assert len(foveal.load(run, workers=2, batch_size=2).predict([PIXELS] * 9)) == 9


@pytest.mark.parametrize("kind", [np.array, dict.fromkeys])
def test_an_array_or_a_dictionary_of_paths_is_a_list(run, photos, kind):
    paths = [str(path) for path in photos.glob("val/red/*")]
    assert [each.path for each in foveal.load(run).predict(kind(paths))] == paths


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (None, "paths takes paths, PIL images.*but was given None"),
        ([PIXELS, 3], "Item 1 of paths takes .* the int 3"),
        (PIXELS.tolist(), "was given a list"),
        (PIXELS[0, :, 0], r"shape \(24,\) is not an image"),
        (CHW.numpy(), "could be 3 grey images"),
        (np.zeros((64, 64, 13)), r"one with 13 channels. For grey images give array\[..., None\]"),
        (PIXELS[..., :2], "one with 2 channels"),
        (CHW[:2], r"one with 2 channels. For grey images give tensor\[:, None\]"),
        ({"image": PIXELS, "label": 3}, r"Give its images: row\['image'\]"),
        (CHW.float(), "floats from 0 to 255, but floats must lie between 0 and 1"),
        (CHW / 64 - 2, "don't normalise"),
        (np.full((4, 4), np.nan), "nan"),
        (PIXELS * np.uint16(9), "Give colour images as uint8"),
        (PIXELS[:0], "has no pixels"),
        (io.StringIO("x"), "mode 'rb'"),
    ],
)
def test_what_is_no_image_is_refused(given, message):
    with pytest.raises(foveal.InputError, match=message):
        opened(given)
