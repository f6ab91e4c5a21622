import csv
import json
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import foveal
from tests.support import TINY, TINY_FLAGS, StopAt, assert_same_run, summary_of, write_class_folders


def rows_of(path):
    with Path(path).open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.slow
def test_no_arguments_train_the_digits(cli):
    done = cli("train")
    (run,) = Path("runs").iterdir()
    assert (done.status, done.out) == (0, "")
    assert summary_of(run)["metrics"]["top1"] >= 98
    assert f"model   {run / 'best'}" in done.err
    assert "\x1b" not in done.err


def test_summary_eval_and_predict_agree_exactly(cli, photos):
    cli("train", "--data", photos, *TINY_FLAGS, "--steps", 4, "--out", "run")
    metrics = summary_of("run")["metrics"]
    assert 0 < metrics["top1"] < 100
    assert metrics.keys() == {"count", "skipped", "loss", "top1"}
    shutil.copytree("run/best", "alone")
    assert json.loads(cli("eval", "alone", "--data", photos, "--json").out) == metrics
    assert json.loads(cli("eval", "run", "--json").out) == metrics
    assert foveal.load("run").evaluate(photos) == metrics

    cli("predict", "run", photos / "val", "--out", "labels.csv")
    rows = rows_of("labels.csv")
    assert list(rows[0]) == ["path", "label", "confidence", "error"]
    right = sum(Path(row["path"]).parent.name == row["label"] for row in rows)
    assert 100 * right / len(rows) == metrics["top1"]
    (first,) = foveal.load("run").predict([rows[0]["path"]])
    assert (first.label, first.confidence) == (
        rows[0]["label"],
        pytest.approx(float(rows[0]["confidence"])),
    )


def test_eval_takes_the_split_given_else_every_sample(cli, photos):
    foveal.train(**TINY, data=photos / "train", steps=1, out="run")

    def count(*flags):
        return json.loads(cli("eval", "run", "--json", *flags).out)["count"]

    assert count() == summary_of("run")["metrics"]["count"] == 6
    assert count("--data", photos / "train") == count("--data", photos, "--split", "train") == 36
    assert (count("--split", "val"), count("--split", "train")) == (6, 30)
    assert cli("eval", "run", "--data", photos, "--split", "test").status == 2


def test_a_runs_held_out_share_is_not_cut_again_from_other_data(cli, tmp_path):
    data = write_class_folders(tmp_path / "growing", {"a": 5, "b": 5})
    foveal.train(**TINY, data=data, steps=1, out="run")
    write_class_folders(data, {"a": 9})
    done = cli("eval", "run")
    assert (done.status, "has changed" in done.err) == (2, True)


def test_a_test_split_never_validates(cli, tmp_path):
    write_class_folders(tmp_path / "data", dict.fromkeys(["train/a", "train/b", "test/a"], 5))
    assert "held out" in cli("train", "--data", "data", "--dry-run").err
    assert cli("train", "--data", "data", "--val-data", "data").status == 2


def test_a_model_that_gives_nan_is_not_called_best(cli, photos):
    done = cli("train", "--data", photos, *TINY_FLAGS, "--steps", 1, "--lr", 1e30, "--out", "run")
    assert (done.status, Path("run/best").exists()) == (1, False)
    assert {p.error for p in foveal.load("run").predict(photos / "val")} == {"the model gives NaN"}


def test_a_run_that_fails_at_once_does_not_block_the_corrected_command(cli, photos):
    flags = ["train", "--data", photos, "--steps", 1, "--image-size", 4, "--out", "run"]
    done = cli(*flags, "--batch-size", 1)
    assert (done.status, "BatchNorm" in done.err) == (2, True)
    assert cli(*flags, "--batch-size", 4).status == 0


def test_a_model_name_with_weights_scores_like_its_folder(cli, photos):
    foveal.train(**TINY, data=photos, steps=4, out="run")
    beside_its_config = cli("eval", "run/best/model.safetensors", "--data", photos, "--json")
    assert json.loads(beside_its_config.out) == summary_of("run")["metrics"]
    Path("run/best/config.json").unlink()
    flags = ["--model-args", "width=4", "depth=2", "--image-size", 12, "--crop-ratio", 1]
    done = cli(
        "eval",
        "small_cnn",
        "--weights",
        "run/best/model.safetensors",
        *flags,
        "--data",
        photos,
        "--json",
    )
    assert json.loads(done.out) == summary_of("run")["metrics"]


def test_a_bad_file_gets_an_error_and_not_its_neighbours_answer(cli, photos):
    foveal.train(**TINY, data=photos, steps=4, out="run")
    shutil.copytree(photos / "val", "val")
    before = foveal.load("run").predict("val")
    Path("val/green/1.png").write_bytes(b"")
    after = foveal.load("run").predict("val")
    assert [new.path for old, new in zip(before, after, strict=True) if old != new] == [
        "val/green/1.png"
    ]
    assert [(p.label, p.confidence) for p in after if p.error] == [(None, None)]
    scores = json.loads(cli("eval", "run", "--data", "val", "--json").out)
    assert (scores["count"], scores["skipped"]) == (11, 1)


