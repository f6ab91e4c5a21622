"""A DataFrame or a Hugging Face data set gives the samples that the same files and table give."""

import io
import json
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import foveal
from foveal.config.recipe_files import read_recipe
from foveal.data.disk_cache import frames_folder
from foveal.data.frames.store import path_of_data
from tests.support import TINY, StopAt, assert_same_run, reader_of, write_class_folders

NAMES = ["red", "green", "blue"]
RUN = TINY | {"steps": 4, "eval_every": 2, "workers": 0}


@pytest.fixture(scope="module")
def table(photos):
    files = sorted(photos.rglob("*.png"))
    rows = [(str(file), file.parent.name, file.parent.parent.name) for file in files]
    return pd.DataFrame(rows, columns=["path", "label", "split"])


@pytest.fixture(scope="module")
def hub_set(table):
    features = datasets.Features(img=datasets.Image(), colour=datasets.ClassLabel(names=NAMES))
    cells = {
        split: {
            "img": [{"bytes": Path(path).read_bytes(), "path": None} for path in rows.path],
            "colour": [*rows.label],
        }
        for split, rows in table.replace("val", "validation").groupby("split")
    }
    parts = {split: datasets.Dataset.from_dict(own, features) for split, own in cells.items()}
    return datasets.DatasetDict(parts)


@pytest.fixture(scope="module")
def model(photos, tmp_path_factory):
    return foveal.load(foveal.train(**RUN, data=photos, out=tmp_path_factory.mktemp("run")).path)


def read(data, task="classification", **fields):
    return reader_of(task, **fields).splits(path_of_data("data", data, fields))


def labelled(samples):
    return [(samples.images.open(n).tobytes(), samples.label_of(n)) for n in range(len(samples))]


def noise(count, seed=0):
    return [*np.random.default_rng(seed).integers(256, size=(count, 20, 24, 3), dtype=np.uint8)]


@pytest.mark.parametrize(
    "cell",
    [
        str,
        Path,
        foveal.read_image,
        lambda path: Path(path).read_bytes(),
        lambda path: Image.open(io.BytesIO(Path(path).read_bytes())),
        lambda path: torch.from_numpy(foveal.read_image(path)).permute(2, 0, 1),
        lambda path: {"bytes": Path(path).read_bytes(), "path": "lost.png"},
    ],
)
def test_a_data_frame_gives_the_samples_of_its_files(table, photos, cell):
    frame = table.assign(path=pd.Series([*map(cell, table.path)], dtype=object), id=table.index)
    ours, theirs = read(frame.rename(columns={"path": "shot"})), read(photos)
    assert {n: labelled(own) for n, own in ours.items()} == {
        n: labelled(own) for n, own in theirs.items()
    }


def test_a_hub_set_gives_its_splits_and_its_classes_names(hub_set, photos):
    hidden = hub_set["validation"].map(lambda row: {"colour": -1})
    ours = read(datasets.DatasetDict(hub_set | {"test": hidden}).with_format("torch"))
    assert {n: labelled(own) for n, own in ours.items()} == {
        n: labelled(own) for n, own in read(photos).items()
    }
    chosen = read(hub_set["train"].select([30, 2]))["train"]
    assert labelled(chosen) == [labelled(ours["train"])[n] for n in (30, 2)]


def test_a_hub_sets_images_may_be_files_zipped_or_pixels(table):
    with zipfile.ZipFile("all.zip", "w") as archive:
        archive.write(table.path[1], "a.png")
    cells = {"image": [table.path[0], "zip://a.png::all.zip"], "label": ["a", "b"]}
    pixels = [foveal.read_image(path) for path in table.path[:2]]
    for each in (
        datasets.Dataset.from_dict(cells).cast_column("image", datasets.Image()),
        datasets.Dataset.from_dict(cells | {"image": pixels}),
    ):
        assert labelled(read(each)["train"]) == [
            (pixels[0].tobytes(), "a"),
            (pixels[1].tobytes(), "b"),
        ]


