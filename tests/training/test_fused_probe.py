"""The token store, the closed-form head, and the fused probe as an ordinary model."""

import json
import os
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge

import foveal
from foveal.data import token_store
from foveal.data.token_store import TokenStore, evict
from foveal.errors import InputError
from foveal.models.fused_probe import FusedProbe
from foveal.models.ridge import fit_ridge
from tests.support import (
    StopAt,
    assert_same_run,
    lines_of,
    summary_of,
    weights_of,
    write_class_folders,
    write_default_backbone,
)

FUSED = {"probe": "fused", "image_size": "28x42", "steps": 6, "device": "cpu", "precision": "fp32"}


@pytest.fixture
def fields(photos):
    write_default_backbone()
    return FUSED | {"data": photos}


@pytest.fixture
def passed(monkeypatch):
    """The sizes of the batches that reach the backbone, but for single trial images."""
    sizes, features = [], FusedProbe.features

    def counting(self, images):
        sizes.extend([len(images)] * (len(images) > 1))
        return features(self, images)

    monkeypatch.setattr(FusedProbe, "features", counting)
    monkeypatch.setattr("foveal.training.pooled.forecast", lambda *_: None)
    return sizes


def entries():
    return sorted(Path(os.environ["FOVEAL_CACHE"], "tokens").glob("*.tokens"))


def test_ridge_equals_scikit_learn_refitted_without_each_sample():
    inputs = torch.randn(30, 8)
    inputs = (inputs - inputs.mean(0)) / inputs.std(0)
    targets = inputs[:, :2] + 0.5 * torch.randn(30, 2)
    found = fit_ridge(inputs, targets, 2, [8])
    x, y = np.c_[inputs.numpy() / 8**0.5, np.ones(30)], (targets - targets.mean(0)).numpy()

    def fitted(penalty, rows):
        return Ridge(penalty, fit_intercept=False).fit(x[rows], y[rows])

    def error(penalty):
        left_out = [fitted(penalty, np.arange(30) != n).predict(x[[n]])[0] for n in range(30)]
        return np.square(left_out - y).mean() / y.var()

    best = min((0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10), key=error)
    assert found.error == pytest.approx(error(best), rel=1e-3)
    expected = fitted(best, slice(None)).predict(x) + targets.mean(0).numpy()
    np.testing.assert_allclose(inputs @ found.weight.T + found.bias, expected, atol=1e-4)


def test_ridge_leaves_out_a_layer_of_noise():
    labels = torch.arange(60) % 3
    inputs = torch.cat([torch.randn(60, 300), torch.eye(3)[labels] + 0.1 * torch.randn(60, 3)], 1)
    found = fit_ridge(inputs - inputs.mean(0), labels, 3, [300, 3])
    assert not found.weight[:, :300].any()


def test_each_image_is_passed_once_for_all_runs_and_resumes(fields, passed):
    foveal.train(**fields, out="whole")
    assert (len(passed), len(entries())) == (2, 48)
    foveal.train(**fields, out="resumed", hooks=[StopAt(3)])
    foveal.train(**fields, out="resumed")
    foveal.train(**fields, out="other", seed=1)
    assert len(passed) == 2
    assert_same_run("whole", "resumed")


@pytest.mark.parametrize("harm", ["deleted", "damaged", "without room"])
def test_a_lost_store_costs_no_bit(fields, harm, monkeypatch):
    monkeypatch.setattr(token_store, "_MEMORY_BYTES", 0)
    foveal.train(**fields, views=2, out="whole")
    for path in entries()[::3] if harm != "without room" else entries():
        path.write_bytes(path.read_bytes()[::-1]) if harm == "damaged" else path.unlink()
    if harm == "without room":
        monkeypatch.setattr(token_store, "MOST_BYTES", 0)
    foveal.train(**fields, views=2, out="again")
    assert_same_run("whole", "again")
    assert bool(entries()) == (harm != "without room")


