"""`foveal distill`, each task's teacher, and unlabelled images."""

import json
import shutil
import tomllib
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from scipy import special
from torch import nn

import foveal
from foveal.config.labels import DistillConfig
from foveal.config.recipe_files import read_recipe
from foveal.data.config import Preprocessing
from foveal.inference.predictor import LoadedModel
from foveal.tasks.detection.models.detector import Detector
from foveal.tasks.detection.teacher import BoxTeacher
from foveal.tasks.regression.scaling import Scaling
from foveal.tasks.regression.teacher import NumberTeacher
from foveal.tasks.segmentation.teacher import MaskTeacher
from foveal.training.distillation.student import student_fields
from tests.models.mock_hub import WRITER, serving_hub
from tests.pretend_gpu import pretend_gpu
from tests.support import (
    TINY,
    TINY_FLAGS,
    StopAt,
    assert_same_run,
    assert_same_weights,
    lines_of,
    summary_of,
    weights_of,
    write_class_folders,
)

METRICS = {"classification": "top1", "regression": "mae", "segmentation": "miou"}
METRICS |= {"detection": "map"}
STUDENT = {"model": "test_resnet", "weights": "none", "image_size": 64, "batch_size": 4}
STUDENT |= {"steps": 4, "workers": 0, "optimizer": "sgd", "lr": 0.01, "log_every": 1}
VIEW = Preprocessing(image_size=8)
TAUGHT = DistillConfig(teacher="t")
OWN = """
from dataclasses import replace

from torch import nn

from foveal.tasks import classification

SPEC = replace(classification.SPEC, name="sorting", model_format=2)


def linear(num_classes, **unused):
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, num_classes))
"""


@pytest.fixture(scope="module", params=METRICS)
def teacher(request, tmp_path_factory):
    """A short run of each task, beside a folder of unlabelled images."""
    root = tmp_path_factory.mktemp(request.param)
    fields = import_module(f"tests.tasks.cases.{request.param}").settings(root)
    if request.param == "detection":  # So that so weak a teacher finds something.
        fields["detection"] |= {"threshold": 0.001}
    write_class_folders(root / "more", {"red": 3, "blue": 2}, seed=7, size=(90, 70))
    return foveal.train(**fields | {"device": "cpu"}, task=request.param, steps=4, out=root / "run")


def distill(teacher, hooks=(), **fields):
    given = STUDENT | {"device": "cpu", "distill.unlabelled": str(teacher.path.parent / "more")}
    return foveal.train(**student_fields(teacher.path, given | fields), hooks=hooks)


def table_in(text):
    return {name: cells for name, *cells in map(str.split, text.splitlines()[1:])}


def test_the_command_ends_with_a_table_of_both_models(teacher, cli):
    flags = [word for k, v in STUDENT.items() for word in (f"--{k.replace('_', '-')}", v)]
    more = teacher.path.parent / "more"
    done = cli("distill", teacher.path, *flags, "--unlabelled", more, "--out", "small")
    assert done.status == 0, done.err
    metric, table = METRICS[teacher.settings["task"]], table_in(done.out)
    assert metric in done.out.splitlines()[0]
    for name, run in (("teacher", teacher.path), ("student", Path("small"))):
        _, score, size, latency = table[name]
        scores = json.loads(cli("eval", run, "--json", "--workers", 0).out)
        assert float(score) == pytest.approx(scores[metric], rel=1e-3, abs=1e-3)
        tensors = load_file(run / "best/model.safetensors").values()
        assert float(size) == pytest.approx(sum(t.nbytes for t in tensors) / 1e6, abs=0.05)
        assert float(latency) > 0
    for line in lines_of("small", "from_teacher"):
        assert line["from_teacher"] > 0
        assert line["loss"] == pytest.approx((line["from_labels"] + line["from_teacher"]) / 2, 1e-4)


def test_a_pushed_student_tells_nothing_of_its_teacher_or_its_images(teacher, cli, monkeypatch):
    student = distill(teacher, out="small", steps=1)
    assert "/more" in read_recipe(student.path / "recipe.toml")["distill.unlabelled"]
    with serving_hub(monkeypatch, Path("hub").absolute(), WRITER) as hub:
        assert cli("push", student.path, "me/model").status == 0
        assert foveal.load("hf:me/model").classes == foveal.load(teacher).classes
    sent, root = b"".join([*hub.files("me/model").values(), *hub.received]), teacher.path.parent
    assert not any(name.encode() in sent for name in (root.name, root.parent.name, "/more"))