@pytest.mark.parametrize(
    ("labels", "classes", "is_multi"),
    [
        ([1, 2, None, 10], ("1", "10", "2"), False),
        ([1, -1, None, 1], ("-1", "1"), False),
        (pd.Categorical(["007", "NA", "007", "NA"]), ("007", "NA"), False),
        (pd.array([True, False, None, True]), ("False", "True"), False),
        ([["a"], ["a", "b"], [], np.array(["c"])], ("a", "b", "c"), True),
        (["a;b", "a", "b", "b"], ("a", "b"), True),
    ],
)
def test_labels(labels, classes, is_multi):
    samples = read(pd.DataFrame({"image": noise(4), "label": labels}))["train"]
    assert (samples.classes, samples.is_multi_label) == (classes, is_multi)


def test_a_column_of_yes_no_unsure_and_blank_is_two_classes():
    frame = pd.DataFrame({"image": noise(4), "edema": [1, 0, -1, None]})
    assert foveal.check(frame, columns={"label": "edema"}).splits == {"train": {"0": 3, "1": 1}}


def test_declared_classes_stay_whole():
    kind = datasets.ClassLabel(names=["a;b", "crane", "[1]", "0.5"])
    for feature, cells in ((kind, range(4)), (datasets.List(kind), [[0, 1], [2], [3], []])):
        features = datasets.Features(image=datasets.Image(), kinds=feature)
        data = datasets.Dataset.from_dict({"image": noise(4), "kinds": [*cells]}, features)
        assert read(data)["train"].classes == ("0.5", "[1]", "a;b", "crane")


def test_numbers_keep_every_digit_and_groups_are_found():
    weights = [950.0, 1.125, 1e-7, 1 / 3]
    frame = pd.DataFrame({"image": noise(4), "kg": weights, "patient_id": [1, 1, 2, 2]})
    samples = read(frame.set_index("patient_id"), "regression")["train"]
    assert (samples.names, samples.targets.ravel().tolist()) == (("kg",), weights)
    assert (samples.groups.ids == samples.groups.ids[0]).tolist() == [True, True, False, False]


def test_columns_are_named_as_for_a_table():
    frame = pd.DataFrame({"image": noise(2), "b": noise(2, 1), "label": 0, "c": ["x", "y"]})
    samples = read(frame, columns={"image": "B", "label": "c"})["train"]
    assert labelled(samples) == [(p.tobytes(), n) for p, n in zip(frame.b, "xy", strict=True)]


def test_masks_keep_their_values():
    masks = [np.repeat([0, 1, 1 + n % 2 * 6], 8)[None].repeat(20, 0) for n in range(6)]
    frame = pd.DataFrame({"photo": noise(6), "mask": [mask.astype(float) for mask in masks]})
    pictures = [Image.fromarray(mask.astype(np.uint8)) for mask in masks]
    features = datasets.Features(pixel_values=datasets.Image(), label=datasets.Image())
    hub = datasets.Dataset.from_dict({"pixel_values": noise(6), "label": pictures}, features)
    for number, picture in enumerate(pictures):
        picture.save(f"{number}.png")
    linked = hub.remove_columns("label").add_column("annotation", [f"{n}.png" for n in range(6)])
    tensors = frame.assign(mask=frame["mask"].map(torch.from_numpy))
    for data in (frame, tensors, hub, linked.cast_column("annotation", datasets.Image())):
        report = foveal.check(data)
        assert (report.task, report.splits) == ("segmentation", {"train": {"0": 6, "1": 6, "7": 3}})
    np.testing.assert_equal(read(hub, "segmentation")["train"].mask(1), masks[1].clip(0, 2))
    assert foveal.check(frame.assign(text="the right half")).task == "referring"


