"""How images find their masks, in data as it is downloaded."""

import base64
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from foveal.data.run_data import RunData
from foveal.tasks.segmentation.data.legend import IGNORE, Legend
from tests.segmentation_data_support import (
    BLACK,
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
)

TASK = ("--task", "segmentation")


def write_pairs(image, mask, numbers=range(4), values=(0, 1, 2), **options):
    for number in numbers:
        photo(f"data/{image.format(number)}")
        save(f"data/{mask.format(number)}", painted(scene(number), values), **options)


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("{}.jpg", "{}.png"),
        ("{}.png", "{}_mask.png"),
        ("{}_sat.jpg", "{}_mask.png"),
        ("img_{}.png", "mask_{}.png"),
        ("images/image{}.png", "masks/mask{}.png"),
        ("images/A{}.JPG", "masks/a{}.png"),
        ("images/road_segment_{}.jpg", "masks/road_segment_{}_mask.gif"),
        ("train/a{}.png", "trainannot/a{}.png"),
        ("train/a{}.png", "train_labels/a{}_L.png"),
        ("Input/ISIC_{}.jpg", "GroundTruth/ISIC_{}_segmentation.png"),
        ("img_dir/train/{}.jpg", "ann_dir/train/{}.png"),
        ("segmentation/images/{}.jpg", "segmentation/masks/{}.png"),
        ("labelled_images/{}.jpg", "masks/{}.png"),
        ("Tile {}/images/a.jpg", "Tile {}/masks/a.png"),
        ("case{}/image.png", "case{}/mask.png"),
    ],
)
def test_masks_are_paired_by_name(cli, image, mask):
    write_pairs(image, mask)
    found = checked(cli)
    assert (found["task"], found["problems"]) == ("segmentation", "")
    assert_masks(read(), scenes())


def test_check_names_what_is_missing_damaged_or_of_another_size(cli):
    write_scenes((0, 1, 2), count=8)
    Path("data/masks/00.png").unlink()
    Path("data/images/01.jpg").unlink()
    save("data/masks/02.png", scene()[:20])
    Path("data/masks/03.png").write_bytes(b"no image")
    problems = checked(cli)["problems"].splitlines()
    assert [line.split(",")[0] for line in problems] == [
        "data/images/00.jpg: its mask is missing",
        "data/masks/01.png: no image has this mask's name",
        "data/masks/02.png: the mask is 48 x 20",
        "data/masks/03.png: it is empty or not an image",
    ]
    assert_masks(read(), scenes(8)[4:])


def test_masks_that_are_all_of_another_size_are_refused(cli):
    write_scenes((0, 1, 2))
    for number in range(4):
        photo(f"data/images/{number:02}.jpg", (HEIGHT, WIDTH))
    assert "the mask is 48 x 32, but" in refusal(cli)


def test_masks_under_other_names_are_never_paired_by_order(cli):
    write_pairs("images/a{}.jpg", "masks/b{}.png")
    assert "none has the name of one image" in refusal(cli, *TASK)
    assert "--task segmentation" in refusal(cli)
    rows = (f"images/a{n}.jpg,masks/b{n}.png,{'val' if n == 3 else 'train'}" for n in range(4))
    text("data/pairs.csv", "\n".join(["image,mask,split", *rows]))
    found = checked(cli)
    assert (found["images"], found["problems"]) == ({"train": 3, "val": 1}, "")
    assert_masks(read(), scenes(3))
    assert_masks(read("data/pairs.csv"), scenes(3))


def test_splits_and_parts_that_number_their_files_alike_are_kept_apart(cli):
    for at, split in enumerate(("train", "val", "test")):
        for number in range(2):
            photo(f"data/{split}/{number}.png")
            save(f"data/{split}annot/{number}.png", scene(2 * at + number))
    Path("data/val/0.png").unlink()
    splits = reader().splits("data")
    for split, numbers in {"train": (0, 1), "val": (3,), "test": (4, 5)}.items():
        assert_masks(splits[split], [scene(number) for number in numbers])
    assert "valannot/0.png: no image" in checked(cli)["problems"]


def test_parts_are_held_out_whole():
    for part in range(6):
        write_pairs(f"Tile {part}/images/{{}}.jpg", f"Tile {part}/masks/{{}}.png", range(3))
    train, val = RunData.read(reader(), "data", None).split_as_new_run(None, None)
    ours, theirs = (
        {Path(own.images.name(at)).parts[1] for at in range(len(own))} for own in (train, val)
    )
    assert (len(ours), len(theirs), len(val)) == (5, 1, 3)


