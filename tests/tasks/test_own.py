"""Losses and tasks of the user's own, and inputs that are not square."""

import csv
import json
import re
import sys
from fractions import Fraction
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import foveal
from foveal.config.recipe_files import read_recipe
from foveal.data.config import Preprocessing
from foveal.data.transforms.paired import draw_view
from foveal.inference.export.metadata import resizing_rule
from foveal.registry import BUILTIN
from tests import processes
from tests.support import (
    REPOSITORY,
    TINY,
    TINY_FLAGS,
    StopAt,
    assert_same_run,
    lines_of,
)
from tests.tasks.cases.keypoints import write_points

KEYPOINTS = "examples.keypoints:SPEC"
LEAVES_A_FILE = "from pathlib import Path\nPath('imported').touch()\n"
DOTS = """
from dataclasses import replace

from examples import keypoints
from foveal import plugin


class DotsConfig(plugin.Settings):
    '''Dots.'''

    radius: int = 1
    '''A dot's radius.'''


class DotReader(keypoints.PointReader):
    def detect(self, path):
        if path.name != "points.csv":
            return plugin.Evidence()
        return plugin.Evidence(plugin.Match.CERTAIN, "it lists dots")


SPEC = replace(keypoints.SPEC, name="dots", title="dots", reader=DotReader, config=DotsConfig)
"""
LOSSES = """
import torch
from torch import nn

seen = []


class TwoHeads(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.body, self.head = nn.Conv2d(3, 4, 3), nn.Linear(4, num_classes)

    def forward(self, images):
        features = self.body(images).mean((2, 3))
        return {"logits": self.head(features), "features": features}


def with_decay(output, target):
    seen.append((output, target))
    decay = output["features"].square().mean()
    return {"loss": nn.functional.cross_entropy(output["logits"], target) + decay, "decay": decay}


number = 3
per_sample = lambda output, target: output.sum(1)
unnamed = lambda output, target: {"mine": output.sum()}
plain_float = lambda output, target: 1.0
one_argument = lambda output: output.sum()
detached = lambda output, target: output.sum().detach()
"""


@pytest.fixture
def write_module(monkeypatch):
    """Writes mine.py. Python forgets it, and the folders that led to it, when the test ends."""
    monkeypatch.setattr(sys, "path", [*sys.path])

    def write(text, folder=Path()):
        (folder / "mine.py").write_text(text)

    yield write
    sys.modules.pop("mine", None)


