"""Each task's export: its script against `predict`, and its int8 file's score against `eval`."""

import json
import shutil
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from PIL import Image
from torchvision.ops import batched_nms

import foveal
from foveal.inference.export import onnx_file
from foveal.tasks.detection.models.suppression import _survivors_by_matrix
from tests.export_support import awkward_images, run_script, shorten_timing
from tests.support import TINY

pytestmark = pytest.mark.slow

TEXT = "the left box"
CHANGES = {
    "classification": {"crop_ratio": 0.875},
    "regression": {"fit": "pad", "image_size": (8, 16), "steps": 30},
    "segmentation": {"steps": 20, "lr": 0.01},
    "detection": {"steps": 40, "lr": 0.01},
    "mae": {},
    "referring": {},
    "keypoints": {"task": "examples.keypoints:SPEC"},
}


@pytest.fixture(scope="module", params=CHANGES)
def exported(request, tmp_path_factory):
    """The task's name, its run, what opens that, and its fp32 export."""
    name, root = request.param, tmp_path_factory.mktemp(request.param)
    torch.set_num_threads(1)
    fields = import_module(f"tests.tasks.cases.{name}").settings(root)
    fields |= {
        "task": name,
        "steps": 4,
        "eval_every": 100,
        "device": "cpu",
        "workers": 0,
    } | CHANGES[name]
    run, options = foveal.train(**fields, out=root / "run"), {"task": fields["task"]}
    return name, run, options, foveal.export(run, root / "model.onnx", **options)


def assert_same_answer(task, line, answer):
    assert "error" not in line
    if task == "classification":
        assert line["label"] == answer.label
        assert line["confidence"] == pytest.approx(answer.confidence, abs=1e-4)
    elif task == "regression":
        assert line["values"] == pytest.approx(answer.values, rel=2e-7, abs=1e-6)
    elif task == "detection":
        assert tuple(line["labels"]) == answer.labels
        assert line["confidences"] == pytest.approx(answer.confidences, abs=1e-4)
        np.testing.assert_allclose(np.reshape(line["boxes"], (-1, 4)), answer.boxes, atol=0.02)
    else:
        mask = np.asarray(Image.open(line["mask"]))
        mask = mask == 255 if task == "referring" else mask
        assert mask.shape == answer.mask.shape
        assert (mask != answer.mask).mean() < 1e-4


def assert_script_predicts(task, model, script, paths):
    text = {"text": TEXT} if task == "referring" else {}
    lines = run_script(script, *paths, *(["--text", TEXT] if text else []))
    answers = model.predict(paths, **text)
    for line, answer in zip(lines, answers, strict=True):
        assert_same_answer(task, line, answer)
    return answers


def test_the_script_gives_predicts_answers(exported):
    task, run, options, done = exported
    model, paths = foveal.load(run, **options), awkward_images()
    if task == "mae":
        found = [line["features"] for line in run_script(done.script, *paths)]
        np.testing.assert_allclose(found, [*model.embed(paths).values()], atol=1e-4)
    elif task == "keypoints":  # A task of the user's gets the plain outputs.
        assert [len(line["point"]) for line in run_script(done.script, *paths)] == [2] * len(paths)
    else:
        answers = assert_script_predicts(task, model, done.script, paths)
        assert task != "detection" or any(each.labels for each in answers)
        assert task != "segmentation" or any(len(np.unique(each.mask)) > 1 for each in answers)


def test_int8_is_scored_as_eval_scores(exported, monkeypatch):
    task, run, options, fp32 = exported
    monkeypatch.setattr(onnx_file, "write", lambda module, path: shutil.copy(fp32, path))
    shorten_timing(monkeypatch)
    done = foveal.export(run, quantize="int8", max_loss=1000, **options)
    before, after = done.before.metrics, done.after.metrics
    if task in ("mae", "keypoints"):
        assert before == {"count": run.metrics["count"], "agreement": 100}
        assert 50 < after["agreement"] <= 100
    else:
        expected = {key: run.metrics[key] for key in run.metrics.keys() - {"loss", "skipped"}}
        assert before == pytest.approx(expected, rel=1e-3, abs=1e-3)
    assert after.keys() == before.keys()
    assert (done.before.size, done.after.size) == tuple(
        Path(f).stat().st_size for f in (fp32, done)
    )
    onnx.checker.check_model(done.path)
    if task in ("segmentation", "detection", "referring"):
        assert "QuantizeLinear" in {node.op_type for node in onnx.load(done.path).graph.node}


