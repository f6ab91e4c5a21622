"""One range for all images of more than 8 bits, from the plan to the export."""

import json
import shutil
import struct
import tomllib
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import foveal
from foveal.data.config import Decoding
from foveal.data.pixel_range import choose_decoding
from foveal.data.stores.files import ImageFiles
from foveal.training.builder import Builder
from tests.referring_support import tiny_cgformer, write_mask_table
from tests.support import TINY, TINY_FLAGS, StopAt, assert_same_run

NOISE = np.random.default_rng(0).random((32, 32))
SMALL_MAE = {"depth": 1, "decoder_depth": 1, "patch_size": 4}
SHORT = TINY | {"steps": 4}


def save(path, values):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(values).save(path)
    return str(path)


def measured(*arrays):
    paths = [save(f"set/{number}.tif", values) for number, values in enumerate(arrays)]
    return choose_decoding(ImageFiles.of(Path(), paths), Decoding()).pixel_range


def write_twins(top=4095, white=4095):
    """16-bit images in deep/, and in flat/ what they are in 8 bits if `white` is white."""
    rng = np.random.default_rng(0)
    for split, count in (("train", 6), ("val", 2)):
        for name, brightest in (("dim", top // 2), ("lit", top)):
            for number in range(count):
                values = rng.integers(brightest + 1, size=(20, 20)).astype(np.uint16)
                save(f"deep/{split}/{name}/{number}.png", values)
                pixels = (values * (255 / white)).round().astype(np.uint8)
                save(f"flat/{split}/{name}/{number}.png", pixels)


def features(run, data, **options):
    return np.stack([*foveal.load(run, **options).embed(data).values()])


def config_of(run):
    return json.loads((Path(run) / "best/config.json").read_text())


def with_pixels(values, value, count=1):
    values = values.copy()
    values.flat[:count] = value
    return values


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (np.uint16(NOISE * 1000), (0, 1023)),
        (np.uint16(NOISE * 60000), (0, 65535)),
        (np.uint16(29003 + NOISE * 1990), (29000, 31000)),
        (np.int32(NOISE * 3990 - 995), (-1000, 3000)),
        (np.float32(NOISE * 0.9), (0, 1)),
        (np.float32(NOISE * 0.002), (0, 0.002)),
        (with_pixels(np.uint16(NOISE * 4000), 65535, 300), (0, 4095)),
        (with_pixels(np.uint16(NOISE * 4000), 60001), (0, 4095)),
        (np.uint16(NOISE.round() * 65535), (0, 65535)),
        (np.zeros((4, 4), np.float32), (0, 1)),
        *(
            (with_pixels(np.float32(NOISE), no_data, 600), (0, 1))
            for no_data in (np.nan, np.inf, -9999, -32768, np.finfo(np.float32).min)
        ),
    ],
)
def test_the_range_holds_the_data_and_nothing_else(values, expected):
    assert measured(values) == expected


def test_a_tile_with_no_data_at_all_is_not_measured():
    assert measured(np.uint16(NOISE * 4000), np.full((8, 8), 65535, np.uint16)) == (0, 4095)


def test_a_warmer_picture_never_reads_darker():
    tops = [0.5, 0.8, 1.0, 1.05, 1.2, 1.5, 2.0, 3.0]
    pixel_range = measured(
        *(np.float32(NOISE * top) for top in tops), with_pixels(np.float32(NOISE), -9999)
    )
    *pictures, holed = (
        foveal.read_image(f"set/{n}.tif", pixel_range=pixel_range).astype(int) for n in range(9)
    )
    assert (np.diff(pictures, axis=0) >= 0).all()
    assert [each.max() for each in pictures] == pytest.approx(np.multiply(tops, 85), abs=1)
    assert (holed[0, 0, 0], len(np.unique(holed))) == (0, 86)