def test_boxes_in_their_usual_forms():
    boxes, kinds = [[[2, 3, 10, 8]], [], [[1, 1, 5, 6]], [[4, 4, 9, 9]]], [[1], [], [0], [0]]
    by_field = [{"bbox": b, "category": k} for b, k in zip(boxes, kinds, strict=True)]
    by_object = [
        [{"bbox": b, "category": k} for b, k in zip(*o.values(), strict=True)] for o in by_field
    ]
    box, kind = datasets.List(datasets.Value("float32")), datasets.ClassLabel(names=["cat", "dog"])
    forms = [
        datasets.Dataset.from_dict(
            {"image": noise(4), "objects": cells, "label": ["indoors"] * 4},
            datasets.Features(
                image=datasets.Image(), objects=feature, label=datasets.Value("string")
            ),
        )
        for cells, feature in (
            (by_field, {"bbox": datasets.List(box), "category": datasets.List(kind)}),
            (by_object, datasets.List({"bbox": box, "category": kind})),
        )
    ]
    corners = [
        np.array([[x, y, x + w, y + h] for x, y, w, h in own]).reshape(-1, 4) for own in boxes
    ]
    names = [[kind.names[k] for k in own] for own in kinds]
    forms.append(pd.DataFrame({"image": noise(4), "boxes": corners, "labels": names}))
    for data in forms:
        report = foveal.check(data)
        assert (report.task, report.splits) == ("detection", {"train": {"cat": 2, "dog": 1}})
        targets = read(data, "detection")["train"].targets
        assert [own[:, :4].tolist() for own in targets] == [own.tolist() for own in corners]


def test_a_row_for_each_box_shares_its_image():
    cells = {"xmin": [1, 2, 3], "ymin": 1, "xmax": 9, "ymax": 9, "label": ["a", "b", "a"]}
    frame = pd.DataFrame({"image": [noise(2)[n] for n in (0, 0, 1)], **cells})
    assert [len(own) for own in read(frame, "detection")["train"].targets] == [2, 1]


def test_relative_paths_start_here_or_from_the_one_folder_that_has_them(caplog):
    root = write_class_folders(Path("download/images"), {"red": 3, "green": 3})
    cells = [f"{name}/{n}" for name in ("red", "green") for n in range(3)]
    expected = [str(root.absolute() / f"{cell}.png") for cell in cells]
    for paths in (cells, [f"{root}/{cell}.png" for cell in cells]):
        images = read(pd.DataFrame({"file": paths, "label": [*"aaabbb"]}))["train"].images
        assert [*map(images.name, range(6))] == expected
    assert caplog.text.count("is taken to be download/images/red/0.png") == 1


def test_bad_rows_are_reported_and_left_out():
    images = [*noise(4), b"broken", None, "gone.png"]
    report = foveal.check(pd.DataFrame({"image": images, "label": [*"aabbaaa"]}))
    assert report.splits == {"train": {"a": 2, "b": 2}}
    assert [Path(each["path"]).name for each in report.problems] == [
        "dataframe.jsonl",
        "gone.png",
        "4.png",
    ]


def test_the_same_call_resumes_and_commands_find_the_data(hub_set, cli, monkeypatch, tmp_path):
    whole = foveal.train(**RUN, data=hub_set, out="whole")
    first = foveal.train(**RUN, data=hub_set, hooks=[StopAt(2)])
    stored = Path(read_recipe(first.path / "recipe.toml")["data"])
    shutil.copytree(first.path, "copy")
    shutil.rmtree(frames_folder())
    assert "give the same data to foveal.train" in cli("resume", "copy").err
    again = foveal.train(**RUN, data=hub_set)
    assert (again.path, [*frames_folder().iterdir()]) == (first.path, [stored.parent])
    assert_same_run(again.path, whole.path)
    monkeypatch.chdir(tmp_path.parent)
    assert cli("resume", tmp_path / "copy").status == 0
    assert_same_run(tmp_path / "copy", tmp_path / "whole")
    assert json.loads(cli("eval", tmp_path / "copy", "--json").out) == whole.metrics
    other = hub_set.map(lambda row: {"colour": (row["colour"] + 1) % 3})
    with pytest.raises(foveal.InputError, match="data"):
        foveal.train(**RUN, data=other, out=tmp_path / "whole")


