"""How the values and colours of masks become classes."""

import pickle
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageFilter

from foveal.errors import InputError
from foveal.tasks.segmentation.data import masks as mask_files
from foveal.tasks.segmentation.data.legend import IGNORE, Legend
from tests.segmentation_data_support import (
    BLACK,
    BLUE,
    GREEN,
    HEIGHT,
    RED,
    WIDTH,
    assert_masks,
    checked,
    painted,
    photo,
    read,
    reader,
    refusal,
    save,
    scene,
    scenes,
    text,
    write_scenes,
    write_set,
)

COLOURS = [BLACK, GREEN, RED]
NAMES = ("background", "leaf", "spot")


def test_255_is_the_object_where_masks_hold_only_0_and_255():
    expected = [*scenes(classes=2), np.zeros((HEIGHT, WIDTH), np.uint8)]
    write_set([255 * mask for mask in expected])
    samples = read()
    assert samples.counts() == {"0": 5, "255": 4}
    assert_masks(samples, expected)


@pytest.mark.parametrize("strays", [(1,), (2, 254)])
def test_stray_pixels_do_not_make_the_object_void(strays):
    masks = [255 * mask for mask in scenes(classes=2)]
    for mask in masks:
        mask[0, : len(strays)] = strays
    write_set(masks)
    assert read().legend.names == ("0", "255")


def test_a_trimaps_object_is_not_void_beside_two_greys():
    write_set([painted(mask, (0, 127 + n % 2, 255)) for n, mask in enumerate(scenes())])
    assert "255" in read().legend.names


def test_thin_classes_beside_a_void_are_no_blur():
    mask = np.zeros((HEIGHT, WIDTH), np.uint8)
    mask[-4:] = IGNORE
    for lane in range(1, 5):
        mask[:-4, 4 * lane : 4 * lane + 2] = lane
    write_set([mask] * 3)
    assert_masks(read(), [mask] * 3)


def test_a_turn_that_the_masks_size_cannot_confirm_is_told(caplog):
    write_scenes((0, 1, 2))
    path, exif = next(Path("data/images").iterdir()), Image.Exif()
    exif[ExifTags.Base.Orientation] = 3
    Image.open(path).save(path, exif=exif)
    read()
    assert "EXIF turns or mirrors 1 of the images" in caplog.text


def test_one_mask_of_0_and_255_among_class_numbers_has_no_object():
    write_set([*scenes(), 255 * scene(classes=2)])
    assert_masks(read(), [*scenes(), IGNORE * scene(classes=2)])


def test_an_object_may_be_1_in_some_masks_and_255_in_others(caplog):
    write_set([mask * (1, 255)[n % 2] for n, mask in enumerate(scenes(classes=2))])
    assert_masks(read(), scenes(classes=2))
    assert "read as one class" in caplog.text


@pytest.mark.parametrize("values", [(0, 128, 255), (1, 2, 3), (0, 7, 90)])
def test_each_value_is_a_class_and_none_is_made_up(values):
    write_scenes(values)
    samples = read()
    assert samples.legend.names == tuple(map(str, values))
    assert_masks(samples, scenes())


@pytest.mark.parametrize("ignore", [[0], 0, ["0"]])
def test_0_is_a_class_unless_it_is_ignored(ignore):
    mask = np.repeat(np.arange(151, dtype=np.uint8), 4)[None].repeat(8, 0)
    write_set([mask] * 2)
    assert_masks(read(), [mask] * 2)
    samples = read(ignore=ignore)
    assert samples.legend.names == tuple(map(str, range(1, 151)))
    assert_masks(samples, [mask - np.uint8(1)] * 2)


def test_check_prints_each_class_with_its_value_and_share(cli):
    write_scenes((1, 2, 3), count=1)
    write_scenes((1, 2, 3), count=1, root="data/val")
    lines = cli("check", "data", "--segmentation.ignore", 3).out.splitlines()
    at = lines.index("in train:")
    assert [line.split() for line in lines[at + 1 : at + 5]] == [
        ["name", "in", "the", "masks", "pixels"],
        ["1", "1", "60.68%"],
        ["2", "2", "22.92%"],
        ["(ignored)", "3", "16.41%"],
    ]


