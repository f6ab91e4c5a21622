"""Detection as users run it."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torchvision.ops import box_iou

import foveal
from foveal.tasks.detection.datasets import AugmentedImages
from foveal.tasks.detection.defaults import BoxStatistics
from foveal.tasks.detection.stored import BoxCrops
from foveal.training.dense import choices, ladder
from tests.dense_support import INTERNIMAGE, tiny_dinov2
from tests.detection_support import COLOURS, TINY, as_voc, scene, text, write_images, write_scenes
from tests.support import StopAt, assert_same_run, summary_of, weights_of

SHORT = {"steps": 2, "batch_size": 2}


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    return write_scenes(tmp_path_factory.mktemp("scenes"), "coco", train=24, val=4)


@pytest.fixture(scope="module")
def dinov2(tmp_path_factory):
    return tiny_dinov2(tmp_path_factory.mktemp("dinov2"))


@pytest.fixture(scope="module")
def frozen(dinov2):
    fields = {"model": dinov2, "probe": "fused", "image_size": "64x96", "views": 3}
    return fields | {"detection": {"head_width": 64}, "device": "cpu", "workers": 0}


@pytest.fixture(scope="module")
def trained(scenes, frozen, tmp_path_factory):
    return foveal.train(data=scenes, **frozen, steps=200, out=tmp_path_factory.mktemp("t") / "run")


def test_it_learns_and_pycocotools_gives_its_results_the_same_score(trained, scenes, cli):
    assert trained.metrics["map50"] > 90
    flags = ("--detection.threshold", 0, "--out", "results.json")
    assert cli("predict", trained.path, scenes / "val/images", *flags).status == 0
    truth = COCO(scenes / "val/_annotations.coco.json")
    peer = COCOeval(truth, truth.loadRes("results.json"), "bbox")
    peer.evaluate(), peer.accumulate(), peer.summarize()
    scores = [trained.metrics[name] for name in ("map", "map50", "map75")]
    assert scores == pytest.approx(100 * peer.stats[:3], abs=1e-6)
    details = json.loads(cli("eval", trained.path, "--json", "--details").out)
    assert [(each["name"], each["objects"]) for each in details["per_class"]] == [
        ("red", 4),
        ("blue", 4),
    ]
    assert details["threshold"] == weights_of(trained.path, "best")["threshold"] != 0.5


def test_the_table_and_the_folder_hold_the_boxes_that_python_gets(trained, scenes, cli):
    Image.new("RGB", (80, 48), (40, 40, 40)).save("empty.png")
    images = [scenes / "val/images/100.png", "empty.png"]
    answer, nothing = foveal.load(trained).predict(images)
    assert (sorted(answer.labels), nothing.boxes.shape) == (["blue", "red"], (0, 4))
    for out in ("boxes.csv", "pictures"):
        assert cli("predict", trained.path, *images, "--out", out).status == 0
    header, *rows, last = csv.reader(Path("boxes.csv").read_text().splitlines())
    assert ",".join(header) == "path,label,confidence,x0,y0,x1,y1,error"
    assert last == ["empty.png", *[""] * 7]
    np.testing.assert_allclose(np.array([r[3:7] for r in rows], float), answer.boxes, atol=0.01)
    names, yolo = Path("pictures/classes.txt").read_text().split(), np.loadtxt("pictures/100.txt")
    assert tuple(names[int(number)] for number in yolo[:, 0]) == answer.labels
    corners = np.c_[yolo[:, 1:3] - yolo[:, 3:] / 2, yolo[:, 1:3] + yolo[:, 3:] / 2]
    np.testing.assert_allclose(corners * [80, 48, 80, 48], answer.boxes, atol=0.01)
    assert Image.open("pictures/100.png").size == (80, 48)
    assert not Path("pictures/empty.txt").read_text()


def test_tiles_find_each_object_of_a_large_image_once(trained):
    pixels, truth = np.full((300, 500, 3), 40, np.uint8), []
    for number, (left, top) in enumerate([(30, 20), (200, 133), (333, 250), (470, 60)]):
        pixels[top : top + 18, left : left + 18] = [*COLOURS.values()][number % 2]
        truth.append([left, top, left + 18, top + 18])
    Image.fromarray(pixels).save("large.png")
    model = foveal.load(trained, image_size=192, detection={"tiles": True, "threshold": 0.3})
    (answer,) = model.predict("large.png")
    overlaps = box_iou(torch.tensor(truth), torch.from_numpy(answer.boxes))
    assert (overlaps > 0.4).sum(1).tolist() == [1] * 4


@pytest.mark.slow
def test_the_onnx_file_gives_the_final_boxes(trained, cli):
    onnxruntime = pytest.importorskip("onnxruntime")
    assert cli("export", trained.path).status == 0
    session, images = (
        onnxruntime.InferenceSession("model.onnx"),
        [scene(n, (96, 64))[0] for n in (1, 2)],
    )
    threshold = float(session.get_modelmeta().custom_metadata_map["threshold"])
    outputs = session.run(None, {"image": np.stack(images).transpose(0, 3, 1, 2) / np.float32(255)})
    model = foveal.load(trained)
    for image, boxes, labels, confidences in zip(images, *outputs, strict=True):
        Image.fromarray(image).save("image.png")
        (answer,), shown = model.predict("image.png"), confidences >= threshold
        assert tuple(model.classes[label] for label in labels[shown]) == answer.labels != ()
        np.testing.assert_allclose(boxes[shown], answer.boxes, atol=0.01)


@pytest.mark.parametrize("kind", [AugmentedImages, BoxCrops])
def test_boxes_follow_their_images_through_augmentation(kind, frozen, monkeypatch):
    data, batches, load = write_scenes("data", sizes=((120, 90),)), [], kind.load
    monkeypatch.setattr(kind, "load", lambda *a: batches.append(each := load(*a)) or each)
    fields = (frozen if kind is BoxCrops else TINY) | {"image_size": "224x256"}
    foveal.train(data=data, **fields, steps=2, batch_size=8)
    checked = 0
    for batch, _ in batches:
        for pixels, rows in zip(batch["image"].numpy(), batch["boxes"].numpy(), strict=True):
            for *corners, label in rows[rows[:, 4] >= 0].round().astype(int):
                left, top, right, bottom = np.clip(corners, 0, None)
                inside = pixels[top + 2 : bottom - 2, left + 2 : right - 2]
                assert np.abs(inside.mean((0, 1)) - [*COLOURS.values()][label]).max() < 8
                checked += 1
    assert checked > 20


def test_a_run_on_stored_features_resumes_to_the_same_bits(scenes, frozen):
    fields = frozen | {"data": scenes, "steps": 4, "eval_every": 2, "ema": {"decay": 0.5}}
    foveal.train(**fields, out="whole")
    foveal.train(**fields, out="parts", hooks=[StopAt(3)])
    foveal.train(out="parts")
    assert_same_run("whole", "parts")


@pytest.mark.parametrize(
    ("model", "args"),
    [("vim_tiny", {"embed_dim": 16, "depth": 2}), ("internimage_t", INTERNIMAGE), ("test_vit", {})],
)
def test_any_backbone_trains_end_to_end(scenes, model, args):
    fields = TINY | SHORT | {"model": model, "model_args": args, "image_size": "64x96"}
    run = foveal.train(data=scenes, **fields, detection={"threshold": 0.25})
    assert foveal.load(run).evaluate(scenes) == pytest.approx(run.metrics)
    assert weights_of(run.path)["threshold"] == 0.25


def test_a_class_keeps_what_it_learnt_under_a_new_list_of_classes(trained, scenes):
    fields = {"categories": ["blue"], "image_size": "64x96", "lr": 1e-9, "workers": 0}
    run = foveal.train(data=scenes, weights=trained.path, **fields, **SHORT)
    assert (foveal.load(run).classes, run.metrics["map50"] > 90) == (("blue",), True)


def test_the_size_follows_the_objects_and_keeps_the_aspect_ratio(cli):
    def plan(side):
        images = write_images(root := f"data{side}", sizes=((1200, 600),))
        boxes = {
            p: (size, [("a", 90 * n, 0, 90 * n + side, side) for n in (0, 8)])
            for p, (size, _) in images.items()
        }
        as_voc(root, boxes)
        return foveal.train(data=root, model="test_resnet", weights="none", dry_run=True).settings

    small, large = (plan(side)["image_size"] for side in (30, 300))
    assert (tuple(small), tuple(large)) == ((480, 960), (160, 320))
    flags = ("--model", "test_resnet", "--weights", "none", "--image-size", 64, "--dry-run")
    outcome = cli("train", "--data", "data30", *flags)
    assert "22 of all 22 are too small" in outcome.err + outcome.out


def test_scoring_without_a_shared_class_is_refused(trained):
    write_scenes("data")
    text("data/data.yaml", "val: val/images\nnames: [cat, dog]")
    with pytest.raises(foveal.InputError, match="no class for cat, dog"):
        foveal.load(trained).evaluate("data")


def test_with_no_flags_the_backbone_is_frozen(scenes, dinov2, monkeypatch):
    monkeypatch.setattr(choices, "BACKBONE", dinov2)
    settings = foveal.train(data=scenes, dry_run=True).settings
    assert [settings[name] for name in ("task", "model", "probe")] == ["detection", dinov2, "fused"]


@pytest.mark.slow
def test_a_budget_climbs_the_ladder(scenes, dinov2, monkeypatch):
    monkeypatch.setattr(ladder, "BACKBONES", (dinov2,))
    monkeypatch.setattr(ladder, "_SMALL", dinov2)
    monkeypatch.setattr(BoxStatistics, "steps", lambda self, pixels: 4)
    monkeypatch.setitem(ladder._COSTS, dinov2, 1)
    monkeypatch.setitem(ladder._BYTES_PER_PIXEL, dinov2, 1)
    run = foveal.train(data=scenes, budget=0.6, device="cpu", workers=0)
    trials = json.loads((run.path / "search.json").read_text())["trials"]
    assert trials[0]["fields"]["probe"] == "fused"
    assert summary_of(run.path)["metrics"]["map"] == max(trial["score"] for trial in trials)


def publish(kind):
    """A tiny detector in a folder, with the classes blue, green and red."""
    torch.manual_seed(0)
    sizes = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 2, "num_queries": 12}
    sizes |= {"encoder_ffn_dim": 32, "decoder_ffn_dim": 32}
    sizes |= {"id2label": dict(enumerate(["blue", "green", "red"]))}
    if kind == "Detr":
        backbone = transformers.TimmBackboneConfig(backbone="test_resnet", out_indices=[4])
        processor = transformers.DetrImageProcessor(size={"shortest_edge": 96, "longest_edge": 150})
    else:
        stages = {"embedding_size": 8, "hidden_sizes": [8] * 4, "depths": [1] * 4}
        backbone = transformers.RTDetrResNetConfig(**stages, out_indices=[2, 3, 4])
        sizes |= {"encoder_in_channels": [8] * 3, "encoder_hidden_dim": 32}
        sizes |= {"decoder_in_channels": [32] * 3, "num_denoising": 4}
        processor = transformers.RTDetrImageProcessor(size={"height": 64, "width": 64})
    config = getattr(transformers, f"{kind}Config")(backbone_config=backbone, **sizes)
    model = getattr(transformers, f"{kind}ForObjectDetection")(config).eval()
    for each in (model, processor):
        each.save_pretrained("published")
    return model, processor


@pytest.mark.parametrize("kind", ["Detr", "RTDetr", "DFine"])
def test_a_transformers_detector_answers_as_in_its_own_library_and_fine_tunes(kind, scenes):
    peer, processor = publish(kind)
    image = Image.open(path := scenes / "val/images/100.png")
    with torch.no_grad():
        output = peer(**processor(image, return_tensors="pt"))
    (expected,) = processor.post_process_object_detection(output, 0, [image.size[::-1]])
    model = foveal.load("hf:published", detection={"threshold": 0})
    (answer,), best = model.predict(path), expected["scores"].argmax()
    assert answer.confidences[0] == pytest.approx(expected["scores"][best].item(), abs=2e-3)
    boxes = expected["boxes"].clamp(min=0).minimum(torch.tensor(image.size * 2)).numpy()
    assert np.abs(boxes - answer.boxes[0]).max(1).min() < 0.2
    assert model.evaluate(scenes)["count"] == 4

    fields = {"image_size": "64x96", "lr": 1e-7, "workers": 0}
    run = foveal.train(data=scenes, model="hf:published", **fields, **SHORT)
    tuned = foveal.load(run)
    assert tuned.evaluate(scenes) == pytest.approx(run.metrics)
    layers = (each.module.get_classifier()[-1].weight for each in (tuned, model))
    torch.testing.assert_close(next(layers)[:2], next(layers)[[2, 0]], atol=1e-5, rtol=0)


def test_a_detectors_config_cannot_have_timm_fetch_a_backbone(scenes):
    publish("Detr")
    config = json.loads((path := Path("published/config.json")).read_text())
    config["backbone_config"]["backbone"] = "local-dir:elsewhere"
    text(path, config)
    with pytest.raises(foveal.InputError, match="wraps one of timm's"):
        foveal.load("hf:published")