@pytest.fixture
def install(write_module, monkeypatch):
    """Installs a package with this module, as pip would."""

    def install(text, name="dots"):
        (info := Path("site/mine-1.0.dist-info")).mkdir(parents=True)
        (info / "METADATA").write_text("Metadata-Version: 2.1\nName: mine\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(f"[foveal.tasks]\n{name} = mine:SPEC\n")
        write_module(text, info.parent)
        monkeypatch.syspath_prepend(info.parent.resolve())

    return install


@pytest.fixture(scope="module")
def points(tmp_path_factory):
    return write_points(tmp_path_factory.mktemp("own") / "points", 20)


def succeeded(outcome):
    assert outcome.status == 0, outcome.err
    return outcome.out


def refused(outcome):
    assert outcome.status == 2, outcome.err
    return " ".join(outcome.err.split())


def config_of(run):
    return json.loads(Path(run, "best/config.json").read_text())


def forget_the_import():
    del sys.modules["mine"]
    Path("imported").unlink()


def test_a_loss_gets_the_whole_output_and_mixed_targets_and_resumes(write_module, photos):
    write_module(LOSSES)
    fields = {"data": photos, "model": "mine:TwoHeads", "loss": "mine:with_decay", "steps": 4}
    fields |= {"image_size": 12, "batch_size": 8, "device": "cpu", "log_every": 1}
    fields |= {"label_smoothing": 0, "mix": {"mixup": 8}}
    foveal.train(**fields, out="whole")
    output, target = sys.modules["mine"].seen[0]
    assert output.keys() == {"logits", "features"}
    assert ((target > 0.1) & (target < 0.9)).any()
    assert len(lines_of("whole", "decay")) == 4

    foveal.train(**fields, out="resumed", hooks=[StopAt(2)])
    foveal.train(out="resumed")
    assert_same_run("whole", "resumed")


def test_outputs_that_the_builtin_loss_would_drop_are_refused(write_module, photos, cli):
    write_module(LOSSES)
    done = cli("train", "--data", photos, "--model", "mine:TwoHeads", "--steps", 1)
    assert "--loss package.module:function" in refused(done)


def test_the_example_loss_logs_its_terms(photos, cli):
    loss = ("--loss", "examples.own_loss:with_z_loss", "--mix.mixup", 0.2)
    succeeded(cli("train", "--data", photos, *TINY_FLAGS, *loss, "--steps", 2, "--out", "run"))
    line = lines_of("run", "z_loss")[-1]
    assert line["loss"] == pytest.approx(line["cross_entropy"] + 1e-3 * line["z_loss"], abs=1e-4)


def test_a_loss_may_be_a_class(photos):
    fields = TINY | {"data": photos, "steps": 2, "label_smoothing": 0.1}
    run = foveal.train(**fields, loss="torch.nn:CrossEntropyLoss", out="own")
    assert run.metrics == foveal.train(**fields, out="usual").metrics


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("nowhere:loss", "cannot be imported: No module named 'nowhere'"),
        ("mine:absent", "cannot be imported"),
        ("mine.with_decay", "package.module:function"),
        ("mine:number", "is not a function"),
        ("mine:per_sample", "scalar tensor"),
        ("mine:unnamed", 'under "loss"'),
        ("mine:plain_float", "scalar tensor"),
        ("mine:one_argument", "the model's output and the targets"),
        ("mine:detached", "no gradient"),
        ("mine:with_decay --class-weights red=2", "no effect with a loss of your own"),
    ],
)
def test_a_bad_loss_is_refused(write_module, photos, cli, flags, message):
    write_module(LOSSES)
    done = cli("train", "--data", photos, *TINY_FLAGS, "--steps", 1, "--loss", *flags.split())
    assert message in refused(done)


@pytest.mark.slow
def test_a_model_is_used_without_importing_its_loss(write_module, photos, cli):
    write_module(LEAVES_A_FILE + "from examples.own_loss import with_z_loss")
    run = foveal.train(**TINY, data=photos, steps=2, loss="mine:with_z_loss", out="run")
    forget_the_import()
    assert json.loads(succeeded(cli("eval", "run", "--json"))) == pytest.approx(run.metrics)
    for command in (["predict", photos / "val"], ["export"], ["report"]):
        succeeded(cli(command[0], "run", *command[1:]))
    foveal.train(**TINY, data=photos, steps=1, weights="run", out="further")
    assert not Path("imported").exists()


@pytest.mark.parametrize("stored", ["dots", "mine:SPEC"])
def test_a_model_never_imports_its_task(write_module, points, photos, cli, stored):
    write_module(LEAVES_A_FILE + DOTS)
    foveal.train(**TINY, task="mine:SPEC", data=points, steps=1, out="run")
    forget_the_import()
    Path("run/best/config.json").write_text(json.dumps(config_of("run") | {"task": stored}))
    for model in ("run", "run/best"):
        for command in (["eval"], ["predict", points], ["export"], ["throughput"]):
            assert "--task package.module:SPEC" in refused(cli(command[0], model, *command[1:]))
    with pytest.raises(foveal.InputError, match="name it again"):
        foveal.load("run")
    succeeded(cli("report", "run"))
    succeeded(cli("train", "--data", photos, "--model", "run", "--steps", 1, "--out", "further"))
    refused(cli("train", "--data", photos, *TINY_FLAGS, "--distill.teacher", "run"))
    assert not Path("imported").exists()


def test_a_model_refuses_another_task(points, cli):
    foveal.train(**TINY, task=KEYPOINTS, data=points, steps=1, out="run")
    assert "for the task 'keypoints', not 'mae'" in refused(cli("eval", "run", "--task", "mae"))


