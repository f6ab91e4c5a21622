"""What `foveal train --data DIR` chooses. A tiny backbone stands in for the hub's."""

import json
import re
from pathlib import Path

import pytest
import torch
from torch.nn import functional

import foveal
from foveal.engine.loop import Loop
from foveal.heads import head_layers
from foveal.training import pooled_defaults as classifier_choices
from foveal.training.forecast import _roughly
from tests.support import StopAt, assert_same_run, weights_of, write_class_folders


@pytest.fixture
def large_photos(monkeypatch):
    from transformers import Dinov2Config, Dinov2Model

    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 70}
    Dinov2Model(Dinov2Config(**sizes)).save_pretrained("hub")
    Path("hub/preprocessor_config.json").write_text(json.dumps({"size": 70}))
    monkeypatch.setattr(classifier_choices, "BACKBONE", "hf:hub")
    return write_class_folders(Path("data"), {"red": 10, "green": 10, "blue": 10}, size=(90, 80))


def test_few_photos_get_a_head_on_frozen_features_and_are_told_so(cli, large_photos):
    done = cli("train", "--data", large_photos, "--epochs", 30, "--out", "a")
    assert re.search(r"method +linear head on frozen features", done.err)
    assert re.search(r"time +under a minute", done.err)
    assert json.loads(Path("a/summary.json").read_text())["metrics"]["top1"] == 100
    foveal.train(data=large_photos, out="b", workers=1, hooks=[StopAt(7)])
    assert_same_run("a", foveal.train(data=large_photos, out="b"))


@pytest.mark.parametrize(
    ("fields", "model", "probe"),
    [
        ({"epochs": 3, "lr": 0.01}, "hf:hub", "linear"),
        ({"augment": {"flip": 0, "crop": "none"}, "parallel": {"timeout": 9}}, "hf:hub", "linear"),
        ({"probe": "none"}, "hf:hub", "none"),
        ({"augment": {"policy": "three"}}, "hf:hub", "none"),
        ({"layer_decay": 0.9}, "hf:hub", "none"),
        ({"weights": "none"}, "resnet18", "none"),
    ],
)
def test_every_choice_gives_way_to_the_users(large_photos, fields, model, probe):
    chosen = foveal.train(data=large_photos, dry_run=True, **fields).settings
    assert (chosen["model"], chosen["probe"]) == (model, probe)


@pytest.mark.parametrize("probe", ["linear", "none"])
def test_a_prime_number_of_photos_does_not_force_micro_batches_of_one(large_photos, probe):
    data = write_class_folders(Path("prime"), {"red": 26, "blue": 25}, size=(90, 80))
    run = foveal.train(data=data, probe=probe, image_size=224, dry_run=True)
    assert run.settings["micro_batch"] == 32


def test_many_photos_are_fine_tuned(large_photos, monkeypatch):
    monkeypatch.setitem(classifier_choices.FEW_PHOTOS, "cpu", 20)
    chosen = foveal.train(data=large_photos, device="cpu", dry_run=True).settings
    assert (chosen["probe"], chosen["layer_decay"]) == ("none", 0.75)


def test_fine_tuning_starts_from_the_probes_answers(large_photos):
    probe = foveal.train(data=large_photos, probe="linear")
    tuned = foveal.train(data=large_photos, weights=probe, steps=1, lr=1e-12)
    assert tuned.settings["probe"] == "none"
    before, after = (foveal.load(run).predict(large_photos, top_k=3) for run in (probe, tuned))
    for one, other in zip(before, after, strict=True):
        assert dict(one.top) == pytest.approx(dict(other.top), abs=1e-3)


def test_small_images_get_muon_and_a_first_layer_that_whitens_them(photos):
    settings = {"data": photos, "steps": 20, "batch_size": 12}
    run = foveal.train(**settings)
    assert (run.settings["model"], run.settings["optimizer"]) == ("whitened_cnn", "muon")
    assert run.settings == foveal.train("small-images", **settings, dry_run=True).settings
    assert run.metrics["top1"] == 100
    paths = photos.glob("train/*/*")
    images = (
        torch.stack([torch.from_numpy(foveal.read_image(path))[:, 2:22] for path in paths]) / 255
    )
    images = (images - torch.tensor(run.settings["mean"])) / torch.tensor(run.settings["std"])
    outputs = functional.conv2d(images.permute(0, 3, 1, 2), weights_of(run)["whitening"], padding=1)
    outputs = outputs.transpose(0, 1).flatten(1)
    torch.testing.assert_close(
        outputs @ outputs.T / outputs.shape[1], torch.eye(16), atol=0.01, rtol=0
    )
    foveal.train(**settings, out="broken", hooks=[StopAt(9)])
    assert_same_run(run, foveal.train(**settings, out="broken"))