def test_one_changed_pixel_is_other_data_and_a_lost_file_is_stored_again():
    frame = pd.DataFrame({"image": noise(2), "label": [*"ab"]})
    lost = Path(first := path_of_data("data", frame, {})).with_name("images") / "1.png"
    lost.unlink()
    assert path_of_data("data", frame.copy(), {}) == first
    np.testing.assert_equal(foveal.read_image(lost), frame.image[1])
    frame.image[0][0, 0, 0] ^= 1
    assert path_of_data("data", frame, {}) != first


def test_a_frame_keeps_its_folder_and_its_files_from_release_to_release():
    """Otherwise a stored run's call would no longer find its run."""
    pixels = np.arange(12, dtype=np.uint8).reshape(2, 2, 3)
    frame = pd.DataFrame({"image": [pixels, b"?"], "label": [["a"], "b"], "kg": [0.5, None]})
    stored = Path(path_of_data("data", {"train": frame}, {}))
    assert stored.read_text().splitlines() == [
        '{"image": "images/train-0.png", "label": ["a"], "kg": "0.5", "split": "train"}',
        '{"image": "images/train-1.png", "label": "b", "kg": "", "split": "train"}',
    ]
    assert stored == frames_folder() / "f2744959a82da811/dataframe.jsonl"


def test_two_processes_train_on_frames(table):
    train, val = (table[table.split == name].drop(columns="split") for name in ("train", "val"))
    train = train.assign(path=[*map(foveal.read_image, train.path)])
    run = foveal.train(**RUN, data=train, val_data=val, devices=2)
    assert (run.status, run.metrics["count"]) == ("finished", 12)


def test_evaluate_and_predict(model, photos, table, hub_set):
    expected, val = model.evaluate(photos), table[table.split == "val"]
    assert model.evaluate(hub_set) == model.evaluate(hub_set["validation"]) == expected
    assert model.evaluate(val.rename(columns={"label": "x"}), columns={"label": "x"}) == expected
    assert model.evaluate(table.drop(columns="split"))["count"] == 48
    assert not frames_folder().exists()
    answers = model.predict([*val.path])
    assert model.predict(val) == answers
    assert [each.top for each in model.predict(hub_set["validation"])] == [a.top for a in answers]
    holes = model.predict(pd.DataFrame({"image": [None, "gone.png", noise(1)[0]]}))
    assert [each.error for each in holes] == [
        "its row has no image",
        "No such file or directory",
        None,
    ]


def test_rows_bring_their_own_sentences(segmenter):
    frame = pd.DataFrame({"image": noise(2), "text": [["left", "right"], "top"]})
    answers = foveal.load(segmenter[0].path).predict(frame)
    assert [(each.path[-2], each.text) for each in answers] == [
        ("0", "left"),
        ("0", "right"),
        ("1", "top"),
    ]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (pd.DataFrame({"image": []}), "has no rows"),
        (pd.DataFrame({"a": [0.5], "b": ["x"]}), "no column of images, only a, b"),
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), "two columns named 'a'"),
        (pd.DataFrame({"image": [noise(1)[0], 0.5]}), "Row 1 of the column 'image' takes paths"),
        (pd.DataFrame({"image": [np.stack(noise(2))]}), "holds 2 images"),
        (
            pd.DataFrame({"image": noise(1), "bbox": [[[1, 1, 2, 2]]], "label": [[]]}),
            "1 in bbox and 0",
        ),
        (
            {"train": pd.DataFrame({"image": noise(1)}), "val": 3},
            r"data\['val'\] takes a DataFrame",
        ),
        (datasets.IterableDataset.from_generator(lambda: iter(())), "streaming=True"),
    ],
)
def test_refusals(data, message):
    with pytest.raises(foveal.InputError, match=message):
        foveal.check(data)


def test_neither_library_is_imported_for_a_path(photos):
    code = "import foveal, sys; foveal.check(sys.argv[1]);"
    code += "print({'pandas', 'datasets', 'torch'} & {*sys.modules})"
    done = subprocess.run([sys.executable, "-c", code, photos], capture_output=True, text=True)
    assert done.stdout == "set()\n", done.stderr