def test_a_resumed_student_ends_with_the_same_bits(teacher, cli):
    distill(teacher, out="whole")
    distill(teacher, [StopAt(2)], out="parts")
    assert cli("resume", "parts").status == 0
    assert_same_run("whole", "parts")


def test_a_student_trains_on_a_gpu(teacher):
    with pretend_gpu():
        run = distill(teacher, device="cuda", out="small")
    assert (run.status, summary_of(run)["skipped_steps"]) == ("finished", 0)


@pytest.mark.slow
def test_two_processes_and_their_workers_draw_the_same_unlabelled_images(teacher):
    fields = {"micro_batch": 2, "train_mode": False, "steps": 2}
    one = distill(teacher, **fields, out="one")
    two = distill(teacher, **fields, devices=2, workers=1, out="two")
    assert_same_weights(weights_of(one), weights_of(two), 1e-4)


@pytest.mark.parametrize("label", ["red", "green"])
def test_unlabelled_images_teach_what_no_label_says(label, cli):
    data = write_class_folders(Path("data"), {"red": 10, "green": 10})
    blue = write_class_folders(Path("more"), {"blue": 10}) / "blue"
    shutil.copytree(blue, shutil.copytree(data, Path("all")) / label / "blue")
    foveal.train(**TINY, data="all", steps=60, lr=0.02, out="teacher")
    flags = ["--data", data, "--unlabelled", blue, "--steps", 60, "--lr", 0.02, "--out", "small"]
    assert cli("distill", "teacher", *TINY_FLAGS, *flags).status == 0
    assert {each.label for each in foveal.load("small").predict(blue)} == {label}


@pytest.fixture
def elder(photos):
    return foveal.train(**TINY, data=photos, steps=2, out="elder")


def test_a_student_keeps_the_held_out_images_and_the_columns(photos, cli):
    rows = [f"{path},{path.parent.name},x" for path in sorted(photos.glob("train/*/*"))]
    Path("labels.csv").write_text("\n".join(["image,colour,label", *rows]))
    fields = {"columns": {"label": "colour"}, "val_share": 0.4, "steps": 2}
    foveal.train(**TINY, data="labels.csv", **fields, out="elder")
    assert cli("distill", "elder/best", *TINY_FLAGS, "--steps", 2, "--out", "small").status == 0
    ours, theirs = (read_recipe(Path(run, "recipe.toml")) for run in ("small", "elder"))
    assert (ours["val_share"], ours["columns"]) == (0.4, theirs["columns"])


def test_a_student_sees_images_at_about_its_teachers_size(photos):
    foveal.train(**TINY | {"image_size": (112, 40)}, data=photos, steps=1, fit="squash", out="a")
    fields = student_fields(Path("a"), {})
    assert (fields["image_size"], fields["fit"], fields["budget"]) == ([128, 40], "squash", 10)
    assert "budget" not in student_fields(Path("a"), {"epochs": 3})


@pytest.mark.slow
def test_a_budget_chooses_the_length_and_the_same_command_trains_no_more(elder, cli):
    command = "distill", "elder", *TINY_FLAGS, "--budget", 0.3, "--out", "small"
    first = cli(*command)
    assert first.status == 0, first.err
    weights = weights_of("small")
    assert table_in(cli(*command).out)["student"][:3] == table_in(first.out)["student"][:3]
    assert_same_weights(weights, weights_of("small"))


def test_validation_images_are_never_learnt_from(elder, photos, cli):
    command = "distill", "elder", *TINY_FLAGS, "--steps", 2, "--unlabelled"
    assert "left out of the unlabelled ones: 12" in cli(*command, photos, "--out", "small").err
    assert json.loads(Path("small/data.json").read_text())["unlabelled"]["count"] == 36
    refused = cli(*command, shutil.copytree(photos / "val", "copies"))
    assert (refused.status, "only validation images" in refused.err) == (2, True)