def test_a_palette_is_read_by_index_and_255_is_ignored():
    expected = scenes()
    expected[0][:2] = IGNORE
    write_set(expected, palette=[BLACK, RED, GREEN, *[BLUE] * 253])
    samples = read()
    assert (samples.legend.names, samples.legend.colours) == ((*"012",), (BLACK, RED, GREEN))
    assert_masks(samples, expected)


def test_palettes_that_differ_are_read_by_colour():
    write_scenes(COLOURS)
    save("data/masks/01.png", 2 - scene(1), palette=COLOURS[::-1])
    save("data/masks/02.png", scene(2), palette=COLOURS)
    samples = read()
    assert samples.legend.names == ("#000000", "#00B000", "#FF0000")
    assert samples.legend.colours == tuple(COLOURS)
    assert_masks(samples, scenes())
    for name in ("00", "03"):
        Path(f"data/masks/{name}.png").unlink()
    assert_masks(read(), scenes()[1:3])


def test_grey_masks_read_alike_in_every_mode_and_alpha_is_no_label():
    write_scenes((0, 1, 2), count=6)
    alpha = np.tri(HEIGHT, WIDTH, dtype=np.uint8) * 255
    save("data/masks/01.png", scene(1), "RGB")
    save("data/masks/02.png", np.dstack([scene(2), alpha]))
    save("data/masks/03.png", np.dstack([*[scene(3)] * 3, alpha]))
    save("data/masks/04.png", scene(4).astype(np.uint16))
    save("data/masks/05.png", scene(5), palette=COLOURS)
    assert_masks(read(), scenes(6))


@pytest.mark.parametrize("kind", [np.uint16, np.int32, np.float32])
def test_wide_values_are_classes(kind):
    write_set([mask.astype(kind) * 1000 for mask in scenes()], suffix=".tif")
    samples = read()
    assert samples.legend.names == ("0", "1000", "2000")
    assert_masks(samples, scenes())


@pytest.mark.parametrize("values", [(0, 255), (0, 128, 255), COLOURS])
@pytest.mark.parametrize("damage", ["jpeg", "jpeg as png", "blur"])
def test_ripples_and_soft_edges_make_no_classes(caplog, values, damage):
    expected = [m.repeat(5, 0).repeat(5, 1) for m in scenes(classes=len(values))]
    images = [Image.fromarray(painted(mask, values)) for mask in expected]
    if damage == "jpeg as png":
        write_set(images, root="lossy", suffix=".jpg", quality=70)
        images = [Image.open(path).copy() for path in sorted(Path("lossy/masks").iterdir())]
    if damage == "blur":
        images = [image.filter(ImageFilter.GaussianBlur(1)) for image in images]
    write_set(images, suffix=".jpg" if damage == "jpeg" else ".png")
    samples = read()
    assert len(samples.legend.names) == len(values)
    masks = [samples.mask(index) for index in range(4)]
    assert np.equal(masks, expected).mean() > 0.98
    assert_masks(samples, masks)
    assert "snapped to the nearest" in caplog.text


def test_thin_lines_in_jpeg_are_a_class():
    mask = np.zeros((96, 128), np.uint8)
    mask[np.arange(90), np.arange(90) + 9] = mask[40] = 1
    write_set([255 * mask] * 3, suffix=".jpg", quality=90)
    assert_masks(read(), [mask] * 3)


def test_class_numbers_that_jpeg_has_blurred_are_refused(cli):
    write_scenes((0, 1, 2), suffix=".jpg")
    assert "save the masks as PNG" in refusal(cli)


def test_stray_colours_are_snapped_and_a_small_class_is_kept(caplog):
    masks, expected = [painted(mask, COLOURS) for mask in scenes()], scenes()
    masks[0][14:17, 32:35], masks[1][0, 0] = (250, 4, 4), (60, 0, 50)
    for mask, classes in zip(masks, expected, strict=True):
        classes += classes > 0
        mask[31, 2:6], classes[31, 2:6] = BLUE, 1
    write_set(masks)
    assert_masks(read(), expected)
    assert "stray values (#3C0032, #FA0404)" in caplog.text