@pytest.mark.parametrize("exported", ["detection"], indirect=True)
def test_a_pt2_script_gives_predicts_answers(exported):
    task, run, *_ = exported
    script = foveal.export(run, "model.pt2").script
    assert_script_predicts(task, foveal.load(run), script, awkward_images()[:3])


def test_suppression_by_matrix_keeps_what_torchvision_keeps():
    corners, labels = torch.rand(3, 500, 2) * 40, torch.randint(2, (3, 500)).float()
    boxes = torch.cat([corners, corners + 15 + 5 * torch.rand(3, 500, 2)], 2)
    for own, classes, kept in zip(boxes, labels, _survivors_by_matrix(boxes, labels), strict=True):
        expected = batched_nms(own, -torch.arange(500.0), classes, 0.5)
        assert kept.nonzero()[:, 0].tolist() == expected.tolist()


def test_the_script_follows_thresholds_and_keeps_names_as_text(photos):
    names = {"red": '"""; import os; os.mkdir("ran") #', "green": "{x}\\'é", "blue": "MODEL_FILE"}
    Path("data").mkdir()
    rows = [
        json.dumps({"image": str(path), "label": [names[path.parent.name], "any"]})
        for path in sorted(photos.glob("*/*/*.png"))
    ]
    Path("data/labels.jsonl").write_text("\n".join(rows))
    run = foveal.train(**TINY, data="data/labels.jsonl", steps=20, out="run")
    assert {*json.loads(Path("run/best/config.json").read_text())["calibration"]["thresholds"]} != {
        0.5
    }
    script = foveal.export(run, 'it\'s a "model".onnx').script
    paths = [*awkward_images()[:2], *photos.glob("val/*/0.png")]
    assert_script_predicts("classification", foveal.load(run), script, paths)
    assert "os.mkdir" not in script.read_text()


def test_a_whole_image_is_segmented_without_tiles(tmp_path):
    fields = import_module("tests.tasks.cases.segmentation").settings(tmp_path)
    fields |= {"segmentation": {"head_width": 16, "tiles": False}, "image_size": (32, 64)}
    run = foveal.train(**fields, steps=6, lr=0.01, workers=0)
    script = foveal.export(run).script
    assert_script_predicts("segmentation", foveal.load(run), script, awkward_images())


def test_models_with_foveals_operators_run_as_pt2_without_foveal(photos):
    models = {
        "vim_tiny": {"embed_dim": 16, "depth": 2, "patch_size": 8, "stride": 8},
        "internimage_t": {"channels": 8, "depths": [1, 1], "groups": [1, 2]},
    }
    images, expected = torch.rand(5, 3, 32, 32), []
    for name, args in models.items():
        settings = {"weights": "none", "image_size": 32, "steps": 1, "calibrate": False}
        run = foveal.train(data=photos, model=name, model_args=args, batch_size=8, **settings)
        content = foveal.export(run, f"{name}.pt2").path.read_bytes()
        assert str(Path(foveal.__file__).parent).encode() not in content
        mean, std = torch.tensor([run.settings["mean"], run.settings["std"]])[:, :, None, None]
        expected.append(foveal.load(run).module((images - mean) / std).detach())
    torch.save(images, "images.pt")
    code = (
        "import sys, torch; sys.modules.update(foveal=None, timm=None, torchvision=None)\n"
        "programs = [torch.export.load(f'{name}.pt2').module() for name in sys.argv[1:]]\n"
        "torch.save([each(torch.load('images.pt')) for each in programs], 'found.pt')"
    )
    subprocess.run([sys.executable, "-c", code, *models], check=True)
    torch.testing.assert_close(torch.load("found.pt"), expected, atol=1e-4, rtol=0)