def test_nor_are_test_images(photos, cli):
    photos = shutil.copytree(photos, Path("photos"))
    write_class_folders(photos / "test", {"red": 3, "blue": 2}, seed=11)
    foveal.train(**TINY, data=photos, steps=2, out="elder")
    done = cli("distill", "elder", *TINY_FLAGS, "--steps", 2, "--unlabelled", photos, "--out", "b")
    assert "Test images are left out of the unlabelled ones: 5" in done.err
    assert json.loads(Path("b/data.json").read_text())["unlabelled"]["count"] == 36


def test_a_student_keeps_its_teachers_fold_or_is_warned(photos, caplog):
    foveal.train(**TINY, data=photos / "train", folds=3, fold=2, steps=1, out="a")
    again = student_fields(Path("a"), {"data": str(photos / "val/../train")})
    assert (again["folds"], again["fold"], "too high" in caplog.text) == (3, 2, False)
    assert "fold" not in student_fields(Path("a"), {"val_share": 0.2})
    assert "both models' scores will be too high" in caplog.text


@pytest.mark.parametrize("teacher", ["segmentation"], indirect=True)
def test_a_students_tiles_cover_as_much_of_an_image_as_its_teachers(teacher):
    def tiling(source=teacher.path, **given):
        fields = student_fields(source, STUDENT | {"dry_run": True, "device": "cpu"} | given)
        settings = foveal.train(**fields).settings
        return [settings.get(f"segmentation.{name}") for name in ("tiles", "scale", "shorter_side")]

    scale, copy = (
        teacher.settings["segmentation.scale"],
        shutil.copytree(teacher.path / "best", "a"),
    )
    assert tiling(image_size=32) == [True, scale / 2, None]
    assert tiling(Path(copy), data=teacher.settings["data"]) == [True, scale, None]
    assert tiling(**{"segmentation.shorter_side": 96}) == [True, None, 96]
    assert tiling(**{"segmentation.tiles": False}) == [False, None, None]


def test_a_teacher_may_be_a_model_of_your_own_for_a_task_of_your_own(photos, cli, monkeypatch):
    Path("elders.py").write_text(OWN)
    monkeypatch.syspath_prepend(Path.cwd())
    own = {"model": "elders:linear", "task": "elders:SPEC"}
    foveal.train(**TINY | own, data=photos, steps=2, out="elder")
    command = "distill", "elder", *TINY_FLAGS, "--task", own["task"], "--steps", 2, "--out", "small"
    assert "name it again: --teacher-model elders:linear" in cli(*command).err
    done = cli(*command, "--teacher-model", own["model"])
    assert done.status == 0, done.err
    assert float(table_in(done.out)["teacher"][1]) == pytest.approx(
        summary_of("elder")["metrics"]["top1"], abs=0.01
    )
    assert lines_of("small", "from_teacher")


def test_the_table_survives_a_teacher_with_more_targets_than_its_student(photos, cli):
    rows = [f"{path},{n / 3},{n % 5 / 7}" for n, path in enumerate(photos.glob("train/*/*"))]
    Path("numbers.csv").write_text("\n".join(["image,a,b", *rows]))
    fields = {"data": "numbers.csv", "task": "regression", "columns": {"target": "a,b"}}
    foveal.train(**TINY, **fields, steps=1, out="elder")
    done = cli("distill", "elder", *TINY_FLAGS, "--steps", 1, "--columns", "target=b")
    assert (done.status, "The teacher is not scored" in done.err) == (0, True), done.err
    assert table_in(done.out)["teacher"][1] == "-"