def test_a_forecast_claims_no_more_precision_than_it_has():
    said = [_roughly(seconds) for seconds in (9, 70, 6500, 9000, 1e6)]
    expected = ["a minute", "1 minute", "110 minutes", "2 hours", "12 days"]
    assert [text.partition(" ")[2] for text in said] == expected


@pytest.mark.parametrize("names", [("red", "blue"), ("red", "green", "blue")])
def test_fine_tuning_a_hub_model_starts_from_a_fitted_head(large_photos, names):
    data = write_class_folders(Path("some"), dict.fromkeys(names, 10), size=(90, 80))
    run = foveal.train(data=data, probe="none", steps=1, lr=1e-12)
    assert run.metrics["top1"] == 100
    assert run.metrics["loss"] < 0.6


@pytest.fixture
def jobs(monkeypatch):
    """The jobs that the engine was given."""
    given, initialise = [], Loop.__init__

    def note(self, job, *args, **kwargs):
        given.append(job)
        initialise(self, job, *args, **kwargs)

    monkeypatch.setattr(Loop, "__init__", note)
    return given


def test_starting_weights_are_scored_when_all_of_them_are_trained(large_photos, jobs):
    more = write_class_folders(Path("more"), {"red": 6, "grey": 6}, size=(90, 80))
    probe = foveal.train(data=large_photos, steps=1)
    tuned = foveal.train(data=large_photos, probe="none", steps=1)
    foveal.train(data=large_photos, weights=probe, steps=1)
    foveal.train(data=large_photos, weights=tuned, steps=1)
    foveal.train(data=more, weights=tuned, steps=1)
    foveal.train(data=large_photos, model="hf:hub", weights="none", steps=1)
    assert [job.score_start for job in jobs] == [False, True, True, True, False, False]
    assert [job.frozen_prefix for job in jobs] == ["backbone.", *[None] * 5]


def test_a_whole_autoencoder_or_segmenter_is_scored_at_the_start(photos, segmenter, jobs):
    sizes = {"embed_dim": 8, "depth": 1, "num_heads": 1, "patch_size": 8}
    sizes |= {"decoder_dim": 8, "decoder_depth": 1, "decoder_heads": 1}
    first = foveal.train(data=photos, task="mae", model_args=sizes, image_size=16, steps=1)
    foveal.train(data=photos, task="mae", weights=first, steps=1)
    foveal.train(data=segmenter[1], weights=segmenter[0], steps=1)
    assert [job.score_start for job in jobs] == [False, True, True]


def test_a_new_class_starts_fresh_beside_the_rows_of_the_known_ones(cli, photos):
    fewer = write_class_folders(Path("fewer"), {"red": 6, "green": 6})
    first = foveal.train(data=fewer, model="small_cnn", steps=1)
    flags = ("train", "--data", photos, "--weights", first.path, "--steps", 1, "--lr", 1e-12)
    said = " ".join(cli(*flags, "--out", "more").err.split())
    assert "has for green, red. Those for blue start fresh." in said
    before, after = (head_layers(foveal.load(run).module)[0].weight for run in (first, "more"))
    torch.testing.assert_close(after[1:], before)
    assert "A probe's head starts fresh" in cli(*flags, "--probe", "linear", "--dry-run").err


def test_the_plan_names_the_teacher(cli, photos):
    foveal.train(data=photos, model="small_cnn", steps=1, out="elder")
    done = cli("train", "--data", photos, "--distill.teacher", "elder", "--dry-run")
    assert re.search(r"teacher\s+\S+elder,\s+for\s+50%\s+of\s+the\s+loss", done.err)


def test_many_small_images_get_the_compact_net_unless_a_recipe_names_the_other(monkeypatch):
    monkeypatch.setattr(classifier_choices, "_MANY_SMALL_IMAGES", 20)
    data = write_class_folders(Path("data"), {"red": 15, "blue": 15}, size=(24, 24))
    settings = {"data": data, "steps": 12, "batch_size": 12}
    run = foveal.train("small-images", **settings)
    assert run.settings["model_args"] == {"compact": True, "filters": 12}
    assert weights_of(run)["whitening"].shape == (12, 3, 2, 2)
    assert foveal.load(run).evaluate(data)["top1"] == 100
    for fields in ({"model_args": {"filters": 16}}, {"image_size": 16}):
        chosen = foveal.train("small-images", **settings, **fields, dry_run=True).settings
        assert chosen["model_args"] == {"filters": 16}
    # The compact net would pool these down to nothing.
    for fields in ({"model_args": {"widths": [8] * 5}}, {"augment": {"scales": [8, 24]}}):
        chosen = foveal.train("small-images", **settings, **fields, dry_run=True).settings
        assert "compact" not in chosen["model_args"]
