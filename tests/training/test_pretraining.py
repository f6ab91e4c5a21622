import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import foveal
from foveal.models.probe import Probe
from tests.support import (
    TINY,
    StopAt,
    assert_same_run,
    lines_of,
    summary_of,
    weights_of,
    write_class_folders,
    write_idx,
)

SHRUNK = {"embed_dim": 24, "depth": 2, "decoder_dim": 16}


def pretrain(data, **fields):
    fields = {"steps": 4, "batch_size": 8, "image_size": 16, "model_args": SHRUNK, **fields}
    return foveal.train("mae-small", data=data, **fields)


@pytest.mark.parametrize("layout", ["flat", "nested", "idx"])
def test_pretraining_needs_no_labels_and_resumes_exactly(layout, tmp_path):
    data = write_class_folders(
        tmp_path / "data", {"a/b": 9, "c": 11} if layout == "nested" else {".": 20}
    )
    if layout == "idx":
        write_idx(
            data / "train-images-idx3-ubyte",
            np.random.default_rng(0).integers(256, size=(20, 9, 9)),
        )
    settings = {"task": "mae", "micro_batch": 4, "augment": {"crop": "resized"}}
    pretrain(data, **settings, out="broken", hooks=[StopAt(1)], workers=1)
    unbroken = pretrain(data, **settings)
    assert_same_run(foveal.train(out="broken"), unbroken)
    assert unbroken.metrics["count"] == 2


def test_validation_masks_are_fixed(photos, cli):
    run = pretrain(photos, lr=1e-12, eval_every=1, out="run")
    losses = [line["val_loss"] for line in lines_of(run, "val_loss")]
    assert losses == pytest.approx([losses[0]] * 4, abs=1e-6)
    assert json.loads(cli("eval", "run", "--json").out) == run.metrics
    assert foveal.load(run, batch_size=5).evaluate(photos) == pytest.approx(run.metrics, abs=1e-6)


def test_the_mask_and_the_targets_are_settings_that_the_model_remembers(photos):
    runs = [
        pretrain(photos, mae=mae) for mae in ({}, {"mask_ratio": 0.5}, {"normalize_targets": True})
    ]
    assert len({lines_of(run, "lr")[0]["loss"] for run in runs}) == 3
    assert all(foveal.load(run).evaluate(photos) == run.metrics for run in runs)


def test_naming_the_weights_is_enough_to_fine_tune(photos):
    before = weights_of(pretrain(photos, out="pre"), "best")
    run = foveal.train(data=photos, weights="pre", steps=2, lr=1e-9, image_size=24)
    key = "encoder.blocks.1.mlp.fc1.weight"
    torch.testing.assert_close(weights_of(run)[key], before[f"mae_{key}"])
    chosen = [run.settings[name] for name in ("layer_decay", "mix.mixup", "mix.cutmix")]
    assert (chosen, run.settings["model_args"]["drop_path_rate"]) == ([0.75, 0.8, 1], 0.1)
    assert foveal.load(run).evaluate(photos) == run.metrics

    plain = foveal.train(data=photos, weights="pre", layer_decay=1, mix={"mixup": 0}, dry_run=True)
    assert (plain.settings["layer_decay"], plain.settings["mix.cutmix"]) == (1, 0)


@pytest.mark.parametrize("kind", ["linear", "attentive"])
@pytest.mark.parametrize("backbone", ["mae", "small_cnn", "test_vit"])
def test_a_probe_computes_each_feature_once_and_leaves_the_backbone_alone(
    photos, kind, backbone, monkeypatch
):
    start = {"data": photos, "steps": 2, "out": "start"}
    if backbone == "mae":
        pretrain(**start)
    else:
        foveal.train(
            **start,
            **TINY
            if backbone == "small_cnn"
            else {"model": backbone, "weights": "none", "image_size": 32},
        )
    seen, features = [], Probe.features

    def count_features(probe, images):
        # Other images try or time the model, name its store or fill up a batch.
        seen.extend(image for image in images if len(images) > 1 and image.std((1, 2)).any())
        return features(probe, images)

    monkeypatch.setattr(Probe, "features", count_features)
    recipe = {"data": photos, "weights": "start", "probe": kind, "batch_size": 12, "epochs": 20}
    run = foveal.train(**recipe, out="unbroken")
    assert len(seen) == 36 + 12
    assert run.metrics["top1"] > 90
    assert foveal.load(run).evaluate(photos) == pytest.approx(run.metrics, abs=1e-6)

    before, after = weights_of("start", "best"), foveal.load(run.path / "last").module.state_dict()
    kept = {
        key.removeprefix("backbone."): tensor for key, tensor in after.items() if "backbone." in key
    }
    assert all(
        torch.equal(tensor, before.get(key, before.get(f"mae_{key}")))
        for key, tensor in kept.items()
    )
    foveal.train(**recipe, out="broken", hooks=[StopAt(7)])
    assert_same_run(foveal.train(out="broken"), run)