def test_several_files_in_mixed_modes_are_one_mask_and_class_folders_keep_their_task(cli):
    for name in ("benign", "malignant"):
        for number in range(2):
            stem = f"data/{name}/{name} ({number})"
            photo(f"{stem}.png")
            save(f"{stem}_mask.png", scene(number) == 1, ("1", "RGBA")[number])
            save(f"{stem}_mask_1.png", scene(number) == 2, ("RGB", "P")[number])
    assert "so --task segmentation would work too" in cli("check", "data").out
    assert checked(cli)["task"] == "classification"
    assert checked(cli, *TASK)["problems"] == ""
    assert_masks(read(), [mask > 0 for mask in scenes(2)] * 2)


def test_a_table_of_labels_keeps_its_task(cli):
    write_pairs("images/a{}.jpg", "masks/a{}.png")
    text("data/meta.csv", "image_id,dx\na0,mel\na1,mel\na2,nv\na3,nv")
    assert checked(cli)["task"] == "classification"
    assert checked(cli, *TASK)["images"] == {"train": 4}


def test_a_table_gives_splits_and_groups(cli):
    write_pairs("images/a{}.jpg", "masks/a{}.png")
    rows = [f"images/a{n}.jpg,masks/a{n}.png,{'val' if n == 3 else 'train'},o" for n in range(4)]
    text("data/metadata.csv", "\n".join(["image,mask,split,patient_id", *rows]))
    found = checked(cli)
    assert (found["task"], found["images"]) == ("segmentation", {"train": 3, "val": 1})
    assert "share a group" in checked(cli, "--columns", "group=patient_id")["problems"]


def test_a_class_that_is_called_mask_holds_no_masks(cli):
    for number in range(4):
        photo(f"data/mask/{number}.jpg")
        photo(f"data/face/{number}.jpg")
    assert "segmentation" not in cli("check", "data").out


def test_pets_are_split_by_their_lists(cli):
    write_pairs("images/pug_{}.jpg", "annotations/trimaps/pug_{}.png", range(7), (2, 1, 3))
    for name, numbers in {"trainval": range(4), "test": (4, 5)}.items():
        text(f"data/annotations/{name}.txt", "".join(f"pug_{n} {n % 2} 1 1\n" for n in numbers))
    found = checked(cli)
    assert found["splits"] == {"train": dict.fromkeys("123", 4), "test": dict.fromkeys("123", 2)}
    assert found["problems"].endswith("annotations/trainval.txt: pug_6.jpg")
    assert_masks(read(ignore=[3]), [painted(mask, (1, 0, IGNORE)) for mask in scenes()])


def test_pascal_voc_takes_the_class_masks_and_their_lists(cli):
    palette = [BLACK, RED, GREEN]
    write_pairs("JPEGImages/a{}.jpg", "SegmentationClass/a{}.png", palette=palette)
    write_pairs("JPEGImages/a{}.jpg", "SegmentationObject/a{}.png", range(5), (0, 2, 1))
    lists = {"train": "012", "val": "3", "trainval": "0123"}
    for name, numbers in lists.items():
        text(f"data/ImageSets/Segmentation/{name}.txt", "".join(f"a{n}\n" for n in numbers))
    text("data/ImageSets/Main/train.txt", "a3\na4\n")
    text("data/ImageSets/Main/val.txt", "a0\na1\na2\n")
    assert checked(cli)["images"] == {"train": 3, "val": 1}
    assert_masks(read(), scenes(3))


def test_the_refusal_of_cityscapes_gives_flags_that_work(cli):
    for split, city in (("train", "aachen"), ("train", "ulm"), ("val", "lindau")):
        stem = f"{split}/{city}/{city}_{{:06}}_000019"
        kinds = {"color": [BLACK, RED, GREEN], "instanceIds": (4, 7, 99), "labelIds": (4, 7, 26)}
        for kind, values in kinds.items():
            image, mask = f"leftImg8bit/{stem}_leftImg8bit.png", f"gtFine/{stem}_gtFine_{kind}.png"
            write_pairs(image, mask, range(2), values)
        for number in range(2):
            text(f"data/gtFine/{stem.format(number)}_gtFine_polygons.json", {"objects": []})
    flags = shlex.split(refusal(cli).splitlines()[-1])
    assert checked(cli, *flags)["splits"]["val"] == {"road": 2, "car": 2}
    samples = read(mask_suffix="_gtFine_labelIds", classes=["cityscapes"])
    assert len(samples.legend.names) == 19
    assert_masks(samples, [painted(mask, (IGNORE, 0, 13)) for mask in scenes(2)] * 2)


