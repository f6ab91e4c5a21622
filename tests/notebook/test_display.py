import copy
import dataclasses
import gc
import os
import pickle
import re
import shutil
import sys
import tracemalloc
import weakref
from pathlib import Path
from xml.etree import ElementTree

import IPython  # noqa: F401 (images in memory are kept only where it could show them)
import numpy as np
import pandas as pd
import pytest
from PIL import Image

import foveal
from foveal.data.config import Decoding
from foveal.data.stores.memory import ImagesInMemory
from foveal.inference import previews
from foveal.inference.display import Predictions
from foveal.inference.predictor import Prediction
from foveal.inference.previews import Source
from foveal.tasks.detection.answers import DetectionPrediction
from foveal.tasks.regression.predict import RegressionPrediction
from tests.notebook_support import Shown
from tests.support import REPOSITORY, TINY, StopAt, fit, lines_of, mlp, points

MARKUP = '<script>alert(1)</script> "$x$" &amp;'
RED, BLUE = (255, 0, 0), (0, 0, 255)


@pytest.fixture(scope="module")
def model():
    return foveal.load(REPOSITORY / "tests/formats/1", device="cpu", workers=0)


def answered(prediction, pixels, colours=()):
    images = ImagesInMemory([prediction.path], [pixels])
    return Predictions.of([prediction], images, Source(Decoding(), colours))[0]


def test_a_run_shows_its_scores_and_a_point_for_each_line_of_its_log():
    run = fit(mlp(), val=points(9), steps=30, log_every=5, eval_every=10, out="<b>run")
    shown = Shown(run)
    assert f"{run.metrics['loss']:.4g}" in shown.texts
    assert "b" not in shown.tags
    (chart,) = map(ElementTree.fromstring, shown.files)
    training, validation = (
        np.array([point.split(",") for point in line.get("points").split()], float)
        for line in chart.findall(".//{*}polyline")
    )
    losses = [line["loss"] for line in lines_of(run, "lr")]
    assert np.corrcoef(training[:, 1], losses)[0, 1] < -0.999
    assert len(validation) == 3


def test_a_run_without_a_folder_falls_back_on_its_repr(photos):
    stopped = foveal.train(**TINY, data=photos, steps=9, hooks=[StopAt(2)], out="run")
    assert any("not finished" in text for text in Shown(stopped).texts)
    assert foveal.train(**TINY, data=photos, steps=9, out="run", dry_run=True)._repr_html_() is None
    shutil.rmtree("run")
    assert stopped._repr_html_() is None


def test_a_run_is_still_a_plain_value():
    run = fit(mlp(), out="run")
    assert [*vars(run)] == ["path", "status", "steps", "metrics", "settings"]
    assert pickle.loads(pickle.dumps(run)) == run
    assert (os.fspath(run), Path(run) / "best") == ("run", run.path / "best")


def test_predictions_are_still_a_list_of_plain_values(model):
    found = model.predict(np.zeros((3, 8, 8), np.uint8).repeat(2, 0)[:5], top_k=2)
    plain = [dataclasses.replace(each) for each in found]
    assert (found, repr(found), hash(found[0])) == (plain, repr(plain), hash(plain[0]))
    assert pickle.dumps(found[0]) == pickle.dumps(plain[0])
    assert type(pickle.loads(pickle.dumps(found))) is list
    assert copy.deepcopy(found) == plain
    columns = ["path", "label", "confidence", "error", "picture", "text", "mask", "top"]
    assert [*pd.DataFrame(found)] == [*vars(found[0])] == [*columns, "unfamiliar"]


def test_a_long_list_is_cut_and_says_how_to_see_more(model):
    greys = np.arange(200, dtype=np.uint8)[:, None, None].repeat(8, 1).repeat(8, 2)
    found = model.predict(greys)
    first = Shown(found)
    assert first.texts[-1] == "The first 24 of 200. The slice [24:48] shows the next."
    assert first.data["text/plain"].endswith("... and 176 more]")
    for shown, start in ((first, 0), (Shown(found[24:48]), 24)):
        assert [p.getpixel((0, 0))[0] for p in shown.pictures] == [*range(start, start + 24)]
    assert model.predict([])._repr_html_() is None


