"""Small images are flipped, and scored on mirrored views, only where that keeps their class."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw
from sklearn.datasets import load_digits

import foveal
from foveal.models.whitened_cnn import WhitenedCNN
from foveal.tasks.classification.mirror import mirrors_keep_labels
from foveal.training import forecast
from foveal.training.search.pooled import PooledLadder
from tests.support import StopAt, assert_same_run, reader_of, write_idx

STROKES = {
    "bar": [(0, 4), (8, 4)],
    "post": [(4, 0), (4, 8)],
    "vee": [(0, 0), (4, 8), (8, 0)],
    "roof": [(0, 8), (4, 0), (8, 8)],
    "box": [(0, 0), (8, 0), (8, 8), (0, 8), (0, 0)],
    "cup": [(0, 0), (0, 8), (8, 8), (8, 0)],
    "left": [(8, 0), (0, 4), (8, 8)],
    "right": [(0, 0), (8, 4), (0, 8)],
}
SYMMETRIC = list(STROKES)[:6]
SHAPES = STROKES | {"crate": STROKES["box"]}


def write_strokes(folder, names, count=720):
    rng, labels = np.random.default_rng(0), np.arange(count) % len(names)
    images = np.empty((count, 16, 16))
    for index, label in enumerate(labels):
        image, points = Image.new("L", (16, 16)), SHAPES[names[label]] + rng.integers(3, 5, 2)
        ImageDraw.Draw(image).line(points.ravel().tolist(), fill=200)
        images[index] = image + rng.uniform(0, 50, (16, 16))
    Path(folder).mkdir()
    labels = np.unique(names, return_inverse=True)[1][labels]  # A name may come several times.
    write_idx(Path(folder, "train-images-idx3-ubyte"), images)
    write_idx(Path(folder, "train-labels-idx1-ubyte"), labels)
    return folder


def choices(data, **fields):
    settings = foveal.train("small-images", data=data, dry_run=True, **fields).settings
    return settings["augment.flip"], settings["model_args"].get("tta", False)


@pytest.mark.parametrize(
    ("names", "count", "fields", "expected"),
    [
        (SYMMETRIC, 720, {}, (0.5, True)),
        (SYMMETRIC, 720, {"model_args": {"tta": False}}, (0.5, False)),
        (SYMMETRIC, 720, {"augment": {"flip": 0}}, (0, False)),
        (SYMMETRIC, 300, {}, (0, False)),
        (list(STROKES), 720, {}, (0, False)),  # Only two classes of eight mirror each other.
    ],
)
def test_flips_are_chosen_only_on_evidence(names, count, fields, expected):
    assert choices(write_strokes("data", names, count), **fields) == expected


def test_handwritten_digits_are_not_flipped():
    digits = load_digits()
    assert not mirrors_keep_labels(torch.tensor(digits.images), torch.tensor(digits.target))


def test_four_views_resume_exactly_and_are_not_passed_on_to_data_with_sides():
    fields = {"data": write_strokes("data", SYMMETRIC), "steps": 12, "batch_size": 16}
    fields["model_args"] = {"widths": [8, 8]}
    run = foveal.train("small-images", **fields, out="a")
    assert run.settings["model_args"]["tta"]
    foveal.train("small-images", **fields, out="b", hooks=[StopAt(5)])
    assert_same_run(run, foveal.train("small-images", **fields, out="b"))
    assert choices(write_strokes("arrows", ["left", "right"]), weights="a") == (0, False)


def test_evaluation_averages_four_views_and_training_sees_one():
    plain, averaged = WhitenedCNN(widths=(8, 8)), WhitenedCNN(widths=(8, 8), tta=True)
    averaged.load_state_dict(plain.state_dict())
    images = torch.randn(3, 3, 10, 12)
    assert torch.equal(averaged(images), plain(images))
    padded = np.pad(images.numpy(), [(0, 0), (0, 0), (1, 1), (1, 1)], "edge")
    views = [padded[..., 1:-1, 1:-1], padded[..., 1:-1, -2:0:-1]]
    views += [padded[..., :-2, :-2], padded[..., 2:, :1:-1]]
    expected = sum(plain.eval()(torch.tensor(view.copy())) for view in views) / 4
    torch.testing.assert_close(averaged.eval()(images), expected)


def test_classes_too_rare_to_show_harm_are_not_flipped():
    # Boxes and crates are confused at random, which hides the harm to the arrows in the total.
    names = ["box", "crate"] * 35 + ["left", "right"]
    assert choices(write_strokes("data", names)) == (0, False)


def test_photos_are_not_tested_and_keep_one_view(monkeypatch):
    monkeypatch.setattr("foveal.training.pooled_defaults.LARGEST_SMALL_IMAGE", 15)
    assert choices(write_strokes("data", SYMMETRIC)) == (0.5, False)


def test_the_forecast_counts_four_views_only_in_validation(monkeypatch):
    seconds = []
    monkeypatch.setattr(forecast, "_roughly", seconds.append)
    monkeypatch.setattr(forecast, "_seconds_an_image", lambda model, *_: 4 if model.tta else 1)
    data = write_strokes("data", SYMMETRIC, 60)
    for tta in (False, True):
        choices(data, val_share=0.5, steps=10, eval_every=10, model_args={"tta": tta})
    assert seconds[1] - seconds[0] == 3 * 30


def test_a_budget_allows_for_four_views():
    ladder = PooledLadder(SimpleNamespace(test_size=5), range(20), range(10), None)
    for tta, expected in ((False, (10, 35)), (True, (40, 140))):
        assert ladder.scoring({"model": "whitened_cnn", "model_args": {"tta": tta}}) == expected


def net_with_own_tta(num_classes=10, tta=False):
    return WhitenedCNN(num_classes, (8,), tta=tta)


def test_another_models_argument_of_that_name_is_passed_on():
    fields = {"data": write_strokes("data", SYMMETRIC, 60), "steps": 1}
    model = f"{__name__}:net_with_own_tta"
    foveal.train(**fields, model=model, model_args={"tta": True}, out="a")
    run = foveal.train(**fields, model=model, weights="a", dry_run=True)
    assert run.settings["model_args"] == {"tta": True}


@pytest.mark.parametrize(("names", "is_safe"), [(SYMMETRIC, True), (list(STROKES), False)])
def test_copies_of_images_do_not_hide_the_harm(names, is_safe):
    train = reader_of().splits(write_strokes("data", names))["train"]
    images = torch.tensor(train.images.pixels[..., 0]).float().repeat(2, 1, 1)
    assert mirrors_keep_labels(images, torch.tensor(train.labels).repeat(2)) == is_safe
