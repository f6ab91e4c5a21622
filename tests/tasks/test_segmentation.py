"""Segmentation as users run it."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.metrics import jaccard_score

import foveal
from foveal.tasks.segmentation.data.legend import IGNORE
from foveal.tasks.segmentation.datasets import TileDataset
from foveal.tasks.segmentation.defaults import MaskStatistics
from foveal.tasks.segmentation.models.segmenter import LightSegmenter
from foveal.training.dense import choices, ladder
from tests.dense_support import INTERNIMAGE, tiny_dinov2
from tests.pretend_gpu import pretend_gpu
from tests.segmentation_support import COLOURS, TINY, scene, write_scenes
from tests.support import StopAt, assert_same_run, lines_of, summary_of, weights_of

SHORT = {"steps": 2, "batch_size": 2}


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    return write_scenes(tmp_path_factory.mktemp("scenes"), 12, sizes=((80, 48), (100, 90)))


@pytest.fixture(scope="module")
def dinov2(tmp_path_factory):
    return tiny_dinov2(tmp_path_factory.mktemp("dinov2"))


@pytest.fixture(scope="module")
def frozen(dinov2):
    return {"model": dinov2, "probe": "fused", "image_size": 64, "device": "cpu", "workers": 0}


@pytest.fixture(scope="module")
def trained(scenes, frozen, tmp_path_factory):
    out = tmp_path_factory.mktemp("trained") / "run"
    return foveal.train(data=scenes, **frozen, steps=80, batch_size=8, out=out)


def test_a_decoder_on_stored_features_learns_and_scores_as_its_masks_do(trained, scenes, cli):
    assert trained.settings["task"] == "segmentation"
    assert trained.metrics["miou"] > 80
    assert cli("predict", trained.path, scenes / "val/images", "--out", "out").status == 0
    truths = sorted((scenes / "val/masks").iterdir())
    answers = [Image.open(Path("out", path.name)) for path in truths]
    assert [(a.mode, a.size) for a in answers] == [("P", Image.open(t).size) for t in truths]
    assert all(Path("out", f"{path.stem}-overlay.png").is_file() for path in truths)
    pair = (np.concatenate(images, None) for images in ([*map(Image.open, truths)], answers))
    miou = 100 * jaccard_score(*pair, average="macro")
    assert trained.metrics["miou"] == pytest.approx(miou, abs=0.01)
    scores = json.loads(cli("eval", trained.path, "--json", "--details").out)
    assert [*scores][:6] == ["count", "skipped", "loss", "miou", "pixel_accuracy", "dice"]
    assert np.mean([each["iou"] for each in scores["per_class"]]) == pytest.approx(miou, abs=0.01)
    page = (trained.path / "report.html").read_text()
    assert all(title in page for title in ("IoU by class", "The worst images", "The best images"))


def test_each_tile_passes_through_the_backbone_once_and_a_resume_changes_no_bit(
    scenes, frozen, monkeypatch
):
    passes, features = [], LightSegmenter.features
    monkeypatch.setattr(
        LightSegmenter, "features", lambda self, x: passes.append(len(x)) or features(self, x)
    )
    fields = frozen | {"steps": 6, "eval_every": 2, "views": 2, "segmentation": {"scale": 1.5}}
    foveal.train(data=scenes, **fields, out="whole")
    assert max(passes) > 1
    passes.clear()
    foveal.train(data=scenes, **fields, out="cut", hooks=[StopAt(3)])
    foveal.train(out="cut")
    assert set(passes) == {1}, "only the sample that names the backbone"
    assert_same_run("cut", "whole")


def test_stored_features_train_on_a_pretend_gpu(scenes, frozen):
    with pretend_gpu():
        run = foveal.train(data=scenes, **frozen | SHORT | {"device": None})
    assert (run.settings["device"], run.status) == ("cuda", "finished")


def test_a_large_image_is_predicted_in_tiles_at_the_scale_of_training(trained, cli):
    pixels, masks = zip(*(scene(seed) for seed in range(8)), strict=True)
    Image.fromarray(np.tile(np.hstack(pixels), (9, 1, 1))).save("wide.png")
    assert "--segmentation.tiles" in cli("predict", trained.path, "wide.png").err
    [answer] = foveal.load(trained.path, segmentation={"tiles": True}).predict("wide.png")
    assert (answer.mask == np.tile(np.hstack(masks), (9, 1))).mean() > 0.95


def test_masks_follow_their_images_through_augmentation(scenes, monkeypatch):
    pairs, augmented = [], TileDataset.augmented
    monkeypatch.setattr(
        TileDataset, "augmented", lambda *a: pairs.append(augmented(*a)) or pairs[-1]
    )
    augment = {"min_area": 0.25, "flip": 0.5}
    foveal.train(data=scenes, **TINY, steps=3, augment=augment)
    images, masks = (np.stack(each) for each in zip(*pairs, strict=True))
    seen = np.abs(images[..., None, :] - COLOURS).sum(-1).argmin(-1)
    assert (seen == masks)[masks != IGNORE].mean() > 0.98
    assert (masks == IGNORE).any()
    assert np.median(images[masks == IGNORE]) == 0


def test_fine_tuning_starts_from_the_frozen_model(trained, scenes):
    run = foveal.train(data=scenes, weights=trained.path, **SHORT, device="cpu")
    assert lines_of(run, "val_miou")[0]["val_miou"] == pytest.approx(
        trained.metrics["miou"], abs=0.01
    )
    before, after = (foveal.load(each.path / "last").module.state_dict() for each in (trained, run))
    key = next(key for key in before if key.endswith("projection.weight"))
    assert not torch.equal(before[key], after[key])


def test_another_head_takes_only_the_backbone(trained, scenes, capsys):
    upernet = {"segmentation": {"head": "upernet"}, "device": "cpu"}
    assert foveal.train(data=scenes, weights=trained.path, **SHORT, **upernet).status == "finished"
    assert "only its backbone" in capsys.readouterr().err


@pytest.mark.parametrize("head", ["light", "upernet"])
@pytest.mark.parametrize(
    ("model", "args"),
    [
        ("vim_tiny", {"embed_dim": 16, "depth": 4}),
        ("internimage_t", INTERNIMAGE),
        ("vit_small_patch14_dinov2", {"embed_dim": 12, "depth": 4}),
    ],
)
def test_any_backbone_trains_every_weight_under_either_head(scenes, model, args, head):
    fields = TINY | {"model": model, "model_args": args, "image_size": "64x96"}
    run = foveal.train(data=scenes, **fields, steps=1, batch_size=2, segmentation={"head": head})
    model = foveal.load(run.path)
    assert model.evaluate(scenes) == pytest.approx(run.metrics)
    output = model.module.train()(torch.randn(2, 3, 64, 96))
    sum(each.sum() for each in (output.values() if head == "upernet" else [output])).backward()
    assert not [n for n, p in model.module.named_parameters() if p.requires_grad and p.grad is None]


def test_a_file_of_mmsegmentations_predicts_and_fine_tunes(scenes):
    fields = TINY | {"model": "internimage_t", "model_args": INTERNIMAGE | {"layer_scale": 1.0}}
    run = foveal.train(data=scenes, **fields, **SHORT, segmentation={"head": "upernet", "scale": 1})
    tensors = weights_of(run.path)
    blocks = {key.removesuffix(".bn.running_var") for key in tensors if "running_var" in key}
    assert blocks == {
        *(f"decode_head.psp_modules.{n}.1" for n in range(4)),
        *(f"decode_head.{name}_convs.{n}" for name in ("lateral", "fpn") for n in range(3)),
        *("decode_head.bottleneck", "decode_head.fpn_bottleneck", "auxiliary_head.convs.0"),
    }
    assert {".".join(key.split(".")[:2]) for key in tensors if key.startswith("backbone")} == {
        "backbone.patch_embed",
        "backbone.levels",
    }
    torch.save({"meta": {"iter": 2}, "state_dict": tensors}, "upernet.pth")
    bare = {"weights": "upernet.pth", "model_args": INTERNIMAGE, "image_size": 64}
    model = foveal.load("internimage_t", **bare, segmentation={"scale": 1})
    assert model.evaluate(scenes)["loss"] == pytest.approx(run.metrics["loss"])
    tuned = foveal.train(data=scenes, model="internimage_t", **bare, **SHORT, out="tuned")
    assert tuned.settings["segmentation.head"] == "upernet"


def test_a_transformers_model_fine_tunes_under_its_own_head(scenes, tmp_path):
    from transformers import (
        SegformerConfig,
        SegformerForSemanticSegmentation,
        SegformerImageProcessor,
    )

    sizes = {"hidden_sizes": [8] * 4, "depths": [1] * 4, "num_attention_heads": [1] * 4}
    config = SegformerConfig(**sizes, decoder_hidden_size=8, num_labels=7)
    (published := SegformerForSemanticSegmentation(config)).save_pretrained(tmp_path / "hub")
    SegformerImageProcessor().save_pretrained(tmp_path / "hub")
    fields = {"model": f"hf:{tmp_path / 'hub'}", "image_size": 64, "device": "cpu", "lr": 1e-9}
    run = foveal.train(data=scenes, **fields, **SHORT)
    (tmp_path / "hub").rename(tmp_path / "gone")
    model = foveal.load(run.path)
    assert model.evaluate(scenes) == pytest.approx(run.metrics)
    head = model.module.network.decode_head
    torch.testing.assert_close(head.linear_fuse.weight, published.decode_head.linear_fuse.weight)
    assert head.classifier.out_channels == 3


@pytest.mark.parametrize("is_frozen", [False, True])
def test_an_image_that_cannot_be_read_is_skipped(tmp_path, frozen, is_frozen, capsys):
    data = write_scenes(tmp_path / "data")
    for name in ("train/images/1.png", "val/images/101.png"):
        (data / name).write_bytes((data / name).read_bytes()[:200])
    run = foveal.train(data=data, **frozen if is_frozen else TINY, steps=2)
    assert run.metrics["count"] == 2
    assert "1.png" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"probe": "fused", "segmentation": {"head": "upernet"}}, "--freeze backbone"),
        ({"probe": "fused", "augment": {"flip": 0.5}}, "give --views"),
        ({"segmentation": {"head": "own"}}, "no head of its own"),
        ({"augment": {"crop": "none"}, "segmentation": {"rare_crops": 1}}, "without crops"),
        ({"class_weights": {"cat": 2}}, "is not a class"),
        ({"augment": {"policy": "rand-m9"}}, "would not follow"),
    ],
)
def test_settings_that_cannot_work_are_refused(scenes, fields, message):
    with pytest.raises(foveal.InputError, match=message):
        foveal.train(data=scenes, **TINY | fields)


def statistics(count=100, side=1000, thickness=6):
    return MaskStatistics(count, side**2, 1, count * side**2, thickness, True)


def test_the_size_follows_the_thinnest_class_and_the_amount_of_data():
    def fields(**facts):
        return statistics(**facts).size_fields(statistics(**facts).plan(1e8))

    assert (fields(count=50)["segmentation.scale"], fields(count=50)["image_size"]) == (
        1,
        (352, 352),
    )
    assert fields(count=400)["image_size"] == (512, 512)
    assert fields(thickness=300) == {"image_size": (224, 224), "segmentation.tiles": False}
    assert fields(count=10**5, side=4000)["segmentation.scale"] == 0.5
    assert [statistics(count).plan(1e8).views for count in (80, 40, 5)] == [1, 2, 3]


def test_classes_that_keep_to_one_side_are_not_flipped(scenes, tmp_path):
    data = write_scenes(tmp_path / "sided", 12)
    for path in data.glob("*/masks/*"):
        Image.fromarray(np.repeat([[1, 0, 0, 2]], 20, 1).repeat(48, 0).astype(np.uint8)).save(path)
    runs = [foveal.train(data=each, **TINY, dry_run=True) for each in (scenes, data)]
    assert [run.settings["augment.flip"] for run in runs] == [0.5, 0]


@pytest.mark.slow
def test_a_budget_climbs_the_ladder(scenes, dinov2, monkeypatch):
    monkeypatch.setattr(ladder, "BACKBONES", (dinov2,))
    monkeypatch.setattr(ladder, "_SMALL", dinov2)
    monkeypatch.setattr(MaskStatistics, "steps", lambda self, pixels: 4)
    monkeypatch.setitem(ladder._COSTS, dinov2, 1)
    monkeypatch.setitem(ladder._BYTES_PER_PIXEL, dinov2, 1)
    run = foveal.train(data=scenes, budget=0.8, device="cpu", workers=0)
    trials = json.loads((run.path / "search.json").read_text())["trials"]
    assert trials[0]["fields"]["probe"] == "fused"
    assert summary_of(run.path)["metrics"]["miou"] == max(trial["score"] for trial in trials)


def test_with_no_flags_the_backbone_is_frozen(scenes, dinov2, monkeypatch):
    monkeypatch.setattr(choices, "BACKBONE", dinov2)
    settings = foveal.train(data=scenes, dry_run=True).settings
    assert (settings["model"], settings["probe"], settings["loss"]) == (dinov2, "fused", "ce+dice")


def test_without_room_for_features_the_default_fine_tunes_and_a_probe_is_refused(
    scenes, dinov2, frozen, monkeypatch
):
    monkeypatch.setattr(choices, "BACKBONE", dinov2)
    monkeypatch.setattr(choices.DenseChoices, "room", 1000)
    assert foveal.train(data=scenes, dry_run=True).settings["probe"] == "none"
    with pytest.raises(foveal.InputError, match="FOVEAL_CACHE"):
        foveal.train(data=scenes, **frozen)


def test_an_ignored_class_leaves_the_mean_and_shifts_no_other(trained, scenes, tmp_path, cli):
    data = write_scenes(tmp_path / "four")
    for path in data.glob("*/masks/*"):
        mask = np.array(Image.open(path))
        mask[:8, :8] = 3
        Image.fromarray(mask).save(path)
    flags = ("--data", data, "--json", "--details", "--segmentation.ignore", 0)
    scores = json.loads(cli("eval", trained.path, *flags).out)
    assert [each["name"] for each in scores["per_class"]] == ["1", "2"]
    assert scores["miou"] == pytest.approx(np.mean([each["iou"] for each in scores["per_class"]]))
    assert scores["miou"] > 75


def test_a_change_of_size_keeps_the_rest_of_a_runs_tiling(scenes):
    first = foveal.train(data=scenes, **TINY, **SHORT, segmentation={"scale": 0.7})
    run = foveal.train(data=scenes, weights=first.path, image_size=96, dry_run=True)
    assert (run.settings["segmentation.tiles"], run.settings["segmentation.scale"]) == (True, 0.7)


def test_an_image_fills_the_tile_that_is_asked_for(tmp_path):
    data = write_scenes(tmp_path / "large", 2, 1, sizes=((1024, 1024),))
    fields = TINY | {"image_size": 512, "segmentation": {"tiles": True}}
    assert foveal.train(data=data, **fields, dry_run=True).settings["segmentation.scale"] == 0.5