def test_a_probe_with_augmentation_sees_new_images_and_bad_ones_give_way(photos):
    foveal.train(**TINY, data=photos, steps=2, out="start")
    data = Path(shutil.copytree(photos, "data"))
    (data / "train" / "red" / "0.png").write_bytes(b"")
    recipe = {"data": data, "weights": "start", "probe": "linear", "steps": 3}
    plain, varied = foveal.train(**recipe), foveal.train(**recipe, augment={"flip": 0.5})
    assert lines_of(plain, "lr")[0]["loss"] != lines_of(varied, "lr")[0]["loss"]
    assert len(summary_of(plain)["unreadable"]) == len(summary_of(varied)["unreadable"]) == 1


def test_features_are_what_the_head_sees(photos, cli):
    model = foveal.load(foveal.train(**TINY, data=photos, steps=3, calibrate=False, out="run"))
    assert cli("predict", "run", photos / "val", "--features", "--out", "features.npz").status == 0
    with np.load("features.npz") as stored:
        confidences = model.module.head(torch.from_numpy(stored["features"])).softmax(1).amax(1)
        assert confidences.tolist() == pytest.approx(
            [p.confidence for p in model.predict(stored["paths"])]
        )
    assert {v.shape for v in foveal.load(pretrain(photos)).embed(photos / "val").values()} == {
        (24,)
    }


@pytest.mark.parametrize("normalize_targets", [False, True])
def test_a_reconstruction_shows_nothing_that_was_hidden(photos, cli, normalize_targets):
    model = foveal.load(pretrain(photos, mae={"normalize_targets": normalize_targets}, out="run"))
    pixels = np.random.default_rng(0).integers(100, size=(16, 16, 3), dtype=np.uint8)

    def panels(image):
        Image.fromarray(image).save("image.png")
        return [
            panel[::12, 2:-2:12]
            for panel in np.split(model.predict("image.png")[0].picture, 3, axis=1)
        ]

    original, masked, restored = panels(pixels)
    hidden = (masked == 127).all(2)
    assert np.array_equal(original, pixels)
    assert hidden.mean() == 0.75
    assert np.array_equal(restored[~hidden], pixels[~hidden])
    assert np.array_equal(panels(np.where(hidden[..., None], 255 - pixels, pixels))[2], restored)

    done = cli("predict", "run", "image.png", "image.png", "--out", "pictures")
    assert sorted(path.name for path in Path("pictures").iterdir()) == ["image-2.png", "image.png"]
    assert ("guess" in done.err) == normalize_targets


def test_weights_without_a_decoder_say_so(photos, cli):
    weights = weights_of(pretrain(photos))
    torch.save(
        {key: tensor for key, tensor in weights.items() if "decoder" not in key}, "encoder.pth"
    )
    model = [
        "--weights",
        "encoder.pth",
        "--image-size",
        16,
        "--model-args",
        "patch_size=4",
        "embed_dim=24",
        "depth=2",
    ]
    for command in (["predict", "mae_tiny", photos], ["train", "mae-small", "--data", photos]):
        done = cli(*command, *model)
        assert (done.status, "have no decoder" in done.err) == (2, True)
    assert cli("predict", "mae_tiny", photos, *model, "--features", "--out", "f.npz").status == 0


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["mae-small", "--mix.mixup", 1], "no effect in masked"),
        (["mae-small", "--mae.mask-ratio", 0.99], "hides them all"),
        (["mae-small", "--image-size", 30], "must tile"),
        (["--task", "mae", "--model", "small_cnn"], "has no decoder"),
        (["--mae.mask-ratio", 0.5], "unless task is mae"),
        (["--probe", "linear", "--model", "small_cnn"], "needs a trained backbone"),
        (["--weights", "runs/missing"], "do not exist"),
    ],
)
def test_bad_settings_are_refused(cli, photos, flags, cause):
    done = cli("train", *flags, "--data", photos)
    assert (done.status, cause in done.err, list(Path().iterdir())) == (2, True, [])


@pytest.mark.parametrize("augment", [{"flip": 0}, {"crop": "none"}])
def test_turning_a_probes_augmentation_off_turns_no_other_on(tmp_path, augment):
    data = write_class_folders(tmp_path / "large", {"a": 3, "b": 3}, size=(80, 80))
    plan = foveal.train(
        **TINY, data=data, weights="none", probe="linear", augment=augment, dry_run=True
    )
    assert (plan.settings["augment.crop"], plan.settings["augment.flip"]) == ("none", 0)


def test_a_plain_checkpoint_can_be_told_what_it_predicts(photos, caplog):
    run = pretrain(photos, mae={"normalize_targets": True, "mask_ratio": 0.5})
    torch.save(weights_of(run, "best"), "plain.pth")
    options = {
        "weights": "plain.pth",
        "model_args": run.settings["model_args"],
        "image_size": 16,
        "crop_ratio": 1,
    }
    assert (
        foveal.load("mae_tiny", **options, normalize_targets=True, mask_ratio=0.5).evaluate(photos)
        == run.metrics
    )
    foveal.load("mae_tiny", **options)
    assert "--normalize-targets" in caplog.text