def test_an_installed_task_is_found_by_its_name_and_by_its_data(install, points, photos, cli):
    install(DOTS)
    for data, task in ((points, "dots"), (photos, "classification")):
        assert json.loads(succeeded(cli("check", data, "--json")))["task"] == task
    train = ("train", "--data", points, *TINY_FLAGS, "--steps", 1)
    found = cli(*train, "--out", "found")
    assert "dots (it lists dots)" in succeeded(found) + found.err
    succeeded(cli(*train, "--task", "dots", "--dots.radius", 3, "--out", "named"))
    for run in ("found", "named"):
        assert (config_of(run)["task"], config_of(run)["format"]) == ("dots", 2)
        assert "distance" in json.loads(succeeded(cli("eval", run, "--json")))
        succeeded(cli("resume", run))

    recipe = read_recipe(Path("named/recipe.toml"))
    assert recipe["dots.radius"] == 3
    assert not [name for name in recipe if name.partition(".")[0] in BUILTIN]


def test_a_broken_installed_task_stops_no_other(install, photos, cli):
    install("raise RuntimeError('broken')", "broken")
    done = cli("check", photos)
    assert "classification" in succeeded(done)
    assert "The installed task 'broken' is skipped" in done.err


@pytest.mark.parametrize(
    ("task", "message"),
    [
        ("clasification", "'classification'"),
        ("astrology", "There is no task 'astrology'"),
        ("nowhere:SPEC", "No module named 'nowhere'"),
        ("examples.keypoints:SPECS", "cannot be imported"),
        ("examples.keypoints:Point", "is not a foveal.plugin.TaskSpec"),
        ("foveal.tasks.mae:SPEC", "Rename its spec"),
    ],
)
def test_an_unknown_task_is_refused(photos, cli, task, message):
    assert message in refused(cli("train", "--data", photos, "--task", task))
    assert message in refused(cli("check", photos, "--task", task))


@pytest.mark.parametrize(
    "flags", ["--mae.mask-ratio 0.5", "--mix.mixup 1", "--loss bce", "--probe linear"]
)
def test_a_task_refuses_the_settings_that_it_would_ignore(points, cli, flags):
    done = cli("train", "--task", KEYPOINTS, "--data", points, *TINY_FLAGS, *flags.split())
    assert re.search("has no effect (in keypoints|unless task is mae)", refused(done))


@pytest.mark.parametrize(
    "images",
    [
        {"image_size": 12},
        pytest.param({"image_size": "12x16", "fit": "pad"}, marks=pytest.mark.slow),
    ],
    ids=["squashed", "padded"],
)
def test_the_example_learns_where_the_points_are(cli, images):
    table = write_points(Path("points"), 160)
    fields = {"model": "small_cnn", "model_args": {"width": 8, "drop_rate": 0}, "device": "cpu"}
    fields |= {"steps": 150, "eval_every": 150, "batch_size": 16, "lr": 0.01, "workers": 0}
    run = foveal.train(
        **fields, **images, task=KEYPOINTS, data=table, augment={"flip": 0.5}, out="run"
    )
    succeeded(cli("predict", "run", table, "--task", KEYPOINTS, "--out", "found.csv"))
    true, found = (
        np.array([(row["x"], row["y"]) for row in csv.DictReader(text.splitlines())], float)
        for text in (table.read_text(), Path("found.csv").read_text())
    )
    by_guessing = np.linalg.norm(true - true.mean(0), axis=1).mean()
    assert np.linalg.norm(true - found, axis=1).mean() < by_guessing / 3
    assert run.metrics["distance"] < 10


def test_the_example_reads_other_columns_and_lists_bad_rows(cli):
    table = write_points(Path("points"), 10)
    lines = table.read_text().splitlines()
    table.write_text("\n".join(["file,u,v", "0.png,left,3", "1.png,nan,3", *lines[3:]]))
    check = ("check", table, "--task", KEYPOINTS, "--json")
    assert "--columns" in refused(cli(*check))
    found = json.loads(succeeded(cli(*check, "--columns", "x=u", "y=v")))
    assert (found["images"], len(found["problems"])) == ({"train": 8}, 2)