@pytest.mark.parametrize(("colour_type", "bands"), [(2, 3), (4, 2), (6, 4)])
def test_colour_pngs_keep_all_sixteen_bits(colour_type, bands):
    levels = np.random.default_rng(0).integers(256, size=(5, 7, bands))
    values = (levels * 9).astype(">u2")
    values[..., 3 if bands > 2 else 1 :] = 65535
    chunks = [
        b"IHDR" + struct.pack(">2I5B", 7, 5, 16, colour_type, 0, 0, 0),
        b"IDAT" + zlib.compress(b"".join(b"\0" + row.tobytes() for row in values)),
        b"IEND",
    ]
    framed = (struct.pack(f">I{len(c)}sI", len(c) - 4, c, zlib.crc32(c)) for c in chunks)
    Path("a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))
    expected = levels[..., : 3 if bands > 2 else 1]
    assert (foveal.read_image("a.png", pixel_range=(0, 255 * 9)) == expected).all()


def test_twelve_bits_are_announced_and_stored_and_eight_read_as_always(cli):
    for name in ("bar", "plain"):
        for top, suffix in ((4095, "png"), (4094, "tif"), (1023, "png"), (255, "png")):
            save(f"data/{name}/{top}.{suffix}", np.uint16(np.roll(NOISE, len(name)) * top))
    photo = save("data/bar/photo.png", np.uint8(NOISE * 200))
    assert "from 0 (black) to 4095 (white)" in cli("check", "data").out
    done = cli("train", "--data", "data", *TINY_FLAGS, "--steps", 1, "--out", "run")
    assert "from 0 (black) to 4095 (white)" in done.out + done.err
    assert tomllib.loads(Path("run/recipe.toml").read_text())["pixel_range"] == [0, 4095]
    config = config_of("run")
    assert (config["format"], config["preprocessing"]["pixel_range"]) == (2, [0, 4095])
    assert (foveal.read_image(photo, pixel_range=(0, 4095)) == foveal.read_image(photo)).all()
    assert "from -100 (black) to 9 (white)" in cli("check", "data", "--pixel-range", -100, 9).out


def test_ordinary_runs_store_nothing_new_and_refuse_both_fields(photos):
    run = foveal.train(**SHORT, data=photos)
    stored = (run.path / "recipe.toml").read_text() + json.dumps(config := config_of(run))
    assert (config["format"], "pixel_range" in stored, "bands" in stored) == (1, False, False)
    for field, cause in [
        ({"pixel_range": (0, 9)}, "pixel_range has no effect"),
        ({"bands": (1,)}, "bands has no effect"),
        ({"pixel_range": (9, 9)}, "lower value first"),
        ({"bands": (1, 2)}, "three numbers or one"),
    ]:
        with pytest.raises(foveal.InputError, match=cause):
            foveal.train(**SHORT, data=photos, **field)


def test_only_training_images_are_measured():
    write_twins()
    save("deep/val/lit/hot.png", np.uint16(NOISE * 50000))
    assert foveal.train(**TINY, data="deep", dry_run=True).settings["pixel_range"] == [0, 4095]


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"augment.crop": "resized", "cache": 1, "workers": 1},
        {"probe": "linear", "weights": "none"},
        {"model": "whitened_cnn", "model_args": {}, "image_size": 20},
        {"task": "mae", "model": "mae_tiny", "model_args": SMALL_MAE, "image_size": 16},
    ],
)
def test_a_run_equals_one_on_the_same_pixels_in_eight_bits(fields):
    write_twins()
    deep, flat = (foveal.train(**SHORT | fields, data=data) for data in ("deep", "flat"))
    assert_same_run(deep, flat)
    assert np.array_equal(features(deep, "deep"), features(flat, "flat"))
    assert foveal.load(deep).evaluate("deep") == foveal.load(flat).evaluate("flat")
    pictures = [
        [part.partition('"')[0] for part in (run.path / "report.html").read_text().split("base64")]
        for run in (deep, flat)
    ]
    assert pictures[0][1:] == pictures[1][1:] != []


def test_regression_runs_do_so_too():
    write_twins()
    for name in ("deep", "flat"):
        paths = sorted(path.relative_to(name) for path in Path(name).rglob("*.png"))
        rows = (f"{path},{n / 7},{path.parts[0]}" for n, path in enumerate(paths))
        Path(name, "t.csv").write_text("\n".join(["image,target,split", *rows]))
    deep, flat = (
        foveal.train(**SHORT, data=f"{name}/t.csv", task="regression") for name in ("deep", "flat")
    )
    assert_same_run(deep, flat)


def test_referring_runs_do_so_too(text_encoder):
    runs = {}
    for name in ("deep", "flat"):
        table = write_mask_table(Path(name), images=4)
        for path in Path(name).glob("?.png"):
            grey = np.asarray(Image.open(path))[..., 0]
            save(path, np.uint16(grey) * 10 if name == "deep" else grey)
        fields = {"pixel_range": (0, 2550)} if name == "deep" else {}
        runs[name] = foveal.train(**tiny_cgformer(text_encoder), **fields, data=table, steps=1)
    assert_same_run(*runs.values())
    models = {name: foveal.load(run) for name, run in runs.items()}
    deep, flat = (model.predict(f"{name}/0.png", "cat")[0] for name, model in models.items())
    assert np.array_equal(deep.picture, flat.picture)
    assert models["deep"].evaluate("deep/table.csv") == models["flat"].evaluate("flat/table.csv")