def test_the_user_chooses_among_folders_of_masks(cli):
    write_pairs("images/{}.jpg", "masks/first/{}.png")
    write_pairs("images/{}.jpg", "masks/second/{}.png", values=(0, 1, 0))
    flags = shlex.split(refusal(cli).splitlines()[-1])
    assert checked(cli, *flags)["splits"] == {"train": {"0": 4, "1": 4}}


def test_a_flag_names_a_folder_that_no_word_gives_away():
    write_pairs("images/{}_training.tif", "1st_manual/{}_manual1.gif")
    write_pairs("images/{}_training.tif", "mask/{}_training_mask.gif", values=(0, 255, 255))
    assert_masks(read(mask_folder="1st_manual"), scenes())


def test_validation_data_that_lies_apart_gets_the_training_classes():
    write_scenes((1, 2, 3))
    write_scenes((1, 3), root="other")
    _, val = RunData.read(reader(), "data", "other").split_as_new_run(None, None)
    assert_masks(val, [2 * mask for mask in scenes(classes=2)])


def test_a_class_that_training_lacks_is_reported(cli):
    write_scenes((0, 1), root="data/train")
    write_scenes((0, 1, 2), root="data/val")
    assert "its class '2' is in val, but not in train" in checked(cli)["problems"]


def corners(left, top, right, bottom):
    return [[left, top], [right, top], [right, bottom], [left, bottom]]


def boxed(*boxes):
    mask = np.zeros((HEIGHT, WIDTH), np.uint8)
    for value, (left, top, right, bottom) in boxes:
        mask[top:bottom, left:right] = value
    return mask


LEAF, SPOT = (2, 4, 30, 28), (10, 8, 16, 12)


def write_labelme(name, **boxes):
    """LabelMe's outlines include their last row and column."""
    photo(f"data/{name}.jpg")
    shapes = [
        {"label": label, "shape_type": "polygon", "points": corners(a, b, c - 1, d - 1)}
        for label, (a, b, c, d) in boxes.items()
    ]
    text(f"data/{name}.json", {"shapes": shapes, "imageWidth": WIDTH, "imageHeight": HEIGHT})


def write_converted(name, **boxes):
    photo(f"data/{name}_json/img.png")
    photo(f"data/{name}_json/label_viz.png")
    mask = boxed(*enumerate(boxes.values(), 1))
    save(f"data/{name}_json/label.png", mask, palette=[BLACK, RED, GREEN])
    text(f"data/{name}_json/label_names.txt", "\n".join(["_background_", *boxes]))


@pytest.mark.parametrize(
    "writers", [[write_labelme], [write_converted], [write_labelme, write_converted]]
)
def test_labelme_classes_are_numbered_by_name_over_the_set(cli, writers):
    for write in writers:
        write("a", spot=SPOT)
        write("b", leaf=LEAF, spot=SPOT)
        write("c", leaf=LEAF)
    assert checked(cli)["splits"] == {"train": {"background": 3, "leaf": 2, "spot": 2}}
    assert_masks(read(), [boxed((2, SPOT)), boxed((1, LEAF), (2, SPOT)), boxed((1, LEAF))])


def test_labelme_shapes_of_every_kind_are_drawn_and_a_bad_file_is_named(cli):
    for name in "abc":
        write_labelme(name, leaf=LEAF)
    save("bitmap.png", np.ones((2, 3), np.uint8))
    bitmap = base64.b64encode(Path("bitmap.png").read_bytes()).decode()
    shapes = {
        "rectangle": [[5, 3], [0, 0]],
        "circle": [[20, 5], [23, 5]],
        "line": [[0, 26], [20, 26]],
        "point": [[40, 24]],
        "mask": [[40, 2], [42, 3]],
    }
    records = [
        {"label": k, "shape_type": k, "points": p, "mask": bitmap} for k, p in shapes.items()
    ]
    text("data/a.json", {"shapes": records})
    text("data/b.json", {"shapes": [{"label": "leaf", "points": [[1, 2]]}]})
    samples = read()
    spots = [(3, 5), (5, 22), (26, 10), (24, 40), (3, 42)]
    assert [samples.legend.names[samples.mask(0)[spot]] for spot in spots] == [*shapes]
    assert "b.json: its image is left out: the polygon 'leaf' has" in checked(cli)["problems"]