def test_a_few_grey_pixels_in_binary_masks_are_no_class():
    masks = [255 * mask for mask in scenes(classes=2)]
    masks[0][10, 10], masks[1][10, 10] = 254, 190
    write_set(masks)
    assert_masks(read(), scenes(classes=2))


def test_a_rare_class_number_is_kept():
    masks = scenes(20)
    masks[0][0, 0] = 3
    write_set(masks)
    assert_masks(read(), masks)


def test_a_colour_that_one_of_many_masks_holds_is_named_and_ignored(cli):
    write_scenes(COLOURS, count=20)
    mask = painted(scene(), COLOURS)
    mask[:6, -6:] = BLUE
    save("data/masks/00.png", mask)
    assert "00.png: it holds #0000FF, which is too rare" in checked(cli)["problems"]
    assert (read().mask(0)[:6, -6:] == IGNORE).all()
    assert not checked(cli, "--segmentation.ignore", "#0000ff")["problems"]


CLASS_FILES = {
    "annotations-info.txt": {"colors": COLOURS, "class_names": NAMES},
    "meta.json": {
        "classes": [
            {"title": name, "color": colour}
            for name, colour in zip(NAMES, ("#000000", "#00b000", "#FF0000"), strict=True)
        ]
    },
    "colors.json": dict(zip(NAMES, COLOURS, strict=True)),
    "class_dict.csv": "name,r,g,b\nbackground,0,0,0\nleaf,0,176,0\nspot,255,0,0",
    "label_colors.txt": "0 0 0\tbackground\n0 176 0\tleaf\n255 0 0\tspot",
    "labelmap.txt": "# label:color_rgb\nbackground:0,0,0::\nleaf:0,176,0::\nspot:255,0,0::",
}
VALUE_FILES = {
    "id2label.json": {"0": "background", "1": "leaf", "2": "spot"},
    "labels.json": {"background": 0, "leaf": 1, "spot": 2},
    "_classes.csv": "Pixel Value, Class\n0, background\n1, leaf\n2, spot",
    "classes.txt": "background\nleaf\nspot",
    "labels.txt": "__ignore__\nbackground\nleaf\nspot",
    "data.yaml": "names:\n  0: background\n  1: leaf\n  2: spot",
}


@pytest.mark.parametrize("file", [*CLASS_FILES, *VALUE_FILES])
@pytest.mark.parametrize("has_palette", [False, True])
def test_a_class_file_names_the_classes(cli, file, has_palette):
    if has_palette:
        write_scenes((0, 1, 2), palette=COLOURS)
    else:
        write_scenes(COLOURS if file in CLASS_FILES else (0, 1, 2))
    text(f"data/{file}", (CLASS_FILES | VALUE_FILES)[file])
    found = checked(cli)
    assert (found["task"], found["problems"], found["notices"]) == ("segmentation", "", "")
    assert read().legend.names == NAMES
    assert_masks(read(), scenes())


def test_cvat_colours_go_by_name_and_one_that_the_map_lacks_is_reported(cli):
    write_scenes(COLOURS)
    text(
        "data/labelmap.txt",
        "leaf:0,176,0::\nbackground:0,0,0::\nspot:255,0,0::\nbackground:9,9,9::\nrust:9,90,9::",
    )
    mask, expected = painted(scene(), COLOURS), [painted(each, (1, 0, 2)) for each in scenes()]
    mask[:3], mask[-2:], expected[0][-2:] = (9, 9, 9), BLUE, IGNORE
    save("data/masks/00.png", mask)
    assert read().counts() == {"leaf": 4, "background": 4, "spot": 4, "rust": 0}
    assert_masks(read(), expected)
    assert "00.png: it holds #0000FF, which labelmap.txt lacks" in checked(cli)["problems"]


