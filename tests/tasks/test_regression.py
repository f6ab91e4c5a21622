import csv
import html
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.stats import spearmanr
from sklearn import metrics

import foveal
from foveal.tasks.regression.scaling import Scaling
from foveal.tasks.regression.task import Regressor, score_target
from tests.support import TINY, lines_of, summary_of, write_default_backbone
from tests.tasks.cases.regression import write_shades


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    root = tmp_path_factory.mktemp("regression")
    data = write_shades(root / "data", 100)
    torch.set_num_threads(1)
    fields = TINY | {"image_size": (12, 16), "steps": 200, "eval_every": 100, "lr": 0.02}
    foveal.train(**fields | {"batch_size": 16}, data=data, out=root / "run")
    return root / "run", data


def true_values(data):
    return np.loadtxt(data / "labels.csv", delimiter=",", skiprows=1, usecols=(1, 2))


def predicted_values(run, data):
    answers = foveal.load(run).predict(sorted(data.glob("*.png")))
    return np.array([[each.values["mass"], each.values["tilt"]] for each in answers])


def test_the_metrics_agree_with_scikit_learn_and_scipy():
    predicted, true = np.random.default_rng(0).integers(6, size=(2, 50)).astype(float)
    assert score_target(predicted, true) == pytest.approx(
        {
            "mae": metrics.mean_absolute_error(true, predicted),
            "rmse": metrics.root_mean_squared_error(true, predicted),
            "r2": metrics.r2_score(true, predicted),
            "spearman": spearmanr(true, predicted).statistic,
        }
    )
    constant = score_target(predicted, np.ones(50))
    assert np.isnan([constant["r2"], constant["spearman"]]).all()


def test_targets_far_from_unit_scale_are_learnt_and_scored_in_their_units(trained, cli):
    run, data = trained
    true, predicted = true_values(data), predicted_values(run, data)
    errors = np.abs(predicted - true).mean(0)
    assert (errors < np.abs(true - np.median(true, 0)).mean(0) / 2).all()
    scores = json.loads(cli("eval", run, "--data", data, "--json", "--details").out)
    assert [*scores] == ["count", "skipped", "loss", "mae", "rmse", "r2", "spearman", "per_class"]
    assert [each["mae"] for each in scores["per_class"]] == pytest.approx(errors, rel=1e-4)
    assert scores["mae"] == pytest.approx(errors.mean(), rel=1e-4)


def test_eval_matches_targets_by_name(trained):
    run, data = trained
    rows = [*csv.reader((data / "labels.csv").read_text().splitlines())][1:]
    lines = [f"{data / image},{tilt},7.5,{mass}" for image, mass, tilt in rows]
    model = foveal.load(run)
    Path("other.csv").write_text("\n".join(["image,Tilt,extra,Mass", *lines]))
    assert model.evaluate("other.csv") == model.evaluate(data)
    Path("other.csv").write_text("\n".join(["image,tilt,extra,weight", *lines]))
    with pytest.raises(foveal.InputError, match="predicts mass, but the data has"):
        model.evaluate("other.csv")


def test_the_csv_has_a_column_for_each_target(trained, cli):
    run, data = trained
    assert cli("predict", run, data, "--out", "found.csv").status == 0
    header, *rows = csv.reader(Path("found.csv").read_text().splitlines())
    assert header == ["path", "mass", "tilt", "error"]
    written = [[float(cell) for cell in row[1:3]] for row in rows]
    np.testing.assert_allclose(written, predicted_values(run, data), rtol=1e-9)


@pytest.mark.slow
def test_onnx_answers_in_the_targets_units(trained, cli):
    import onnxruntime

    run, data = trained
    assert cli("export", run).status == 0
    image = np.asarray(Image.open(data / "00.png"), np.float32).transpose(2, 0, 1)[None] / 255
    (values,) = onnxruntime.InferenceSession("model.onnx").run(["values"], {"image": image})
    np.testing.assert_allclose(values[0], predicted_values(run, data)[0], rtol=2e-7, atol=1e-7)


def test_the_report_compares_with_the_median_and_shows_the_worst_first(trained):
    run, data = trained
    found = json.loads((run / "findings.json").read_text())
    (_, mass), (_, tilt) = found["plots"]
    true, predicted = np.array([mass, tilt]).T
    every = true_values(data)
    train = every[~np.isin(every[:, 1], true[:, 1])]
    median = np.median(train, 0)
    baseline = np.abs(true - median).mean()
    assert f"mean absolute error of {baseline:.4g}." in html.unescape(
        (run / "report.html").read_text()
    )
    worst = (np.abs(predicted - true) / np.abs(train - train.mean(0)).mean(0)).mean(1).argmax()
    (_, figures, *_), *_ = found["galleries"]
    assert every[int(Path(figures[0][3]).stem)].tolist() == true[worst].tolist()