def test_views_are_stored_once_each_and_change_the_run(fields):
    plain = foveal.train(**fields, out="plain")
    several = foveal.train(**fields, views=3, out="several")
    assert 48 + 60 < len(entries()) <= 48 + 72  # Two crops may be alike.
    key = "side.output.weight"
    assert not torch.equal(weights_of(plain)[key], weights_of(several)[key])
    with pytest.raises(InputError, match="without augmentation"):
        foveal.train(**fields, views=2, augment={"crop": "none"})
    with pytest.raises(InputError, match="give --views"):
        foveal.train(**fields, augment={"flip": 0.5})


def test_a_signal_stops_the_pass_and_the_run_goes_on_from_there(fields, monkeypatch):
    put = TokenStore.put
    foveal.train(**fields, out="whole")
    for path in entries():
        path.unlink()
    with monkeypatch.context() as patch:
        patch.setattr(TokenStore, "put", lambda *a: (put(*a), signal.raise_signal(signal.SIGTERM)))
        with pytest.raises(SystemExit) as stop:
            foveal.train(**fields, out="stopped")
    assert (stop.value.code, len(entries())) == (128 + signal.SIGTERM, 36)
    foveal.train(**fields, out="stopped")
    assert_same_run("whole", "stopped")


def test_eviction_takes_the_oldest_entries_and_nothing_else(monkeypatch):
    store = TokenStore(lambda: "", (125,), np.float64)
    keys = [store.key(np.full((1, 1, 3), n, np.uint8)) for n in range(4)]
    for key in keys:
        store.put(key, np.zeros(125))
    for age, path in enumerate(entries()):
        os.utime(path, (age, age))
    oldest, *rest = entries()
    (notes := oldest.with_name("notes.tokens")).write_text("mine")
    store.has(bytes.fromhex(oldest.stem))
    monkeypatch.setattr(token_store, "MOST_BYTES", 2100)
    evict()
    assert {*entries()} == {oldest, rest[-1], notes}


def test_the_best_head_is_kept_and_eval_gives_its_score(fields, cli):
    run = foveal.train(**fields, out="run")
    (line,) = lines_of(run, "val_top1")
    assert (
        line["val_top1"] == max(line[f"{name}_top1"] for name in ("linear", "side", "both")) == 100
    )
    scored = json.loads(cli("eval", "run", "--json").out)
    assert scored == pytest.approx(run.metrics, abs=2e-3)
    assert cli("eval", "run", "--image-size", 56).status == 0
    assert json.loads(Path("run/best/config.json").read_text())["format"] == 2


@pytest.mark.slow
def test_it_exports(fields, cli):
    foveal.train(**fields, out="run")
    outcome = cli("export", "run", "--out", "model.onnx")
    assert outcome.status == 0, outcome.err


def test_it_fine_tunes_under_its_own_heads_or_a_plain_one(fields, photos):
    frozen = weights_of(foveal.train(**fields, out="run"), "best")
    tuned = weights_of(foveal.train(**fields, weights="run", unfreeze=True, out="tuned"))
    changed = {key.split(".")[0] for key in frozen if not torch.equal(frozen[key], tuned[key])}
    assert changed == {"backbone", "side"}
    unasked = foveal.train(weights="run", data=photos, steps=1, lr=1e-12, device="cpu", out="same")
    assert (unasked.settings["unfreeze"], lines_of(unasked, "val_top1")[0]["step"]) == (True, 0)
    assert unasked.metrics == pytest.approx(summary_of("run")["metrics"], abs=2e-3)
    plain = foveal.train(model="run", probe="none", data=photos, steps=1, device="cpu", out="plain")
    assert lines_of(plain, "val_top1")[0]["val_top1"] == 100
    write_class_folders(Path("other"), {"red": 4, "blue": 4})
    with pytest.raises(InputError, match="same outputs"):
        foveal.train(**fields | {"data": "other"}, weights="run", unfreeze=True)


def test_a_convolutional_backbone_serves_too(photos):
    fields = FUSED | {"model": "test_resnet", "weights": "none", "image_size": 64}
    assert foveal.train(**fields, data=photos, out="run").metrics["top1"] == 100


@pytest.mark.slow
def test_processes_share_the_pass(fields):
    one = foveal.train(**fields, out="one")
    for path in entries():
        path.unlink()
    two = foveal.train(**fields, devices=2, out="two")
    assert len(entries()) == 48
    assert torch.equal(weights_of(one)["linear.weight"], weights_of(two)["linear.weight"])