def test_the_cache_keeps_ranges_apart():
    write_twins(white=8190)
    foveal.train(**SHORT, data="deep", cache=1)
    wide = foveal.train(**SHORT, data="deep", cache=1, pixel_range=(0, 8190))
    assert_same_run(wide, foveal.train(**SHORT, data="flat"))


def test_check_compares_pixels_in_the_range(cli):
    write_twins(top=200)  # Out of 65535, the dim ones would all be black.
    shutil.copy("deep/train/dim/0.png", "deep/train/dim/copy.png")
    (problem,) = json.loads(cli("check", "deep", "--json").out)["problems"]
    assert "duplicate" in problem["reason"]


def test_a_run_resumes_in_its_range():
    write_twins()
    foveal.train(**SHORT, data="deep", out="cut", hooks=[StopAt(2)])
    assert_same_run(
        foveal.train(**SHORT, data="deep", out="cut"), foveal.train(**SHORT, data="deep")
    )


def test_a_run_stored_without_a_range_keeps_its_scaling(monkeypatch, cli):
    write_twins(white=65535)
    with monkeypatch.context() as first_release:
        first_release.setattr(Builder, "_choose_decoding", lambda self: Decoding())
        foveal.train(**SHORT, data="deep", out="old", hooks=[StopAt(2)])
    assert cli("resume", "old").status == 0
    assert_same_run("old", flat := foveal.train(**SHORT, data="flat"))
    assert np.array_equal(features("old", "deep"), features(flat, "flat"))
    assert config_of("old")["format"] == 1


def test_fine_tuning_keeps_a_range_that_suits_the_images(photos):
    def tuned(data):
        return foveal.train(weights="first", data=data, dry_run=True).settings.get("pixel_range")

    write_twins()
    foveal.train(**SHORT, data="deep", pixel_range=(0, 5000), out="first")
    assert (tuned("deep"), tuned(photos)) == ([0, 5000], None)
    write_twins(top=60000, white=65535)
    assert tuned("deep") == [0, 65535]


def test_a_student_sees_images_as_its_teacher_does():
    def student(teacher, **fields):
        fields |= {"distill.teacher": teacher, "dry_run": True}
        return foveal.train(**TINY, data="deep", **fields).settings.get("pixel_range")

    write_twins()
    foveal.train(**SHORT, data="deep", pixel_range=(0, 99), out="ranged")
    foveal.train(**SHORT, data="flat", out="plain")
    assert (student("ranged"), student("plain")) == ([0, 99], None)
    with pytest.raises(foveal.InputError, match="pixel_range must be the teacher's"):
        student("ranged", pixel_range=(0, 4095))


def test_a_model_without_a_range_can_be_given_one():
    write_twins()
    run = foveal.train(**SHORT, data="flat")
    assert np.array_equal(features(run, "deep", pixel_range=(0, 4095)), features(run, "flat"))


@pytest.mark.parametrize(
    ("dtype", "gain", "offset", "stored"),
    [
        ("u2", 4095 / 255, 0, [0, 4095]),
        ("f4", 4 / 255, -1, [-1, 3]),
        ("f4", 1 / 255, 0, None),
        ("i8", 1, 0, None),
    ],
)
def test_arrays_share_one_range_between_their_splits(dtype, gain, offset, stored):
    pixels = np.random.default_rng(0).integers(256, size=(12, 12, 12), dtype=np.uint8)
    labels = {"y_train": np.arange(12) % 2, "y_val": np.arange(12) % 2}
    for name, convert in (("flat", np.uint8), ("deep", lambda x: x * float(gain) + offset)):
        train, val = (
            convert(x).astype("u1" if name == "flat" else dtype) for x in (pixels, pixels // 20)
        )
        np.savez(name, x_train=train, x_val=val, **labels)
    deep, flat = (foveal.train(**SHORT, data=data) for data in ("deep.npz", "flat.npz"))
    assert deep.settings.get("pixel_range") == stored
    assert_same_run(deep, flat)


def test_an_export_says_how_to_scale(cli):
    onnx = pytest.importorskip("onnx")
    write_twins()
    assert cli("export", foveal.train(**SHORT, data="deep").path, "--out", "a.onnx").status == 0
    metadata = {each.key: each.value for each in onnx.load("a.onnx").metadata_props}
    assert json.loads(metadata["preprocessing"])["pixel_range"] == [0, 4095]
    assert "map 0.0 to 0 and 4095.0 to 255" in metadata["pixels"]