@pytest.mark.parametrize(
    ("values", "content"),
    [
        (COLOURS, "leaf 1 2 3\nspot 4 5 6\nnothing 0 0 0"),
        (COLOURS, "background\nleaf\nspot"),
        ((0, 1, 2), "cat\ndog\nbird\nfish\nmouse"),
        ((0, 1, 2), "apple\nbackground\npear"),
        ((0, 5, 9), "background\nleaf\nspot"),
    ],
)
def test_a_class_file_that_does_not_match_gives_no_names(cli, values, content):
    write_scenes(values)
    unnamed = read().legend
    text("data/classes.txt", content)
    assert "classes.txt: its names are not used" in checked(cli)["notices"]
    assert read().legend == unnamed


@pytest.mark.parametrize(
    ("values", "content", "names"),
    [
        ((0, 1, 2), "leaf\nspot", ("0", "leaf", "spot")),
        ((1, 2, 3), "pet\nbackground\nborder", ("pet", "background", "border")),
        ((0, 255), "background\nroad", ("background", "road")),
        ((0, 1, 2), "Idx\tRatio\tName\n1\t0.6\twall\n2\t0.4\tsky", ("0", "wall", "sky")),
    ],
)
def test_a_list_is_fitted_to_the_values(values, content, names):
    write_scenes(values)
    text("data/classes.txt", content)
    assert read().legend.names == names


@pytest.mark.parametrize("ignore", ["leaf", "#00b000"])
def test_a_class_is_ignored_by_name_or_colour(ignore):
    write_scenes(COLOURS)
    text("data/labelmap.txt", CLASS_FILES["labelmap.txt"])
    samples = read(ignore=[ignore])
    assert samples.legend.names == ("background", "spot")
    assert_masks(samples, [painted(mask, (0, IGNORE, 1)) for mask in scenes()])


def test_the_setting_classes_names_merges_and_ignores():
    write_scenes((3, 5, 9))
    samples = read(classes=["9=thing", "3=ground", "5=thing"])
    assert samples.legend.names == ("thing", "ground")
    assert_masks(samples, [painted(mask, (1, 0, 0)) for mask in scenes()])
    samples = read(classes=["3=ground", "9=thing"])
    assert_masks(samples, [painted(mask, (0, IGNORE, 1)) for mask in scenes()])


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--segmentation.ignore", "7"], "has '7', but the masks hold only 0, 1, 2"),
        (["--segmentation.ignore", "1", "2"], "leave only the class 0"),
        (["--segmentation.classes", "road"], "VALUE=NAME"),
        (["--segmentation.classes", "road=7"], "neither a value"),
        (["--segmentation.classes", "1=a", "1=b"], "two names"),
        (["--segmentation.classes", "8=a", "9=b"], "only ignored pixels"),
        (["--segmentation.mask-suffix", "_gt"], "no masks"),
        (["--layout", "coco"], "no layout 'coco'. It has masks"),
    ],
)
def test_a_wrong_setting_is_refused(cli, flags, cause):
    write_scenes((0, 1, 2))
    assert cause in refusal(cli, *flags)


def test_too_many_classes_are_refused():
    write_set([np.repeat(np.arange(300, dtype=np.uint16), 4)[None].repeat(8, 0)] * 2)
    with pytest.raises(InputError, match="300 classes, and the limit is 255"):
        read()


@pytest.mark.parametrize("is_drawn_upright", [False, True])
def test_a_mask_lines_up_with_a_photo_that_the_camera_turned(is_drawn_upright):
    write_scenes((0, 1, 2), count=2)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    photo("data/images/00.jpg", (HEIGHT, WIDTH), exif=exif)
    save("data/masks/00.png", scene() if is_drawn_upright else np.rot90(scene()))
    samples = read()
    assert samples.sizes.tolist() == [[WIDTH, HEIGHT]] * 2
    assert_masks(samples, scenes(2))