def test_a_file_is_read_again_from_where_it_was(model, monkeypatch):
    Image.new("RGB", (20, 10), RED).save("a.png")
    (found,) = model.predict("a.png", top_k=3)
    file = Path("a.png").absolute()
    monkeypatch.chdir(REPOSITORY)
    shown = Shown(found)
    assert [(p.size, p.getpixel((0, 0))) for p in shown.pictures] == [((20, 10), RED)]
    assert [text.split()[0] for text in shown.texts[:3]] == [label for label, _ in found.top]
    file.unlink()
    assert Shown(found).texts == ["(no image is kept)", *shown.texts]


def test_predictions_hold_neither_their_images_nor_their_model():
    model = foveal.load(REPOSITORY / "tests/formats/1", device="cpu", workers=0)
    model.predict(np.zeros((500, 500, 3), np.uint8))
    module = weakref.ref(model.module)
    tracemalloc.start()
    found = model.predict(np.random.default_rng(0).integers(0, 256, (2, 1000, 1000, 3), np.uint8))
    del model
    gc.collect()
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (module(), held < 300_000, len(Shown(found).files)) == (None, True, 2)


def test_a_loop_keeps_only_its_latest_thumbnails_and_a_script_none(model, monkeypatch):
    monkeypatch.setattr(previews, "_MOST_IN_ALL", 3)
    monkeypatch.setattr(previews, "_thumbnails", weakref.WeakValueDictionary())
    found = [model.predict(np.zeros((8, 8), np.uint8))[0] for _ in range(5)]
    with monkeypatch.context() as script:
        script.delitem(sys.modules, "IPython")
        found += model.predict(np.zeros((8, 8), np.uint8))
    assert [len(Shown(each).files) for each in found] == [0, 0, 1, 1, 1, 0]


def test_boxes_are_drawn_where_they_lie_in_a_large_image():
    boxes = np.array([[960, 480, 1440, 840]], np.float32)
    found = DetectionPrediction("x", boxes=boxes, labels=("b",), confidences=(0.9,))
    shown = Shown(answered(found, np.zeros((960, 1920, 3), np.uint8), [("a", RED), ("b", BLUE)]))
    (picture,) = map(np.asarray, shown.pictures)
    assert picture.shape == (192, 384, 3)
    is_blue = picture[..., 2] > picture[..., 0].astype(int) + 60
    assert np.flatnonzero(is_blue[130])[[0, -1]] == pytest.approx([192, 288], abs=2)
    assert np.flatnonzero(is_blue[:, 270])[[0, -1]] == pytest.approx([96, 168], abs=2)
    assert shown.texts == ["■", "b: 1", "x"]


def test_a_mask_lists_its_classes_by_area():
    mask, pixels = np.repeat(np.uint8([0, 2, 2, 2]), 4).reshape(4, 4), np.zeros((4, 4, 3), np.uint8)
    colours = [("a", RED), ("b", RED), ("c", BLUE)]
    shown = Shown(answered(Prediction("x", picture=pixels, mask=mask), pixels, colours))
    assert shown.texts == ["■", "c (75%)", "■", "a (25%)", "x"]
    assert re.findall(r"rgb(\(.*?\))", shown.data["text/html"]) == [str(BLUE), str(RED)]


def test_numbers_come_with_their_intervals():
    found = RegressionPrediction("x", values={"age": 31.25}, intervals={"age": (28.0, 34.5)})
    assert Shown(found).texts[1:] == ["age: 31.25", "90%: 28 to 34.5", "x"]


@pytest.mark.parametrize(
    "found",
    [
        Prediction('"><script>', MARKUP, 1.0, top=((MARKUP, 1.0), (MARKUP + "\udcff", 0.0))),
        Prediction("x", error=MARKUP),
        Prediction("x", text=MARKUP),
        RegressionPrediction("x", values={MARKUP: 1.0}),
        DetectionPrediction("x", boxes=np.zeros((1, 4)), labels=(MARKUP,), confidences=(1,)),
    ],
)
def test_users_text_stays_text(found):
    shown = Shown(answered(found, np.zeros((8, 8, 3), np.uint8), [(MARKUP, RED)]))
    assert any(MARKUP in text for text in shown.texts)
    assert shown.tags <= {"div", "span", "img"}
    assert "mathjax_ignore" in shown.data["text/html"].encode().decode()