def write_coco(split, categories, objects):
    images = [
        {"id": n, "file_name": f"{n}.jpg", "width": WIDTH, "height": HEIGHT}
        for n in range(len(objects))
    ]
    annotations = [
        {
            "image_id": n,
            "category_id": categories.index(name),
            "segmentation": [np.ravel(corners(*box)).tolist()],
        }
        for n, own in enumerate(objects)
        for name, box in own.items()
    ]
    for image in images:
        photo(f"data/{split}/{image['file_name']}")
    listed = [{"id": number, "name": name} for number, name in enumerate(categories)]
    content = {"images": images, "annotations": annotations, "categories": listed}
    text(f"data/{split}/_annotations.coco.json", content)


def test_coco_polygons_are_drawn_on_request(cli):
    write_coco("train", ["parent", "leaf", "spot"], [{"spot": SPOT, "leaf": LEAF}, {}])
    write_coco("valid", ["spot", "leaf"], [{"spot": SPOT}])
    lines = cli("check", "data").out
    assert "task: referring" in lines
    assert "--task segmentation would work too" in lines
    assert checked(cli, *TASK)["problems"] == ""
    splits = reader().splits("data")
    assert splits["train"].legend.names == ("background", "leaf", "spot")
    assert_masks(splits["train"], [boxed((1, LEAF), (2, SPOT)), boxed()])
    assert_masks(splits["val"], [boxed((2, SPOT))])
    model = reader().with_legend(Legend.of_names(["spot", "background"]))
    assert_masks(model.splits("data/valid/_annotations.coco.json")["train"], [1 - boxed((1, SPOT))])


@pytest.mark.parametrize(
    ("image", "mask"),
    [("images/2{}_training.tif", "1st_manual/2{}_manual1.gif"), ("a_{}.bmp", "a_{}_anno.bmp")],
)
def test_masks_may_be_called_manual_or_anno(image, mask, cli):
    for number, own in enumerate(scenes(classes=2)):
        photo(f"data/{image.format(number)}")
        Path("data", mask).parent.mkdir(exist_ok=True)
        Image.fromarray(255 * own).save(f"data/{mask.format(number)}")
    assert "task: segmentation" in cli("check", "data").out


def test_yolo_polygons_are_drawn_on_request(cli):
    def row(number, box):
        return " ".join(map(str, [number, *np.divide(corners(*box), (WIDTH, HEIGHT)).ravel()]))

    rows = {"a": f"{row(1, SPOT)}\n{row(0, LEAF)}", "b": "", "c": None, "d": ""}
    for name, content in rows.items():
        photo(f"data/images/train/{name}.jpg")
        if content is not None:
            text(f"data/labels/train/{name}.txt", content)
    photo("data/images/val/a.jpg")
    text("data/labels/val/a.txt", row(0, LEAF))
    text("data/data.yaml", "names: [leaf, spot]")
    assert "--task segmentation" in refusal(cli)
    text("data/labels/train/d.txt", "0 .5 .5 .1 .1")
    assert "d.txt: line 1 is a box" in checked(cli, *TASK)["problems"]
    splits = reader().splits("data")
    assert splits["train"].legend.names == ("background", "leaf", "spot")
    assert_masks(splits["train"], [boxed((1, LEAF), (2, SPOT)), boxed(), boxed()])
    assert_masks(splits["val"], [boxed((1, LEAF))])


def test_boxes_are_refused(cli):
    for name in "ab":
        photo(f"data/images/{name}.jpg")
        text(f"data/labels/{name}.txt", "0 .5 .5 .1 .1")
    assert "cannot train on boxes" in refusal(cli, *TASK)


def test_label_studio_masks_are_refused(cli):
    write_pairs("images/{}.jpg", "masks/task-{0}-annotation-{0}-by-1-tag-Leaf-0.png")
    assert "named by task and not by image" in refusal(cli, *TASK)


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("train.csv", "ImageId,EncodedPixels\na.jpg,1 3 40 2\nb.jpg,7 2", "column EncodedPixels"),
        ("annotations.xml", '<annotations><image><mask rle="1, 3"/></image>', "CVAT's own"),
    ],
)
def test_run_lengths_that_are_not_cocos_are_refused(cli, file, content, cause):
    for name in "ab":
        photo(f"data/images/{name}.jpg")
    text(f"data/{file}", content)
    assert cause in refusal(cli, *TASK)


def test_an_archive_is_refused(cli):
    write_scenes((0, 1, 2))
    shutil.make_archive("data", "zip", "data")
    assert "Unpack it" in refusal(cli, *TASK, data="data.zip")