def test_the_scan_is_kept_until_a_mask_changes(monkeypatch):
    write_scenes((0, 1, 2))
    before = read().fingerprint()
    with monkeypatch.context() as patch:
        patch.delattr(mask_files, "read_mask")
        assert read().fingerprint() == before
    save("data/masks/00.png", scene()[::-1])
    assert read().fingerprint() != before
    save("data/masks/00.png", 2 * scene())
    assert read().legend.names == (*"0124",)


def test_samples_and_legends_survive_being_stored():
    write_scenes(COLOURS)
    samples = read(ignore=["#FF0000"])
    assert Legend.model_validate(samples.legend.model_dump(mode="json")) == samples.legend
    some = pickle.loads(pickle.dumps(samples.take(np.array([3, 1]))))
    assert_masks(some, [samples.mask(3), samples.mask(1)])


def test_a_legend_of_names_has_a_colour_for_each():
    assert len(set(Legend.of_names([str(number) for number in range(255)]).colours)) == 255


def in_classes_of(legend, data="new", **options):
    samples = reader(**options).with_legend(legend).splits(data)["train"]
    assert (samples.legend.names, samples.legend.colours) == (legend.names, legend.colours)
    return samples


@pytest.mark.parametrize("values", [(1, 2, 3), (0, 1, 255), COLOURS, (0, 255)])
def test_a_model_reads_its_own_data_and_its_predictions(values):
    write_scenes(values)
    samples = read()
    masks = [samples.mask(index) for index in range(4)]
    assert in_classes_of(samples.legend, "data").legend == samples.legend
    predicted = [np.where(mask == IGNORE, 0, mask) for mask in masks]
    write_set(predicted, root="new", palette=samples.legend.colours)
    assert_masks(in_classes_of(samples.legend), predicted)
    assert_masks(read("new"), predicted)


def test_a_model_keeps_its_numbers_where_classes_are_absent_ignored_or_unknown(caplog):
    write_scenes((1, 2, 3))
    legend = read(ignore=[1]).legend
    write_scenes((1, 3, 9), root="new")
    assert_masks(in_classes_of(legend), [painted(m, (IGNORE, 1, IGNORE)) for m in scenes()])
    assert "it holds 9, which the model lacks" in caplog.text
    write_scenes((2, 3), root="other")
    samples = in_classes_of(legend, "other", ignore=[1, 2])
    assert_masks(samples, [painted(mask, (IGNORE, 1)) for mask in scenes(classes=2)])


def test_a_model_matches_named_classes_by_name():
    write_scenes((0, 1, 2), root="new")
    text("new/classes.txt", "background\nspot\nleaf")
    assert_masks(in_classes_of(Legend.of_names(NAMES)), [painted(m, (0, 2, 1)) for m in scenes()])


def test_a_model_with_only_names_reads_binary_masks_and_those_that_count_from_1():
    legend = Legend.of_names(["wall", "sky"])
    write_scenes((0, 255), root="new")
    assert_masks(in_classes_of(legend), scenes(classes=2))
    write_scenes((0, 1, 2), root="new")
    legend = Legend.of_names(legend.names, first=1)
    assert_masks(in_classes_of(legend, ignore=[0]), [m - np.uint8(1) for m in scenes()])


def test_a_model_that_was_trained_on_jpeg_masks_reads_exact_ones():
    masks = [painted(mask, COLOURS).repeat(5, 0).repeat(5, 1) for mask in scenes()]
    write_set(masks, suffix=".jpg")
    legend = read().legend
    assert "#FF0000" not in legend.names
    write_scenes(COLOURS, root="new")
    assert_masks(in_classes_of(legend), scenes())


def test_a_model_of_one_object_reads_it_as_1_or_255():
    write_scenes((0, 1), palette=[BLACK, RED])
    write_scenes((0, 255), root="new")
    assert_masks(in_classes_of(read().legend), scenes(classes=2))
    assert_masks(in_classes_of(read("new").legend, "data"), scenes(classes=2))


def test_masks_of_other_classes_are_refused():
    write_scenes(COLOURS, root="new")
    with pytest.raises(InputError, match="#00B000, #FF0000, which are not the model's classes"):
        in_classes_of(Legend.of_names(NAMES))
