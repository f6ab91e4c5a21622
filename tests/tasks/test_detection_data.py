"""Boxes as users bring them."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps

from foveal.data.reader import open_reader
from foveal.errors import InputError
from foveal.tasks.detection import SPEC
from foveal.tasks.detection.data.samples import CLASS, CROWD, DIFFICULT, KIND, PLAIN
from tests.detection_support import FORMATS, as_coco, coco, text, voc, write_images, write_scenes

LABELS = Path("data/train/labels/0.txt")


def read(data="data", **fields):
    return open_reader(SPEC, fields).find(str(data))


def objects_of(found, split="train", stem="0"):
    samples = found.splits[split]
    index = [Path(samples.images.name(at)).stem for at in range(len(samples))].index(stem)
    names = [*samples.classes]
    return [(names[int(r[CLASS])], *r[:4].round(3).tolist()) for r in samples.targets[index]]


def problems(found):
    return "\n".join(map(str, found.problems))


@pytest.mark.parametrize("kind", FORMATS)
def test_each_format_is_recognised_and_gives_the_boxes_that_were_drawn(kind, cli):
    FORMATS[kind]("data", images := write_images("data", sizes=((80, 48), (64, 90))))
    checked = json.loads(cli("check", "data", "--json").out)
    assert (checked["task"], checked["problems"]) == ("detection", [])
    assert checked["splits"] == {"train": {"red": 8, "blue": 8}, "val": {"red": 3, "blue": 3}}
    found = read()
    for path, (_, objects) in images.items():
        assert objects_of(found, path.parts[1], path.stem) == objects


def test_check_counts_objects_by_size(cli):
    write_scenes("data", "voc")
    text("data/train/labels/0.xml", voc([("red", 0, 0, 60, 40)]))
    assert "red 7 small 1 medium 0 large" in " ".join(cli("check", "data").out.split())


@pytest.mark.parametrize(
    "entry", ["../train/images", "data/train/images", "/gone/data/train/images", "train.txt"]
)
@pytest.mark.parametrize("given", ["data", "data/data.yaml"])
def test_a_yaml_is_resolved_from_its_own_folder(entry, given):
    write_scenes("data")
    write_scenes(".", train=2)  # Another set, where ../train leads.
    text("data/train.txt", "".join(f"./train/images/{n}.png\n" for n in range(8)))
    text("data/data.yaml", f"path: ../x\ntrain: {entry}\nval: val/images\nnames: {{0: a, 1: b}}")
    splits = read(given).splits
    assert {name: each.counts()["a"] for name, each in splits.items()} == {"train": 8, "val": 3}


def test_a_yaml_with_a_missing_split_is_refused_and_one_that_validates_on_train_is_not_heeded():
    write_scenes("data")
    shutil.rmtree("data/val")
    text("data/data.yaml", "train: train/images\nval: elsewhere/x\nnames: [a, b]")
    with pytest.raises(InputError, match="val images, elsewhere/x, are not found"):
        read()
    text("data/data.yaml", "train: train/images\nval: train/images\nnames: [a, b]")
    assert [*read().splits] == ["train"]


def test_each_yolo_row_is_judged_alone_and_named_by_its_line():
    write_scenes("data")
    rows = ["0 .25 .25 .501 .5", "1 .5 .5 .75 .5 .6 1", "1 .5 .5 .75 .5 .6 1", "0 1 .5 1 .5"]
    rows += ["0 .5 .5 0 .5", "0 .5 .5 x .5", "7 .5 .5 .5 .5", "0 nan .5 .5 .5", "0 40 20 9 9"]
    text(LABELS, "\n".join(rows))
    found = read()
    assert objects_of(found) == [
        ("red", 0, 0, 40.04, 24),
        ("blue", 40, 24, 60, 48),
        ("red", 40, 12, 80, 36),
        ("7", 20, 12, 60, 36),
    ]
    assert {each.path for each in found.problems} == {str(LABELS)}
    said = problems(found)
    assert [n for n in range(1, 10) if f"line {n} " in said] == [4, 5, 6, 7, 8, 9]
    assert "repeat another are left out: 1" in said


def test_keypoints_are_not_taken_for_a_polygon():
    write_scenes("data")
    text("data/data.yaml", "train: train/images\nkpt_shape: [1, 2]\nnames: [red, blue]")
    text(LABELS, "0 .5 .5 .5 .5 .1 .1")
    assert objects_of(read()) == [("red", 20, 12, 60, 36)]


@pytest.mark.parametrize("has_yaml", [True, False])
def test_images_without_a_file_are_background_unless_nearly_all_are(has_yaml, caplog):
    write_scenes("data", train=60, val=2)
    if not has_yaml:
        Path("data/data.yaml").unlink()
    LABELS.unlink()
    assert objects_of(read()) == []
    assert "background: 1" in caplog.text
    for number in range(1, 57):
        LABELS.with_stem(str(number)).unlink()
    with pytest.raises(InputError, match=r"Only \d of the 6\d images"):
        read()


def test_a_short_list_of_classes_among_the_labels_is_no_label_file():
    write_scenes("data")
    Path("data/data.yaml").unlink()
    text("data/train/labels/classes.txt", "red\n")
    found = read()
    assert found.splits["train"].counts() == {"red": 8, "1": 8}
    assert "has the class 1, for which classes.txt has no name" in problems(found)


def test_voc_files_are_read_as_tools_write_them():
    write_scenes("data", "voc")
    part = "<part><name>head</name><bndbox><xmin>1</xmin></bndbox></part>"
    objects = [("red", 1.5, 2, 9.25, 8, part, "<difficult/>"), ("red", 5, 5, 5, 9)]
    objects += [("blue", 1, 1, 9, 9, "<difficult>1</difficult>")]
    text("data/train/labels/0.xml", voc(objects, (0, 0)))
    found = read()
    assert objects_of(found) == [("red", 1.5, 2, 9.25, 8), ("blue", 1, 1, 9, 9)]
    assert found.splits["train"].targets[0][:, KIND].tolist() == [PLAIN, DIFFICULT]
    assert "0.xml: line 3 has an empty box" in problems(found)


@pytest.mark.parametrize(
    "content", ["<annotation><obj", '<!DOCTYPE a [<!ENTITY b "c">]><a>&b;</a>']
)
def test_an_image_whose_file_is_broken_is_left_out_and_not_background(content):
    write_scenes("data", "voc")
    text("data/train/labels/0.xml", content)
    found = read()
    assert len(found.splits["train"]) == 7
    assert "0.xml: its image is left out" in problems(found)


def test_vocs_main_lists_give_the_splits():
    for path, (size, objects) in write_images("made", val=0).items():
        text(f"data/Annotations/{path.stem}.xml", voc(objects, size))
    shutil.move("made/train/images", "data/JPEGImages")
    lists = {"train": "01234", "val": "56", "trainval": "0123456", "test": "7"}
    for name, stems in lists.items():
        text(f"data/ImageSets/Main/{name}.txt", "\n".join(stems))
    text("data/ImageSets/Main/red_train.txt", "".join(f"{n} {(-1) ** n}\n" for n in range(5)))
    text("data/ImageSets/Layout/val.txt", "0\n1\n")
    assert {n: len(own) for n, own in read().splits.items()} == {"train": 5, "val": 2, "test": 1}


def test_coco_categories_go_by_name_and_keep_their_ids():
    as_coco("data", images := write_images("data"))
    val = {path: each for path, each in images.items() if path.parts[1] == "val"}
    content = coco(val, {"blue": 1, "red": 2})
    for annotation in content["annotations"]:
        annotation |= {"id": 0, "iscrowd": None, "image_id": str(annotation["image_id"])}
    content["annotations"][0]["iscrowd"] = 1
    text("data/val/_annotations.coco.json", content)
    found = read()
    assert found.splits["train"].classes == found.splits["val"].classes == {"red": 3, "blue": 17}
    assert objects_of(found, "val", "100") == images[Path("data/val/images/100.png")][1]
    assert found.splits["val"].objects[:, KIND].tolist() == [CROWD, *[PLAIN] * 5]


def test_coco_with_polygons_stays_referring_and_gives_boxes_on_request(cli):
    write_scenes("data", "coco")
    for path in Path("data").glob("*/*.json"):
        content = json.loads(path.read_text())
        for annotation in content["annotations"]:
            annotation |= {"segmentation": [[1, 2, 9, 2, 9, 7]], "bbox": []}
        text(path, content)
    assert "--task detection" in cli("check", "data").out
    assert {each[1:] for each in objects_of(read())} == {(1, 2, 9, 7)}


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
@pytest.mark.parametrize("is_stored_view", [True, False])
def test_the_recorded_size_says_which_view_of_a_turned_photo_was_labelled(
    orientation, is_stored_view
):
    write_scenes("data", "voc")
    stored, exif = Image.new("RGB", (80, 48)), Image.Exif()
    stored.paste("white", (8, 4, 30, 14))
    exif[0x112] = orientation
    stored.save("data/train/images/0.png", exif=exif)
    upright = ImageOps.exif_transpose(Image.open("data/train/images/0.png"))
    drawn_on = stored if is_stored_view else upright
    text("data/train/labels/0.xml", voc([("red", *drawn_on.getbbox())], drawn_on.size))
    assert objects_of(read()) == [("red", *upright.getbbox())]


def test_yolo_boxes_on_a_turned_photo_are_upright_and_counted(caplog):
    write_scenes("data")
    (exif := Image.Exif())[0x112] = 6
    Image.new("RGB", (80, 48)).save("data/train/images/0.png", exif=exif)
    text(LABELS, "0 .25 .25 .5 .5")
    assert objects_of(read()) == [("red", 0, 0, 24, 40)]
    assert "one of 1 photos with an EXIF rotation" in caplog.text


def test_boxes_follow_an_image_that_was_resized_after_labelling():
    write_scenes("data", "voc")
    text("data/train/labels/0.xml", voc([("red", 20, 10, 160, 96)], (160, 96)))
    assert objects_of(read()) == [("red", 10, 5, 80, 48)]


def test_a_circle_has_a_box_and_a_line_is_named(cli):
    write_scenes("data", "labelme")
    shapes = [
        {"label": "red", "shape_type": kind, "points": [[20, 20], [23, 24]]}
        for kind in ("circle", "line")
    ]
    text("data/train/images/0.json", {"shapes": shapes})
    assert objects_of(found := read()) == [("red", 15, 15, 25, 25)]
    assert "shape 2 is left out: 'red' is a line" in problems(found)
    assert json.loads(cli("check", "data", "--json").out)["task"] == "detection"


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("filename,width,height,class,xmin,ymin,xmax,ymax", "{},80,48,red,8,12,24,36"),
        ("image,x1,y1,x2,y2,label", "{},8,12,24,36,red"),
        ("image,label,x,y,width,height", "{},red,8,12,16,24"),
        ("image,label,x_center,y_center,w,h", "{},red,0.2,0.5,0.2,0.5"),
        ("image_id,width,height,bbox,label", '{},80,48,"[8.0, 12, 16, 24]",red'),
        (
            "label_name,bbox_x,bbox_y,bbox_width,bbox_height,image_name,image_width,image_height",
            "red,8,12,16,24,{},80,48",
        ),
        ("", "{},8,12,24,36,red"),
    ],
)
def test_tables_of_boxes_in_their_usual_forms(header, row):
    write_images("data", val=0)
    rows = [row.format(f"train/images/{number}.png") for number in range(8)]
    text("data/boxes.csv", "\n".join([header, *rows]).strip())
    assert objects_of(read()) == [("red", 8, 12, 24, 36)]


def test_a_row_without_a_box_is_background_and_a_bad_one_is_named():
    write_scenes("data", "table")
    rows = Path("data/boxes.csv").read_text().splitlines()
    rows[1:3] = ["train/images/0.png,,,,,", "train/images/1.png,red,1,2,three,4"]
    text("data/boxes.csv", "\n".join(rows))
    assert objects_of(found := read()) == []
    assert "line 3 is left out" in problems(found)


def test_class_folders_with_boxes_keep_their_task(cli):
    for number, (path, (size, objects)) in enumerate(write_images("made", val=0).items()):
        text(
            target := Path("data", ("cat", "dog")[number % 2], f"{number}.xml"), voc(objects, size)
        )
        path.rename(target.with_suffix(".png"))
    assert json.loads(cli("check", "data", "--json").out)["task"] == "classification"
    assert "--task detection would work too" in cli("check", "data").out


def test_categories_choose_the_objects():
    write_scenes("data")
    samples = read(exclude_categories=("red",)).splits["train"]
    assert (len(samples), samples.counts(), samples.classes) == (8, {"blue": 8}, {"blue": 1})
    assert np.all(samples.objects[:, CLASS] == 0)


def task_of(cli):
    return json.loads(cli("check", "data", "--json").out)["task"]


@pytest.mark.parametrize("entry", ["/gone/x/train/images", "../train/images", "images/train/"])
def test_a_wrong_path_never_leads_to_the_images_of_other_splits(entry):
    write_scenes("made")
    for kind in ("images", "labels"):
        shutil.copytree(f"made/train/{kind}", f"data/{kind}/train")
        shutil.copytree(f"made/val/{kind}", f"data/{kind}/test")
    text("data/data.yaml", f"train: {entry}\nval: ../valid/images\nnames: [a, b]")
    assert {name: len(own) for name, own in read().splits.items()} == {"train": 8}


@pytest.mark.parametrize("names", [["1 euro", "2 euro"], ["yes", "no"], ["010", "#"], ["5", "7"]])
def test_yolo_names_are_taken_as_they_are_written(names):
    write_scenes("data")
    written = [f"'{name}'" if name == "#" else name for name in names]
    text("data/data.yaml", f"train: train/images\nnames: [{', '.join(written)}]")
    assert [*read().splits["train"].classes] == names
    Path("data/data.yaml").unlink()
    text("data/classes.txt", "\n".join(names))
    assert [*read().splits["train"].classes] == names


def test_each_folders_own_list_names_its_ids():
    write_scenes("data")
    Path("data/data.yaml").unlink()
    text("data/train/labels/classes.txt", "red\nblue")
    text("data/val/labels/classes.txt", "blue\nred")
    text("data/val/labels/100.txt", "0 .5 .5 .5 .5")
    assert objects_of(read(), "val", "100") == [("blue", 20, 12, 60, 36)]


def test_an_image_whose_objects_are_unknown_is_never_background():
    write_scenes("data", "voc")
    Path("data/train/labels/0.xml").unlink()
    text(LABELS, "0 .5 .5 .5 .5")
    text("data/train/labels/1.xml", voc([("red", "a", 1, 2, 3)]))
    assert len(read().splits["train"]) == 6


def test_names_differ_by_more_than_their_spaces_and_xml_may_declare_its_encoding():
    write_scenes("data", "voc")
    content = '<?xml version="1.0" encoding="GBK"?>' + voc(
        [("红 色", 1, 1, 9, 9), ("红  色", 2, 2, 9, 9)]
    )
    Path("data/train/labels/0.xml").write_bytes(content.encode("gbk"))
    assert read().splits["train"].counts()["红 色"] == 2


def test_a_coco_file_of_no_known_split_is_not_trained_on():
    write_scenes("data", "coco")
    Path("data/val").rename("data/minival")
    assert {name: len(own) for name, own in read().splits.items()} == {"train": 8}


def test_coco_paths_of_another_machine_are_found_by_name():
    write_scenes("data", "coco")
    path = Path("data/train/_annotations.coco.json")
    text(path, path.read_text().replace('"images/', '"/gone/upload/'))
    assert len(read().splits["train"]) == 8


def test_numbers_that_mean_something_else_are_refused_until_their_format_is_given():
    write_images("data", val=0)
    rows = [f"train/images/{number}.png,red,.75,.75,.5,.5" for number in range(8)]
    text(
        "data/boxes.csv",
        "\n".join(["image,cell_type,x,y,w,h", *rows, rows[0].replace(".75", "5.1")]),
    )
    with pytest.raises(InputError, match="box-format"):
        read()
    assert objects_of(read(**{"detection.box_format": "cxcywh"})) == [("red", 40, 24, 80, 48)]


def test_a_few_boxes_do_not_take_a_classifiers_data(cli):
    write_images("data", val=0)
    rows = [f"train/images/{number}.png,{'ab'[number % 2]}" for number in range(8)]
    text("data/train.csv", "\n".join(["image,label", *rows]))
    text(
        "data/bbox.csv",
        "\n".join(["image,label,x,y,w,h", *[f"{rows[0]},{n},1,9,9" for n in (1, 2)]]),
    )
    assert task_of(cli) == "classification"
    Path("data/train.csv").unlink()
    assert task_of(cli) == "detection"
