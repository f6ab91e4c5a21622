"""Calibration, intervals, unfamiliar images and explanations."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.metrics import precision_recall_curve

import foveal
from foveal.inference.familiarity import FILE, Familiarity, write_familiarity
from foveal.inference.heat_map import heat_map
from foveal.tasks.classification.calibration import Calibration, calibration_error
from foveal.tasks.regression.intervals import Intervals
from tests import detection_support, segmentation_support
from tests.dense_support import INTERNIMAGE
from tests.pretend_gpu import pretend_gpu
from tests.support import TINY, StopAt, write_class_folders
from tests.tasks.cases.regression import write_shades


def config_of(run):
    return json.loads(Path(run, "best/config.json").read_text())


def rows_of(path):
    return [*csv.DictReader(Path(path).read_text().splitlines())]


def write_stripes(path):
    Image.fromarray(np.tile(np.uint8([[0], [255]]).repeat(6, 0), (4, 48))).save(path)
    return path


@pytest.fixture(scope="module")
def classifier(photos, tmp_path_factory):
    return foveal.train(
        **TINY, data=photos, steps=30, out=tmp_path_factory.mktemp("a") / "run"
    ).path


@pytest.fixture(scope="module")
def regressor(tmp_path_factory):
    root = tmp_path_factory.mktemp("b")
    return foveal.train(
        **TINY, data=write_shades(root / "data", 60), steps=30, out=root / "run"
    ).path


def test_the_temperature_that_made_the_labels_is_found():
    logits = 6 * torch.randn(5000, 4)
    labels = torch.multinomial((logits / 3).softmax(1), 1)[:, 0]
    assert Calibration.fit(logits, labels).temperature == pytest.approx(3, rel=0.05)


def test_a_few_images_without_a_mistake_give_no_certainty():
    labels = torch.arange(10) % 2
    logits = torch.eye(2)[labels]
    confidence = Calibration.fit(logits, labels)(logits).softmax(1).max().item()
    assert confidence == pytest.approx(1 - 1 / 12 / 2, abs=1e-3)


def test_each_class_gets_the_threshold_of_its_best_f1():
    logits = 2 * torch.randn(3000, 3)
    flags = torch.rand(3000, 3) < (2 * logits - 1).sigmoid()
    fitted = Calibration.fit(logits, flags)
    assert (fitted.temperature, fitted.bias) == pytest.approx((0.5, -1), abs=0.1)
    for own, truth, threshold in zip(
        fitted(logits).sigmoid().T, flags.T, fitted.thresholds, strict=True
    ):
        precision, recall, _ = precision_recall_curve(truth, own)
        best = np.nanmax(2 * precision * recall / (precision + recall))
        given = own > threshold
        assert 2 * (given & truth).sum() / (given.sum() + truth.sum()) == pytest.approx(best)


def test_the_calibration_error_weighs_each_bins_gap():
    confidences, are_right = torch.tensor([0.95, 0.95, 0.95, 0.55]), torch.tensor([1, 1, 0, 1]) > 0
    assert calibration_error(confidences, are_right) == pytest.approx((0.85 + 0.45) / 4)


def test_an_interval_holds_nine_in_ten_new_errors():
    rng = np.random.default_rng(0)
    intervals = Intervals.fit(rng.normal(0, [1, 10], (4000, 2)))
    assert intervals.margins == pytest.approx([1.645, 16.45], rel=0.04)


def test_predict_is_calibrated_and_the_report_says_what_that_is_worth(classifier, photos):
    plain = foveal.train(**TINY, data=photos, steps=30, calibrate=False, out="plain")
    assert "calibration" not in config_of(plain)
    raw, ours = (
        foveal.load(r).predict(photos / "val/red/0.png", top_k=3)[0] for r in (plain, classifier)
    )
    temperature = config_of(classifier)["calibration"]["temperature"]
    expected = (torch.tensor([p for _, p in raw.top]).log() / temperature).softmax(0)
    assert [p for _, p in ours.top] == pytest.approx(expected.tolist(), abs=1e-5)
    assert ours.confidence > raw.confidence
    page = (classifier / "report.html").read_text()
    assert [w for w in ("Reliability", "above 0.8", "is calibrated") if w not in page] == []


@pytest.mark.slow
def test_the_onnx_file_is_calibrated(classifier, cli):
    onnxruntime = pytest.importorskip("onnxruntime")
    pixels = np.full((12, 12, 3), (150, 120, 40), np.uint8)
    Image.fromarray(pixels).save("x.png")
    assert cli("export", classifier).status == 0
    image = pixels.transpose(2, 0, 1)[None].astype(np.float32) / 255
    (logits,) = onnxruntime.InferenceSession("model.onnx").run(None, {"image": image})
    expected = foveal.load(classifier).predict("x.png")[0].confidence
    assert torch.from_numpy(logits).softmax(1).max().item() == pytest.approx(expected, abs=1e-4)


def test_several_labels_are_given_by_their_own_thresholds(photos):
    run = foveal.train(**TINY, data=photos, multi_label=True, steps=20, out="run")
    config = config_of(run)
    assert len(config["calibration"]["thresholds"]) == 3
    config["calibration"]["thresholds"] = [0, 1, 1]
    Path("run/best/config.json").write_text(json.dumps(config))
    assert foveal.load(run).predict(photos / "val/red/0.png")[0].label == config["classes"][0]


def test_an_extended_run_never_keeps_an_earlier_models_calibration(classifier, cli, photos):
    shutil.copytree(classifier, "run")
    foveal.train(out="run", extend=True, steps=60, hooks=[StopAt(50)])
    assert config_of("run").keys() & {"calibration", "unfamiliar_above"} == set()
    assert "cannot tell" in cli("predict", "run", photos / "val", "--unfamiliar").err
    assert "is calibrated" not in Path("run/report.html").read_text()
    assert config_of(foveal.train(out="run"))["calibration"] != config_of(classifier)["calibration"]


def test_an_interval_is_written_on_request_and_eval_measures_it(regressor, cli):
    image, margins = (
        regressor.with_name("data") / "00.png",
        config_of(regressor)["calibration"]["margins"],
    )
    cli("predict", regressor, image, "--out", "plain.csv")
    assert [*rows_of("plain.csv")[0]] == ["path", "mass", "tilt", "error"]
    cli("predict", regressor, image, "--interval", "--out", "wide.csv")
    mass, low, high = (float(rows_of("wide.csv")[0][f"mass{end}"]) for end in ("", "_low", "_high"))
    assert (mass - low, high - mass) == pytest.approx((margins[0], margins[0]), rel=1e-5)
    details = json.loads(cli("eval", regressor, "--json", "--details").out)
    assert all(each["coverage"] >= 90 for each in details["per_class"])
    assert "holds the truth in" in (regressor / "report.html").read_text()


def test_only_an_image_unlike_the_data_is_flagged(classifier, photos, cli):
    Path("broken.png").write_text("no")
    paths = [photos / "val/red/0.png", write_stripes("odd.png"), "broken.png"]
    with pretend_gpu():
        cli("predict", classifier, *paths, "--unfamiliar", "--batch-size", 2, "--out", "a.csv")
    assert [row["unfamiliar"] for row in rows_of("a.csv")] == ["0", "1", ""]
    assert [each.unfamiliar for each in foveal.load(classifier).predict(paths)] == [
        False,
        True,
        None,
    ]
    cli("predict", classifier, *paths, "--out", "b.csv")
    assert "unfamiliar" not in rows_of("b.csv")[0]


@pytest.mark.parametrize(
    ("support", "out"), [(detection_support, "a.csv"), (segmentation_support, "a")]
)
def test_models_of_boxes_and_masks_flag_images_too(support, out, cli):
    data = support.write_scenes(Path("data"), val=10)
    foveal.train(**support.TINY, data=data, steps=2, batch_size=4, out="run")
    paths = [sorted(Path("data/val/images").iterdir())[0], write_stripes("odd.png")]
    assert [each.unfamiliar for each in foveal.load("run").predict(paths)] == [False, True]
    outcome = cli("predict", "run", *paths, "--unfamiliar", "--out", out)
    if out == "a":
        assert outcome.err.count("is unlike the training images") == 1
    else:
        assert {row["unfamiliar"] for row in rows_of(out) if row["path"] == "odd.png"} == {"1"}


def test_the_stored_embeddings_are_small_and_flag_few_of_their_own_kind():
    mixing = torch.randn(10, 3072)
    train, held_out, new = (
        torch.randn(1500, 10) @ mixing + torch.randn(1500, 3072) + 50 for _ in "abc"
    )
    threshold = write_familiarity(Path(), train, torch.arange(1500), held_out)
    assert Path(FILE).stat().st_size < 4.1e6
    novelty = Familiarity.read(Path(), threshold).novelty
    assert (novelty(new) > threshold).float().mean() == pytest.approx(0.03, abs=0.015)
    # A step far smaller than those between the images, but in a new direction.
    assert (novelty(new + 0.5 * torch.randn(3072)) > threshold).all()


def test_embeddings_that_do_not_suit_the_model_are_not_used(classifier, regressor, photos, cli):
    image = photos / "val/red/0.png"
    assert (
        "cannot tell" in cli("predict", classifier, image, "--unfamiliar", "--image-size", 20).err
    )
    shutil.copytree(classifier, "run")
    shutil.copy(regressor / "best" / FILE, "run/best")
    assert "not that of this model" in cli("predict", "run", image, "--unfamiliar").err
    assert foveal.load("run").predict(image)[0].unfamiliar is None
    assert cli("explain", "run", image).status == 0


def test_the_heat_is_where_the_model_looks():
    def effect(hidden):
        return 1 - hidden[:, :, 10:16, 60:68].mean((1, 2, 3))

    heat = heat_map(effect, torch.ones(1, 3, 56, 84), 7)
    assert heat[10:16, 60:68].min() > 0.7
    assert heat[42:].max() == heat[:, :20].max() == 0


def test_explain_draws_the_heat_beside_the_nearest_training_images(
    classifier, regressor, photos, cli
):
    image = photos / "val/red/0.png"
    assert "red (" in cli("explain", classifier, image, "--out", "why").out
    assert Image.open("why/0-heat.png").size == Image.open(image).size
    panels = np.asarray(Image.open("why/0.png"))[128, 128::264]
    assert len(panels) == 6
    assert (panels[2:].argmax(1) == 0).all()

    shutil.copytree(regressor / "best", "alone")
    with pretend_gpu():
        outcome = cli("explain", "alone", image, "--label", "tilt", "--out", "other")
    assert ("tilt " in outcome.out, "No training images" in outcome.err) == (True, True)
    assert "Did you mean 'tilt'" in cli("explain", "alone", image, "--label", "tlit").err


@pytest.mark.parametrize(
    ("model", "args"),
    [
        ("vim_tiny", {"embed_dim": 16, "depth": 2, "patch_size": 8, "stride": 8}),
        ("internimage_t", INTERNIMAGE),
    ],
)
def test_any_architecture_is_explained_without_stored_embeddings(model, args, cli):
    data = write_class_folders(Path("data"), {"red": 5, "blue": 5})
    fields = {"model": model, "model_args": args, "weights": "none", "image_size": 32}
    foveal.train(**fields, data=data, steps=2, device="cpu", out="run")
    assert cli("explain", "run", data / "red/0.png").status == 0
    assert np.asarray(Image.open("explanations/0-heat.png")).max() > 200
    assert Image.open("explanations/0.png").width > 1500
