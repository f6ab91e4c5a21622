"""Classes named by numbers, whose text order (0, 1, 10, 2) is not their numeric order."""

import json
from pathlib import Path

import pytest
import timm
import torch

import foveal
from foveal.tasks.classification import build
from tests.support import TINY, StopAt, assert_same_run, weights_of, write_class_folders

NUMERIC = ("0", "1", "2", "10")
TEXT = tuple(sorted(NUMERIC))
STILL = {"steps": 1, "lr": 1e-9}


@pytest.fixture
def data():
    return write_class_folders(Path("data"), dict.fromkeys(NUMERIC, 6))


@pytest.fixture
def train_in_text_order(monkeypatch):
    """As the first release trained."""

    def train(**fields):
        with monkeypatch.context() as patch:
            patch.setattr(build, "order_for_run", lambda classes, run: classes)
            return foveal.train(**fields)

    return train


def always_answering(row, count):
    """Plain weights for test_vit."""
    weights = timm.create_model("test_vit", img_size=32, num_classes=count).state_dict()
    weights["head.weight"].zero_()
    weights["head.bias"][row] = 9
    torch.save(weights, "plain.pth")
    return ["test_vit", "--weights", "plain.pth", "--image-size", 32]


def mostly(label, labels):
    """Nine images of one class, and one of each other."""
    return write_class_folders(Path("val"), {str(n): 9 if n == label else 1 for n in labels})


def test_a_new_run_has_its_rows_in_numeric_order():
    colours = write_class_folders(Path("data"), {"red": 12, "green": 12, "blue": 12})
    for colour, number in {"red": "10", "green": "2", "blue": "9"}.items():
        (colours / colour).rename(colours / number)
    run = foveal.train(**TINY, data=colours, steps=40, lr=0.02, balance="sampling")
    model = foveal.load(run)
    assert model.classes == ("2", "9", "10")
    assert run.metrics["top1"] == model.evaluate(colours)["top1"] == 100
    assert {each.label for each in model.predict(colours / "10")} == {"10"}
    fingerprint = json.loads((run.path / "data.json").read_text())
    assert list(fingerprint["train"]["classes"]) == ["10", "2", "9"]


def test_several_labels_and_class_weights_follow_their_names(data):
    rows = [f"{path},{path.parent.name};1" for path in sorted(data.glob("*/*"))]
    Path("labels.csv").write_text("\n".join(["path,label", *rows]))
    fields = {"data": "labels.csv", "label_separator": ";", "class_weights": {"10": 0}}
    model = foveal.load(foveal.train(**TINY, **fields, steps=40, lr=0.05).path / "last")
    assert model.classes == NUMERIC
    # Every image is a 1, and nothing rewards the answer 10.
    for each in model.predict(data / "10", top_k=4):
        assert (each.top[0][0], dict(each.top)["10"] < 0.1) == ("1", True)


def test_a_run_in_text_order_resumes_in_it(data, train_in_text_order):
    recipe = TINY | {"data": data, "steps": 4, "balance": "sampling"}
    whole = train_in_text_order(**recipe, out="whole")
    train_in_text_order(**recipe, out="parts", hooks=[StopAt(2)])
    assert_same_run(foveal.train(**recipe, out="parts"), whole)
    assert foveal.load("parts").classes == TEXT


def test_a_run_in_numeric_order_resumes_in_it(data):
    recipe = TINY | {"data": data, "steps": 4}
    foveal.train(**recipe, out="parts", hooks=[StopAt(2)])
    assert_same_run(foveal.train(**recipe, out="parts"), foveal.train(**recipe, out="whole"))


def test_a_stored_head_keeps_each_row_with_its_class(data, train_in_text_order):
    head = weights_of(train_in_text_order(**TINY, data=data, steps=2, out="old"), "best")
    tuned = weights_of(foveal.train(data=data, weights="old", **STILL))
    torch.testing.assert_close(tuned["head.weight"], head["head.weight"][[0, 1, 3, 2]])
    Path("rows.txt").write_text("3\n2\n1\n0\n")  # For 0, 1, 10 and 2.
    mapped = weights_of(foveal.train(data=data, weights="old", head_rows="rows.txt", **STILL))
    torch.testing.assert_close(mapped["head.weight"], head["head.weight"][[3, 2, 0, 1]])


def test_a_plain_head_and_a_plain_teacher_mean_what_eval_takes_them_for(data, cli):
    model = always_answering(TEXT.index("10"), 4)
    scores = json.loads(cli("eval", *model, "--data", data, "--json", "--details").out)
    assert [each["name"] for each in scores["per_class"] if each["recall"]] == ["10"]
    tuned = foveal.train(data=data, model="test_vit", weights="plain.pth", image_size=32, **STILL)
    assert foveal.load(tuned).predict(data / "0/0.png")[0].label == "10"
    distill = {"teacher": "test_vit", "weights": "plain.pth", "alpha": 1}
    taught = foveal.train(**TINY, data=data, distill=distill, steps=10, lr=0.1)
    assert foveal.load(taught.path / "last").predict(data / "0/0.png")[0].label == "10"


def test_the_order_taken_for_plain_weights_is_named_with_the_way_out(cli):
    model = always_answering(sorted(map(str, range(12))).index("2"), 12)
    scoring = ["eval", *model, "--data", mostly(2, range(12)), "--json"]
    outcome = cli(*scoring)
    assert json.loads(outcome.out)["top1"] == 5
    assert all(words in outcome.err for words in ("numeric order", "--classes", "holds 0 to 11"))
    Path("rows.txt").write_text("\n".join(map(str, range(12))))
    assert json.loads(cli(*scoring, "--classes", "rows.txt").out)["top1"] == 45

    training = ["train", "--model", *model, "--data", "val", "--steps", 1, "--lr", 1e-9]
    assert "--head-rows" in cli(*training, "--out", "numeric").err
    cli(*training, "--out", "text", "--head-rows", "rows.txt")
    labels = [foveal.load(run).predict("val/0/0.png")[0].label for run in ("numeric", "text")]
    assert labels == ["4", "2"]


@pytest.mark.parametrize("flags", [[], ["--classes", "data"]])
@pytest.mark.parametrize("spelling", ["{}", "{:03}"])
def test_an_imagenet_model_is_scored_on_numbered_classes(cli, flags, spelling):
    labels = [spelling.format(n) for n in (0, 3, 20, 999)]
    model = always_answering(20, 1000)
    outcome = cli("eval", *model, "--data", mostly(labels[2], labels), "--json", *flags)
    assert json.loads(outcome.out)["top1"] == 75
    assert outcome.err.count("ImageNet's indices") == 1


def test_other_numbers_are_not_taken_for_imagenets(cli, data):
    model = always_answering(20, 1000)
    assert "None of the classes" in cli("eval", *model, "--data", mostly(1, (1, 1000))).err
    with pytest.raises(foveal.InputError, match="teacher does not know"):
        foveal.train(**TINY, data=data, distill={"teacher": "test_vit", "weights": "plain.pth"})