def test_fine_tuning_begins_with_the_same_answers(trained):
    run, data = trained
    lines = (data / "labels.csv").read_text().splitlines()
    Path("some.csv").write_text("\n".join([lines[0], *(f"{data}/{line}" for line in lines[1:40])]))
    tuned = foveal.train(model=run, data="some.csv", val_data=data, steps=1, device="cpu")
    start = lines_of(tuned, "val_mae")[0]
    assert start["step"] == 0
    assert start["val_mae"] == pytest.approx(foveal.load(run).evaluate(data)["mae"], rel=1e-4)


@pytest.mark.filterwarnings("error:Using a target size")
@pytest.mark.parametrize("loss", ["huber", "l1", "mse"])
def test_one_target_in_a_batch_of_one_is_not_broadcast(loss):
    fields = {"data": write_shades(Path("data")), "columns": {"target": "tilt"}, "loss": loss}
    run = foveal.train(**TINY | {"batch_size": 1}, **fields, steps=2)
    assert np.isfinite(run.metrics["mae"])


def test_a_skewed_target_trains_stably():
    data = write_shades(Path("data"), 100)
    masses = np.exp((true_values(data)[:, 0] - 1e6) / 70)
    rows = [f"{number:02}.png,{mass}" for number, mass in enumerate(masses)]
    (data / "labels.csv").write_text("\n".join(["image,mass", *rows]))
    run = foveal.train(**TINY | {"batch_size": 16}, data=data, steps=200, eval_every=100, lr=0.02)
    assert summary_of(run)["skipped_steps"] == 0
    assert run.metrics["mae"] < np.abs(masses - np.median(masses)).mean() / 2


@pytest.mark.slow
def test_targets_that_pile_up_at_a_limit_are_predicted_within_it(cli):
    import onnxruntime

    data = write_shades(Path("data"), 60)
    counts = (true_values(data)[:, 0] - 1e6 - 250).clip(0)
    rows = [f"{number:02}.png,{count}" for number, count in enumerate(counts)]
    (data / "labels.csv").write_text("\n".join(["image,count", *rows]))
    fields = TINY | {"image_size": (12, 16), "data": data, "steps": 100, "lr": 0.02}
    lowest = {}
    for clip in (True, False):
        run = foveal.train(**fields, regression={"clip": clip}, out=str(clip))
        lowest[clip] = min(foveal.load(run).predict(data), key=lambda each: each.values["count"])
    assert lowest[False].values["count"] != lowest[True].values["count"] == 0
    above = [f"{data}/{row}" for row, count in zip(rows, counts, strict=True) if count]
    Path("above.csv").write_text("\n".join(["image,count", *above]))
    tuned = foveal.train(model="True", data="above.csv", steps=1, device="cpu")
    assert foveal.load(tuned).predict(lowest[True].path)[0].values["count"] >= 0
    assert json.loads(Path(tuned, "best/config.json").read_text())["task_args"]["low"] == [0]
    assert cli("export", "True").status == 0
    image = np.asarray(Image.open(lowest[True].path), np.float32).transpose(2, 0, 1)[None] / 255
    assert onnxruntime.InferenceSession("model.onnx").run(None, {"image": image})[0] == 0


def test_only_overshooting_a_target_on_a_limit_is_free():
    scaling = Scaling(center=[0], scale=[1], low=[0], high=[None])
    task = Regressor(lambda images: images, scaling, "l1")
    for output, target, loss in ((-2, 0, 0), (2, 0, 2), (-2, 1, 3), (5, 1, 4)):
        batch = {"image": torch.tensor([[output]]), "label": torch.tensor([[target]]).float()}
        assert task.loss(torch.nn.Identity(), batch)["loss"] == loss


def test_by_default_the_model_sees_each_whole_image_unflipped():
    write_default_backbone()
    data = write_shades(Path("data"))
    for path in data.glob("*.png"):
        Image.open(path).resize((160, 120)).save(path)
    settings = foveal.train(data=data, steps=2, device="cpu").settings
    chosen = [settings[name] for name in ("task", "loss", "fit", "crop_ratio")]
    assert chosen == ["regression", "huber", "squash", 1]
    assert (settings["augment.flip"], settings["augment.crop"]) == (0, "none")


@pytest.mark.parametrize(
    "fields", [{"loss": "l1"}, {"loss": "mse"}, {"mix.mixup": 1}, {"augment.erase": 1}]
)
def test_each_option_changes_the_loss(fields):
    data = write_shades(Path("data"))
    plain, changed = (foveal.train(**TINY, **own, data=data, steps=1) for own in ({}, fields))
    assert lines_of(plain, "grad_norm")[0]["loss"] != lines_of(changed, "grad_norm")[0]["loss"]


@pytest.mark.parametrize("fields", [{"loss": "ce"}, {"loss": "bce"}, {"label_smoothing": 0.1}])
def test_options_for_classes_are_refused(fields):
    with pytest.raises(foveal.InputError, match=r"for classes|no effect in regression"):
        foveal.train(**TINY, **fields, data=write_shades(Path("data")), steps=1)
