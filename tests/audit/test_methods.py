"""The audit's parts, against formulas and scikit-learn."""

import io

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.linear_model import Ridge

from foveal.audit import label_errors, neighbours
from foveal.audit.duplicates import SIDE, find_copies
from foveal.audit.label_errors import doubt_labels, leave_one_out
from tests.audit_support import blotches


def sets_in(images):
    thumbnails = np.stack([each.resize((SIDE, SIDE)) for each in images])
    return sorted(each.indices.tolist() for each in find_copies(thumbnails))


def compressed(image):
    image.save(file := io.BytesIO(), "jpeg", quality=50)
    return Image.open(file)


@pytest.mark.parametrize(
    "change",
    [
        compressed,
        lambda image: image.resize((40, 50)),
        lambda image: image.crop((9, 0, 72, 53)),
        lambda image: image.point(lambda value: 0.8 * value + 30),
    ],
)
def test_a_changed_copy_is_found_and_nothing_else(change):
    images = [*map(blotches, range(30))]
    assert sets_in([*images, change(images[4]), change(images[9])]) == [[4, 30], [9, 31]]


def test_many_copies_make_one_set():
    images = [*map(blotches, range(20))]
    copies = [images[0].crop((n % 3, n // 3, 72, 60)) for n in range(1, 6)]
    assert sets_in(images + copies) == [[0, *range(20, 25)]]


def test_another_colour_or_a_blank_image_is_no_copy():
    blank = Image.new("RGB", (9, 9))
    assert sets_in([blotches(0, (180, 80, 80)), blotches(0, (80, 80, 180)), blank, blank]) == []


def test_look_alikes_are_no_copies():
    template = np.asarray(blotches(99), float)
    parts = [template + 0.12 * (np.asarray(blotches(n), float) - 128) for n in range(30)]
    images = [Image.fromarray(part.astype(np.uint8)) for part in parts]
    assert sets_in([*images, images[3].resize((144, 120))]) == [[3, 30]]


def test_many_rows_keep_their_neighbours_in_fewer_dimensions(monkeypatch):
    monkeypatch.setattr(neighbours, "_ROWS_FITTED", 200)
    rng = np.random.default_rng(0)
    twins = rng.normal(size=(250, 300)).repeat(2, 0) + 0.1 * rng.normal(size=(500, 300))
    nearest = neighbours.nearest_neighbours(twins.astype(np.float16), 3)
    assert nearest[:, 0].tolist() == [n ^ 1 for n in range(500)]


@pytest.mark.parametrize("width", [5, 40])
def test_leave_one_out_equals_fitting_without_each_row(width, monkeypatch):
    monkeypatch.setattr(label_errors, "_PENALTIES", (0.3,))
    inputs, targets = torch.randn(20, width), torch.randn(20, 2)
    x, y = np.c_[inputs / width**0.5, np.ones(20)], (targets - targets.mean(0)).numpy()
    expected = [
        Ridge(0.3, fit_intercept=False)
        .fit(np.delete(x, n, 0), np.delete(y, n, 0))
        .predict(x[[n]])[0]
        for n in range(20)
    ]
    found = leave_one_out(inputs, targets) - targets.mean(0)
    np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.fixture
def clusters():
    rng, labels = np.random.default_rng(0), np.arange(150) % 3
    return (2 * np.eye(12)[labels] + 0.2 * rng.normal(size=(150, 12))).astype(np.float32), labels


def test_wrong_classes_are_listed_with_the_right_one(clusters):
    embeddings, labels = clusters
    labels[[7, 30]] = 2, 1
    labels[50] = 3  # Alone in its class, so nothing can be said of it.
    doubts = doubt_labels(embeddings, labels)
    assert dict(zip(doubts.rows, doubts.suggested, strict=True)) == {7: 1, 30: 0}


def test_a_missing_flag_is_listed(clusters):
    embeddings, labels = clusters
    flags = np.c_[labels == 0, labels < 2]
    flags[3, 0] = False
    doubts = doubt_labels(embeddings, flags)
    assert (doubts.rows.tolist(), doubts.suggested.tolist()) == ([3], [[True, True]])


def test_a_number_with_a_slip_is_listed(clusters):
    embeddings, labels = clusters
    values = 1e6 + 10.0 * labels[:, None]
    values[4] *= 10
    doubts = doubt_labels(embeddings, values)
    assert doubts.rows[0] == 4
    assert doubts.suggested[0, 0] == pytest.approx(1e6 + 10, abs=3)