def test_names_stay_text(cli, tmp_path):
    data = write_class_folders(tmp_path / "odd", {"=1+1": 4, "@[bold]\x1b[31m": 4})
    (data / "[red]empty\x1b[2J").mkdir()
    done = cli("train", "--data", data, *TINY_FLAGS, "--steps", 1, "--out", "run")
    assert "[red]empty\\x1b[2J" in done.err
    assert "\x1b" not in cli("predict", "run", data).out
    cli("predict", "run", data, "--out", "labels.csv")
    assert all(row["label"].startswith("'") for row in rows_of("labels.csv"))


def test_resume_and_the_stored_recipe_both_repeat_the_run(cli, photos):
    foveal.train(**TINY, data=photos, steps=9, out="first", hooks=[StopAt(4)])
    assert cli("resume", "first").status == 0
    assert cli("train", "first/recipe.toml", "--out", "second").status == 0
    assert_same_run("first", "second")
    assert Path("first/recipe.toml").read_text() == Path("second/recipe.toml").read_text()


def test_a_flag_beats_the_recipe_and_leaves_the_rest(cli, photos):
    Path("mine.toml").write_text(
        "epochs = 3\nlr = 0.5\nseed = 7\n[augment]\nflip = 0.25\nshift = 3\n"
    )
    flags = ["--data", photos, "--steps", 2, "--seed", 0, "--augment.shift", 1, "--dry-run"]
    plan = tomllib.loads(cli("train", "mine.toml", *flags).out)
    assert (plan["steps"], plan["lr"], plan["seed"], "epochs" in plan) == (2, 0.5, 0, False)
    assert (plan["augment"]["flip"], plan["augment"]["shift"]) == (0.25, 1)
    assert not Path("runs").exists()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_recipe_reads_however_it_was_saved(cli, photos, encoding):
    Path("mine.toml").write_text("# café\nlr = 0.5\n", encoding=encoding, newline="\r\n")
    assert tomllib.loads(cli("train", "mine.toml", "--data", photos, "--dry-run").out)["lr"] == 0.5


def test_every_preset_is_listed_and_printed_as_a_recipe(cli):
    names = [line.split()[0] for line in cli("recipes").out.splitlines()]
    assert "digits" in names
    for name in names:
        assert foveal.Recipe(**tomllib.loads(cli("recipes", name).out)).model


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--data", "nowhere"], "does not exist"),
        (["--data", "."], "holds no images"),
        (["--model", "resnet81"], "Did you mean 'resnet18'"),
        (["--model", "resnet18.nonsense"], "timm has no weights"),
        (["--model", "nothing.here:factory"], "cannot be imported"),
        (["--model", "vit_tiny_patch16_224", "--weights", "none", "--image-size", 4], "4 pixels"),
        (["--model-args", "widht=3"], "widht"),
        (["--weights", "lost.pth"], "do not exist"),
        (["--model", "small_cnn", "--weights", "pretrained"], "no pretrained weights"),
        (["--optimizer", "adamww"], "Did you mean 'adamw'"),
        (["--epochz", 3], "--epochs"),
        (["--lr", 0], "greater than 0"),
        (["--lr", "nan"], "finite"),
        (["--epochs", 1, "--steps", 1], "exclude each other"),
        (["--batch-size", 8, "--micro-batch", 3], "Use 2"),
        (["--device", "cuda:99"], "no cuda:99"),
        (["--augment.crop", "none", "--augment.shift", 2], "no effect"),
        (["--model-args", "width=-1"], "cannot be built"),
        (["--crop-ratio", 100], "crop_ratio"),
        (["--loss", "bce", "--label-smoothing", 0.1], "every class"),
        (["--cosub", "--model-args", "filters=9"], "two passes"),
        (["--class-weights", "rde=2"], "Did you mean 'red'"),
        (["--mix.mixup", 1, "--micro-batch", 1], "in pairs"),
        (["--augment.policy", "rand-mm"], "no policy"),
        (["--augment.policy", "trivial"], "no policy"),
        (["--distill.alpha", 0.3], "without a teacher"),
        (["--distill.teacher", "runs/none"], "The teacher"),
        (["--freeze", "stage.0"], "Did you mean 'stages.0'"),
        (["--attention-only"], "no module named attn"),
        (["--optimizer", "sgd", "--amsgrad"], "no effect"),
        (["--optimizer", "adahessian", "--compile"], "second derivatives"),
        (["--schedule.floor", 1], "above the peak"),
        (["--val-share", 0.5], "no effect"),
        (["digitz"], "Did you mean 'digits'"),
    ],
)
def test_bad_input_exits_2_with_its_cause_and_leaves_nothing(cli, photos, flags, cause):
    done = cli("train", *([] if "--data" in flags else ["--data", photos]), *flags)
    assert done.status == 2
    assert cause in done.err
    assert not list(Path().iterdir())


@pytest.mark.slow
def test_a_hub_that_cannot_be_reached_exits_2(photos, tmp_path):
    done = subprocess.run(
        [sys.executable, "-m", "foveal", "train", "--data", photos, "--model", "resnet18"],
        env=os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "empty")},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 2
    assert "--weights none" in done.stderr
    assert "Traceback" not in done.stderr
    assert not Path("runs").exists()


def test_the_same_image_size_flag_continues_a_run(cli, photos):
    for _ in range(2):
        done = cli("train", *TINY_FLAGS, "--data", photos, "--steps", 2, "--out", "run")
        assert done.status == 0, done.err