def test_the_example_runs_in_loader_processes(points):
    fields = TINY | {"task": KEYPOINTS, "data": points, "steps": 2}
    fields |= {"augment": {"crop": "resized", "flip": 0.5}}
    for workers in (0, 1):
        foveal.train(**fields, workers=workers, out=str(workers))
    assert_same_run("0", "1")


@pytest.mark.slow
def test_a_loss_runs_on_two_processes(write_module, photos):
    write_module(LOSSES)
    own = ("--model", "mine:TwoHeads", "--loss", "mine:with_decay", "--image-size", "8x16")
    flags = ("--data", photos, "--steps", 2, "--device", "cpu", "--devices", 2, "--out", "run")
    succeeded(processes.run("train", *own, *flags))
    assert lines_of("run", "decay")


def test_the_example_is_short_and_needs_only_public_names():
    text = (REPOSITORY / "examples/keypoints.py").read_text()
    assert len(text.splitlines()) < 150
    assert set(re.findall(r"(?:from|import) (foveal\S*)", text)) == {"foveal", "foveal.plugin"}


VIT = {"embed_dim": 8, "depth": 1, "num_heads": 1, "patch_size": 4}
NOT_SQUARE = {
    "small_cnn": TINY["model_args"],
    "vit_tiny_patch16_224": VIT,
    "vim_tiny": {"embed_dim": 16, "depth": 1, "patch_size": 4, "stride": 4},
}


@pytest.mark.parametrize("model", NOT_SQUARE)
def test_a_size_that_is_not_square_trains_evaluates_and_predicts(photos, cli, model):
    fields = TINY | {"model": model, "model_args": NOT_SQUARE[model], "image_size": "8x16"}
    run = foveal.train(**fields, weights="none", data=photos, steps=2, out="run", hooks=[StopAt(1)])
    run = foveal.train(**fields, weights="none", data=photos, steps=2, out="run")
    config = config_of("run")
    assert (config["preprocessing"]["image_size"], config["format"]) == ([8, 16], 2)
    assert json.loads(succeeded(cli("eval", "run", "--json"))) == pytest.approx(run.metrics)
    assert len(succeeded(cli("predict", "run", photos / "val")).splitlines()) == 12
    succeeded(cli("throughput", "run", "--passes", 1, "--batch-size", 2))


@pytest.mark.parametrize(("typed", "size"), [("12", 12), ("12x12", 12), ("8x16", (8, 16))])
def test_a_size_names_the_same_run_however_it_is_given(photos, cli, typed, size):
    run = foveal.train(**TINY | {"image_size": size}, data=photos, steps=1)
    succeeded(cli("train", "--data", photos, *TINY_FLAGS, "--image-size", typed, "--steps", 1))
    succeeded(cli("resume", Path(run), "--image-size", typed))
    assert len([*Path("runs").iterdir()]) == 1
    assert "image_size" in refused(cli("resume", Path(run), "--image-size", "16x8"))


def test_padding_is_stored_in_a_format_that_the_first_release_refuses(photos):
    foveal.train(**TINY, fit="pad", data=photos, steps=1, out="run")
    assert config_of("run")["format"] == 2


@pytest.mark.slow
def test_an_export_that_is_not_square_answers_as_predict_does(photos, cli):
    onnxruntime = pytest.importorskip("onnxruntime")
    sizes = ("--image-size", "8x16", "--fit", "pad")
    succeeded(cli("train", "--data", photos, *TINY_FLAGS, *sizes, "--steps", 2, "--out", "run"))
    succeeded(cli("export", "run"))
    session, path = onnxruntime.InferenceSession("model.onnx"), photos / "val/red/0.png"
    assert session.get_inputs()[0].shape == ["batch", 3, 8, 16]

    with Image.open(path) as image:
        size, window = follow(session.get_modelmeta().custom_metadata_map["resize"], *image.size)
        pixels = np.array(image.resize(size, Image.Resampling.BICUBIC).crop(window), np.float32)
    (logits,) = session.run(None, {"image": pixels.transpose(2, 0, 1)[None] / 255})
    (answer,) = foveal.load("run").predict(path)
    assert torch.tensor(logits).softmax(1).max() == pytest.approx(answer.confidence, abs=1e-4)


