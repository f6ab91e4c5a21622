"""Splits that a column gives, and folders or tables that only look like labels."""

import json
import shlex
import shutil
import time
from pathlib import Path

import pytest

from foveal.config.task_choice import task_of_data
from foveal.errors import InputError
from tests.data.downloads import class_folders, lines, mask, photo
from tests.support import reader_of

PETS = ("cat", "dog")


def counts(data="data", **fields):
    return {name: own.counts() for name, own in reader_of(**fields).splits(data).items()}


def each(**sizes):
    return {split: dict.fromkeys(PETS, size) for split, size in sizes.items()}


def table(name, header, *columns, folder="images"):
    """Eight photos, of a cat and a dog in turn. A column of four cells is spread over them."""
    for number in range(8):
        if not (path := Path("data", folder.format(PETS[number % 2]), f"p{number}.jpg")).exists():
            photo(path, number)
    rows = [
        [f"p{n}.jpg", *(c[n % 2 if len(c) == 2 else n // 2] for c in columns)] for n in range(8)
    ]
    lines(Path("data", name), [header, *(",".join(row) for row in rows)])


@pytest.mark.parametrize(
    ("column", "cells", "expected"),
    [
        ("is_valid", ["False", "False", "False", "True"], each(train=3, val=1)),
        ("is_train", "1100", each(train=2, test=2)),
        ("Usage", ["Training", "Training", "PublicTest", "PrivateTest"], each(train=2, test=2)),
        ("phase", ["train", "train", "val", "test"], each(train=2, val=1, test=1)),
        ("is_valid", "1110", each(train=4)),
        ("vehicle", ["train", "train", "test car", "bus"], each(train=4)),
    ],
)
@pytest.mark.parametrize(("name", "folder"), [("labels.csv", "images"), ("train.csv", "train")])
def test_a_column_of_any_name_gives_the_split(column, cells, expected, name, folder):
    table(name, f"file,label,{column}", PETS, cells, folder=folder)
    assert counts() == expected


def test_a_column_that_is_named_as_the_label_is_no_split():
    table("labels.csv", "file,is_valid", "0001")
    assert counts(columns={"label": "is_valid"}) == {"train": {"0": 6, "1": 2}}


@pytest.mark.parametrize(
    ("header", "columns"),
    [
        ("file,partition", ["0012"]),
        ("file,source,split", ["ab", ["train", "train", "val", "test"]]),
        ("file,label,split", [PETS, ["train", "train", "val", "test"]]),
    ],
)
def test_a_table_divides_class_folders(header, columns):
    table("index.csv", header, *columns, folder="images/{}")
    assert counts() == each(train=2, val=1, test=1)
    assert not reader_of().find("data").problems


def test_a_test_table_holds_its_images_out_whatever_its_labels():
    class_folders(Path("data/images"), PETS, 3)
    lines(Path("data/test.csv"), ["file,label", "cat/0.jpg,0", "dog/0.jpg,1"])
    assert counts() == each(train=2, test=1)


def test_validation_labels_of_other_names_are_the_cause_that_is_given():
    class_folders(Path("data/train"), PETS, 2)
    table("val.csv", "file,label", "01", folder="val")
    with pytest.raises(InputError, match=r"val.csv \(0, 1\) are not those of the class folders"):
        counts()


def test_an_id_that_many_images_share_may_be_the_label():
    table("train.csv", "id,landmark_id", "2233", folder="train/{}")
    with pytest.raises(InputError, match="--columns"):
        counts()
    assert counts(columns={"label": "landmark_id"}) == {"train": {"2": 4, "3": 4}}


def test_a_column_named_like_a_label_beats_measurements_and_boxes():
    table(
        "entries.csv", "Image Index,Finding Labels,Spacing[x,y],b", PETS, ["0.1", "0.2"], "01", "10"
    )
    table("bbox.csv", "Image Index,Finding Label,xmin", "aabb", "1234")
    assert task_of_data("data", {}).name == "classification"
    assert counts() == each(train=4)


def test_a_table_of_sizes_does_not_rival_class_folders():
    table("sizes.csv", "file,width", "1234", folder="{}")
    assert counts() == each(train=4)


@pytest.mark.parametrize("name", ["blood_test.csv", "test_results.csv"])
def test_a_table_about_every_image_is_no_test_split(name):
    table(name, "file,label", "aabb", folder="{}")
    assert counts() == each(train=4)


@pytest.mark.parametrize("content", [["cat/0.jpg", "dog/0.jpg"], {"a": ["cat/0"], "b": ["dog/0"]}])
def test_the_images_of_a_json_list_are_held_out(content):
    class_folders(Path("data/images"), PETS, 3)
    lines(Path("data/meta/test.json"), [json.dumps(content)])
    assert counts() == each(train=2, test=1)


def test_a_second_copy_of_the_images_is_no_ambiguity():
    table("labels.csv", "file,label", PETS, folder="shots")
    shutil.copytree("data/shots", "data/backup")
    assert counts() == each(train=4)
    for number in range(8):
        photo(Path(f"data/backup/p{number}.jpg"), number)
    with pytest.raises(InputError, match="could be those in any of"):
        counts()


@pytest.mark.parametrize(
    ("folders", "expected"),
    [
        ({"ok/2020-01-01": 9, "ok/2020-01-02": 9, "bad": 1}, {"ok": 18, "bad": 1}),
        ({"dog/pug": 14, "dog/lab": 14, "cat": 3}, {"dog": 28, "cat": 3}),
        ({"fake/a": 2, "fake/b": 2, "original/c": 1}, {"fake": 4, "original": 1}),
        ({"cat/a": 1, "cat/b": 1, "unknown": 2}, {"cat": 2, "unknown": 2}),
        ({"pets/cat": 6, "pets/dog": 6, "cover": 1}, {"cat": 6, "dog": 6}),
    ],
)
def test_a_class_with_subfolders_is_no_wrapper(folders, expected):
    for name, count in folders.items():
        class_folders(Path("data"), [name], count)
    assert counts() == {"train": expected}


@pytest.mark.parametrize(
    ("folders", "outer", "inner"),
    [
        ({"dog/pug": 9, "dog/lab": 9, "dog/pom": 9, "cat": 3}, "cat dog", "lab pom pug"),
        ({"a/abbey": 1, "a/alley": 1, "b/bar": 1}, "a b", "abbey alley bar"),
    ],
)
def test_two_levels_that_could_be_the_classes_are_both_offered(folders, outer, inner):
    for name, count in folders.items():
        class_folders(Path("data"), [name], count)
    with pytest.raises(InputError, match="2 ways") as refusal:
        counts()
    flags = [
        shlex.split(line[line.index("--") + 2 :]) for line in str(refusal.value).split("\n")[1:]
    ]
    read = [counts(**{flag.replace("-", "_"): value})["train"] for flag, value in flags]
    assert [" ".join(sorted(classes)) for classes in read] == [outer, inner]


@pytest.mark.parametrize(
    "names", [("images_01", "images_02"), ("jpg", "segmim"), ("input", "output")]
)
def test_folders_that_only_keep_files_are_classes_only_on_request(names):
    class_folders(Path("data"), names, 2)
    with pytest.raises(InputError, match="--layout folders"):
        counts()
    assert counts(layout="folders") == {"train": dict.fromkeys(names, 2)}


def test_masks_are_known_by_their_own_names_in_any_folder():
    for number in range(3):
        photo(Path(f"data/scans/x{number}.png"), number)
        mask(Path(f"data/lung/x{number}_mask.png"))
    with pytest.raises(InputError, match="3 segmentation masks"):
        counts()


def test_very_wide_tables_and_many_ids_are_read_quickly():
    names = [f"k{number}_id" for number in range(10_000)]
    table("wide.csv", ",".join(["file", *names]), *["ab"] * len(names), folder="{}")
    lines(Path("data/other.csv"), ["id,label", "z,1"])
    start = time.process_time()
    assert counts() == each(train=4)
    assert time.process_time() - start < 10


@pytest.mark.parametrize("task", ["classification", "mae"])
@pytest.mark.parametrize("data", ["packed", "packed/data.zip"])
def test_a_stored_run_finds_all_the_images_of_an_archive(task, data):
    """The first release took masks for samples."""
    class_folders(Path("data"), PETS, 2)
    for path in [*Path("data").glob("*/*.jpg")]:
        mask(path.with_name(f"{path.stem}_mask.png"))
    shutil.make_archive("packed/data", "zip", ".", "data")
    began = reader_of(task, layout="all-folders").splits(data)["train"]
    assert (len(began), len(reader_of(task).splits(data)["train"])) == (8, 4)
    assert began.fingerprint() in [
        own.fingerprint() for own in reader_of(task).every_split(Path(data))
    ]
