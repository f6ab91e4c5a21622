"""`check --deep`, `--exclude`, and what a run finds unasked."""

import csv
import json
import shutil
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import foveal
from foveal.audit import duplicates
from foveal.config.options import EvalOptions, ModelOptions
from foveal.inference.evaluate import find_samples
from foveal.inference.load import load_predictor
from foveal.registry import BUILTIN
from foveal.training.search import pooled
from tests import detection_support, segmentation_support
from tests.audit_support import write_blotches, write_copy
from tests.dense_support import tiny_dinov2
from tests.pretend_gpu import pretend_gpu
from tests.referring_support import write_mask_table
from tests.support import TINY, StopAt, assert_same_run, write_default_backbone

WRONG, ODD = "=<b>wrong.png", "train/red/odd.png"


@pytest.fixture(autouse=True)
def _backbone():
    write_default_backbone()


@pytest.fixture
def flawed():
    write_blotches("data/train", 20), write_blotches("data/val", 6, first=100)
    Path("data/train/blue/0.png").rename(f"data/train/red/{WRONG}")
    Path("data/val/red/100.png").rename("data/val/blue/mistaken.png")
    write_copy("data/val/red/101.png", "data/train/red/leak.jpg")
    stripes = np.tile(np.uint8([[[255, 255, 0]], [[0, 0, 0]]]).repeat(4, 0), (8, 64, 1))
    Image.fromarray(stripes).save(f"data/{ODD}")
    return Path("data")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def names_in(run, split):
    samples = find_samples(run, EvalOptions(split=split), load_predictor(run, ModelOptions()))
    return {"/".join(Path(samples.images.name(n)).parts[-2:]) for n in range(len(samples))}


def test_it_finds_what_was_planted_and_train_leaves_it_out(flawed, cli):
    before = contents(flawed)
    found = json.loads(cli("check", "data", "--deep", "--json", "--out", "found").out)
    errors = {e["path"]: (e["label"], e["suggested"]) for e in found["label_errors"]}
    assert errors.items() >= {
        (f"data/train/red/{WRONG}", ("red", "blue")),
        ("data/val/blue/mistaken.png", ("blue", "red")),
    }
    assert len(errors) <= 3
    (copies,) = found["near_duplicates"]
    assert copies["paths"] == ["data/val/red/101.png", "data/train/red/leak.jpg"]
    assert found["outliers"][0]["path"] == f"data/{ODD}"
    assert contents(flawed) == before
    page = Path("found/check.html").read_text()
    assert (page.count("<img") >= 4, "<b>wrong" in page, "&lt;b&gt;wrong" in page) == (1, 0, 1)

    flawed.rename("moved")
    foveal.train(**TINY, data="moved", exclude="found/suspects.csv", steps=2, out="run")
    assert not names_in("run", "train") & {f"red/{WRONG}", "red/leak.jpg", "red/odd.png"}
    assert names_in("run", "val") & {"red/101.png", "blue/mistaken.png"} == {"red/101.png"}


def test_it_says_the_same_in_words_and_on_a_pretend_gpu(flawed, cli):
    with pretend_gpu():
        outcome = cli("check", "data", "--deep", "--out", "page.html")
    assert "labelled 'red', but looks like 'blue'" in outcome.out
    assert "data/val/red/101.png, data/train/red/leak.jpg" in outcome.out
    assert Path("page.csv").exists()
    assert cli("check", "data", "--deep", "--out", "page.html").status == 0


def test_an_image_with_several_sentences_is_no_copy_of_itself(cli):
    table = write_mask_table(Path("data"))
    shutil.copy("data/0.png", "data/twin.png")
    table.write_text(table.read_text() + "\ntwin.png,cat,0-cat.png,cat,train")
    (copies,) = json.loads(cli("check", table, "--deep", "--json").out)["near_duplicates"]
    assert copies["paths"] == ["data/0.png", "data/twin.png"]


@pytest.mark.parametrize("task", [name for name in BUILTIN if name != "referring"])
def test_every_task_gets_its_duplicates(task, cli):
    data = Path(import_module(f"tests.tasks.cases.{task}").settings(Path("root"))["data"])
    files = (data if data.is_dir() else data.parent).rglob("*.png")
    first, *others = sorted(p for p in files if "mask" not in str(p.relative_to("root")))
    size = Image.open(first).size
    twin = next(path for path in others if Image.open(path).size == size)
    shutil.copy(first, twin)
    found = json.loads(cli("check", data, "--task", task, "--deep", "--json").out)
    assert any({str(first), str(twin)} <= {*each["paths"]} for each in found["near_duplicates"])


def test_out_needs_deep_and_spares_the_users_table(flawed, cli):
    assert "without --deep" in cli("check", "data", "--out", "x").err
    Path("labels.csv").write_text("image,label\na.png,red\n")
    assert "is part of a data set" in cli("check", "data", "--deep", "--out", "labels.csv").err


def test_a_default_run_reports_the_findings(flawed, monkeypatch):
    monkeypatch.setattr(pooled, "SIZES", (42,))
    foveal.train(data=flawed, device="cpu", out="run")
    rows = csv.DictReader(Path("run/suspects.csv").read_text().splitlines())
    assert {(row["path"], row["finding"]) for row in rows} >= {
        (f"train/red/{WRONG}", "label error"),
        ("train/red/leak.jpg", "near-duplicate"),
    }
    page = Path("run/report.html").read_text()
    assert ("1 span splits" in page, page.count("<h2>Likely label errors")) == (True, 1)