def follow(rule, width, height):
    """The resized size and the window in it that someone gets who does as the words say."""
    if found := re.match(r"both sides to (\d+)", rule):
        size = (int(found[1]),) * 2
    elif found := re.match(r"the height to (\d+) and the width to (\d+)", rule):
        size = int(found[2]), int(found[1])
    elif found := re.match(r"the shorter side to (\d+) .* floor\(\1 \* longer / shorter\)", rule):
        size = tuple(int(found[1]) * side // min(width, height) for side in (width, height))
    else:
        found = re.match(r"both sides times (max|min)\((\d+) / width, (\d+) / height\), r", rule)
        choose = {"max": max, "min": min}[found[1]]
        scale = choose(Fraction(int(found[2]), width), Fraction(int(found[3]), height))
        size = int(width * scale), int(height * scale)
    across, down = map(int, re.search(r"then crop (\d+) x (\d+)", rule).groups())
    left, top = round((size[0] - across) / 2), round((size[1] - down) / 2)
    return size, (left, top, left + across, top + down)


@pytest.mark.parametrize("fit", ["center", "squash", "pad"])
def test_the_exported_resize_rule_is_the_one_that_evaluation_follows(fit):
    for image_size, crop_ratio in product((24, (16, 40), (40, 16)), (0.875, 1, 1.2)):
        preprocessing = Preprocessing(image_size=image_size, crop_ratio=crop_ratio, fit=fit)
        for size in ((50, 50), (333, 100), (49, 98), (17, 23)):
            view = draw_view(size, preprocessing)
            resized, window = follow(resizing_rule(preprocessing), *size)
            assert (resized, window[:2]) == (view.resized, view.corner)
            assert tuple(np.subtract(window[2:], window[:2])) == view.output


@pytest.mark.parametrize("task", ["mae", "referring"])
def test_tasks_that_see_squares_refuse_other_sizes(cli, task):
    done = cli("train", "--task", task, "--image-size", "32x64")
    assert "image_size must be one number" in refused(done)


def test_scales_keep_the_aspect_of_a_size_that_is_not_square(photos):
    shapes = set()

    class Watch(foveal.Hook):
        def on_start(self, progress):
            progress.model.register_forward_pre_hook(self.note)

        def note(self, model, inputs):
            shapes.update([tuple(inputs[0].shape[2:])] * model.training)

    fields = TINY | {"image_size": "8x16", "augment": {"scales": [6, 12]}, "workers": 0}
    foveal.train(**fields, data=photos, steps=8, out="run", hooks=[Watch()])
    assert shapes == {(6, 12), (12, 24)}


def test_scales_that_a_model_cannot_take_are_refused_at_their_real_shape(photos):
    fields = TINY | {"model": "vit_tiny_patch16_224", "model_args": VIT, "weights": "none"}
    fields |= {"data": photos, "image_size": "8x16", "dry_run": True}
    assert foveal.train(**fields, augment={"scales": [8]}).status == "planned"
    with pytest.raises(foveal.InputError, match=r"cannot take images of \(12, 24\)"):
        foveal.train(**fields, augment={"scales": [8, 12]})


@pytest.mark.parametrize("size", ["0", "8x", "8x0", "8x8x3"])
def test_a_bad_size_is_refused_with_an_example(cli, size):
    assert "as in 224 or 192x256" in refused(cli("train", "--image-size", size))


def test_few_files_outside_the_tasks_name_one():
    source, name = REPOSITORY / "src/foveal", re.compile(f"[\"']({'|'.join(BUILTIN)})[\"']")
    files = [path.relative_to(source) for path in source.rglob("*.py")]
    shared = [file for file in files if file.parts[0] not in ("tasks", "migration")]
    naming = [str(file) for file in shared if name.search((source / file).read_text())]
    assert len(naming) <= 3, naming