def test_a_broken_unlabelled_image_is_named_and_new_ones_stop_a_resume(elder, cli):
    more = write_class_folders(Path("more"), {"red": 2}, seed=9)
    (broken := more.resolve() / "broken.png").write_bytes(b"no image")
    fields = {"distill": {"teacher": "elder", "unlabelled": more}, "log_every": 1}
    data = elder.settings["data"]
    run = foveal.train(**TINY, **fields, data=data, steps=6, out="small", hooks=[StopAt(3)])
    assert [*summary_of(run)["unreadable"]] == [str(broken)]
    assert lines_of(run, "lr")[-1]["epoch"] == pytest.approx(3 * 8 / 36, abs=0.01)
    broken.unlink()
    assert "unlabelled: 3 -> 2" in cli("resume", "small").err


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["nowhere"], "nowhere does not exist"),
        (["."], "holds no trained model"),
        (["copy"], "Give --data"),
        (["elder", "--out", "elder"], "holds the teacher"),
        (["elder", "--unlabelled", "nowhere"], "nowhere does not exist"),
        (["elder", "--distill.teacher", "copy"], "has no flag --distill.teacher"),
        (["elder", "--task", "regression"], "not 'regression'"),
        (["elder", "--unlabelled", "copy", "--cosub"], "neither cosub"),
    ],
)
def test_what_cannot_work_is_refused(elder, cli, arguments, words):
    shutil.copytree("elder/best", "copy")
    done = cli("distill", *arguments, *TINY_FLAGS)
    assert (done.status, words in done.err) == (2, True), done.err


def answering(output, model=None):
    model = model or nn.Identity()
    model.register_forward_hook(lambda *_: output)
    return model


def test_a_teachers_numbers_come_in_the_students_units_and_order():
    own = Scaling(center=[10, 100], scale=[2, 50], low=[None, 0], high=[None, None])
    model = answering(torch.tensor([[1.0, 1], [-1, -3]]))  # (12, 150) and (8, 0), once clipped.
    loaded = LoadedModel(model, VIEW, classes=("a", "b"), task_args=own.model_dump())
    student = Scaling(center=[50, 4], scale=[25, 4], low=[None] * 2, high=[None] * 2)
    answers = NumberTeacher(loaded, VIEW, ("b", "a"), TAUGHT, student)(torch.zeros(2, 3, 8, 8))
    assert answers.tolist() == [[4, 2], [-2, 1]]


def test_a_teachers_masks_are_compared_pixel_by_pixel():
    ours, theirs = np.random.default_rng(0).normal(size=(2, 2, 3, 4, 4)).astype(np.float32)
    finer = torch.from_numpy(theirs[:, ::-1].repeat(2, 2).repeat(2, 3))
    teacher = MaskTeacher(
        LoadedModel(answering(finer), VIEW, classes=(*"cba",)), VIEW, "abc", TAUGHT
    )
    found = teacher.divergence(torch.from_numpy(ours), teacher(torch.zeros(2, 3, 8, 8)))
    expected = special.rel_entr(special.softmax(theirs, 1), special.softmax(ours, 1)).sum(1).mean()
    assert found == pytest.approx(expected, rel=1e-5)


def test_a_teachers_sure_boxes_become_targets_in_the_students_pixels():
    class Fixed(Detector):
        def forward(self, images):
            rows = [[1, 2, 3, 9, 2, 0.9], [1, 1, 2, 2, 1, 0.8], [1, 1, 2, 2, 0, 0.4]]
            return {"rows": torch.tensor([rows])}

        def select(self, output):
            return output["rows"]

    loaded, student = (
        LoadedModel(Fixed(), VIEW, classes=(*"abc",)),
        Preprocessing(image_size=(16, 32)),
    )
    targets = BoxTeacher(loaded, student, "ca", TAUGHT)(torch.zeros(1, 3, 16, 32))
    assert targets[0, 0].tolist() == [4, 4, 12, 16, 0]
    assert targets[0, 1:, 4].tolist() == [-1, -1]  # A class that the student lacks, and a doubt.


def test_a_student_of_few_photos_keeps_its_first_half_on_a_cpu(elder, cli):
    def frozen(*flags):
        done = cli("distill", "elder", "--dry-run", "--device", "cpu", "--steps", 9, *flags)
        return tomllib.loads(done.out)["freeze"]

    assert frozen("--image-size", 96) == ["conv1", "bn1", "layer1", "layer2"]
    assert frozen("--image-size", 96, "--freeze") == frozen("--image-size", 64) == []


def test_a_teacher_allows_more_and_larger_steps(elder, photos):
    fields = {"data": photos, "model": "test_resnet", "weights": "pretrained", "dry_run": True}
    alone, taught = foveal.train(**fields), foveal.train(**fields, distill={"teacher": "elder"})
    assert [(run.settings["batch_size"], run.settings["lr"]) for run in (alone, taught)] == [
        (32, 1e-3),
        (16, 3e-3),
    ]