def test_the_cut_keeps_copies_together_and_a_run_keeps_its_cut(monkeypatch):
    data = write_blotches("data", 15)
    for path in sorted(data.rglob("*.png")):
        write_copy(path, path.with_suffix(".jpg"))
    fields = TINY | {"data": data, "steps": 4}
    foveal.train(**fields, out="whole"), foveal.train(**fields, hooks=[StopAt(2)], out="run")
    val = names_in("whole", "val")
    assert len(val) == 2 * len({name[:-4] for name in val}) == 12

    shutil.rmtree(".cache")
    monkeypatch.setattr(duplicates, "_LEAST_SIMILARITY", 2)
    monkeypatch.setattr(duplicates, "_BEYOND_DOUBT", 2)
    assert_same_run(foveal.train(out="run"), "whole")


def test_data_that_is_all_copies_still_trains(capsys):
    data = write_blotches("data", 1)
    for path in sorted(data.rglob("*.png")):
        for number in range(4):
            Image.open(path).save(path.with_name(f"{number}.jpg"), quality=99 - number)
    assert foveal.train(**TINY, data=data, steps=1).metrics["count"] == 2
    assert "too many images are alike" in " ".join(capsys.readouterr().err.split())


def test_a_run_outlives_its_list_but_notices_another():
    data, names = write_blotches("data", 10), Path("list.txt")
    foveal.train(**TINY, data=data, steps=1, out="all")
    first, second, *_ = sorted(names_in("all", "train"))
    names.write_text(f"{first}\n")
    foveal.train(**TINY, data=data, exclude=names, steps=4, hooks=[StopAt(2)], out="run")
    assert names_in("run", "val") == names_in("all", "val")
    names.write_text(f"{first}\n{data.resolve() / second}\n")
    with pytest.raises(foveal.InputError, match="excluded: 1 -> 2"):
        foveal.train(out="run")
    names.write_text("path,finding\n")
    with pytest.raises(foveal.InputError, match="excluded: 1 -> 0"):
        foveal.train(out="run")
    names.unlink()
    assert foveal.train(out="run").status == "finished"
    assert names_in("all", "train") - names_in("run", "train") == {first}


@pytest.mark.parametrize(
    ("text", "message"),
    [(None, "is not a file"), ("path\nnone.png\n", "names no image of"), ("", "names no images")],
)
def test_a_list_that_names_nothing_is_refused(photos, text, message):
    if text is not None:
        Path("list.csv").write_text(text)
    with pytest.raises(foveal.InputError, match=message):
        foveal.train(**TINY, data=photos, exclude="list.csv")


def test_test_images_stay_and_no_class_may_vanish():
    write_blotches("data/train", 5), write_blotches("data/test", 1, first=50)
    Path("list.txt").write_text("test/red/50.png")
    foveal.train(**TINY, data="data", exclude="list.txt", steps=1, out="run")
    Path("list.txt").write_text("\n".join(f"train/red/{n}.png" for n in range(5)))
    with pytest.raises(foveal.InputError, match="no training image of red"):
        foveal.train(**TINY, data="data", exclude="list.txt")


def test_the_copy_that_is_spared_is_a_sound_and_held_out_one(flawed, cli):
    shutil.copy("data/train/red/9.png", "data/train/blue/0-copy.png")
    write_blotches("data/test", 2, first=200)
    shutil.copy("data/test/red/200.png", "data/val/red/copy.png")
    found = json.loads(cli("check", "data", "--deep", "--json").out)["near_duplicates"]
    spared = {each["paths"][0].removeprefix("data/") for each in found}
    assert spared == {"train/red/9.png", "test/red/200.png", "val/red/101.png"}


def test_the_table_is_never_read_as_data_nor_replaced_once_edited(flawed, cli):
    before, table = cli("check", "data", "--json").out, Path("data/found/suspects.csv")
    cli("check", "data", "--deep", "--out", "data/found")
    table.write_text(edited := table.read_text().replace(",", ";"), "utf-16")
    assert cli("check", "data", "--json").out == before
    assert "may have been edited" in cli("check", "data", "--deep", "--out", "data/found").err
    assert table.read_text("utf-16") == edited
    shutil.copy(table, detection_support.write_scenes(Path("boxes")))
    assert json.loads(cli("check", "boxes", "--json").out)["task"] == "detection"


def most_disputed(data, **fields):
    fields |= {"model": tiny_dinov2(Path("dinov2").resolve()), "probe": "fused", "device": "cpu"}
    foveal.train(data=data, **fields, image_size="64x96", workers=0, out="run")
    (gallery,) = json.loads(Path("run/review.json").read_text())["galleries"]
    assert gallery[0] in Path("run/report.html").read_text()
    return gallery[1][0][2]


def test_the_report_puts_a_wrong_training_mask_first():
    data = Path(segmentation_support.write_scenes(Path("data"), train=16))
    mask = sorted(data.glob("train/masks/*.png"))[0]
    Image.open(mask).transpose(Image.Transpose.ROTATE_180).save(mask)
    assert most_disputed(data, steps=60) == f"train/images/{mask.name}"


def test_the_report_puts_an_image_without_its_boxes_first():
    data = Path(detection_support.write_scenes(Path("data")))
    (data / "val/labels/101.txt").write_text("")
    assert most_disputed(data, steps=150, detection={"head_width": 32}) == "val/images/101.png"
