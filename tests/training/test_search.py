"""With no method named, several are tried, and the winner is an ordinary run."""

import json
import os
import pickle
import re
import shutil
import signal
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

import foveal
from foveal.data.reader import open_reader
from foveal.engine.loop import Loop
from foveal.errors import InputError
from foveal.models.fused_probe import FusedProbe
from foveal.registry import get_spec
from foveal.training.search import measuring, pooled, trials
from foveal.training.search.measuring import Speed
from tests.pretend_gpu import pretend_gpu
from tests.support import (
    TINY,
    StopAt,
    assert_same_run,
    assert_same_weights,
    summary_of,
    weights_of,
    write_class_folders,
    write_default_backbone,
)

CPU = {"device": "cpu", "precision": "fp32"}
TINY_MAE = CPU | {"task": "mae", "image_size": 16, "batch_size": 8}
TINY_MAE |= {"model_args": {"patch_size": 4, "depth": 1, "decoder_depth": 1}}


@pytest.fixture(autouse=True)
def _tiny(monkeypatch):
    write_default_backbone()
    monkeypatch.setattr(pooled, "SIZES", (28, 42, 56))
    monkeypatch.setattr(pooled, "BACKBONES", pooled.BACKBONES[:1])
    monkeypatch.setitem(pooled._LARGEST_UNASKED, "cpu", 42)


def write_noisy(root, size, splits=("train", "val")):
    """Two colours, with some labels wrong, so that no method is perfect."""
    for seed, split in enumerate(splits):
        folder = write_class_folders(Path(root, split), {"red": 8, "blue": 8}, seed, (size, size))
        for source, target in (("red", "blue"), ("blue", "red")):
            (folder / source / f"{seed}.png").rename(folder / target / "wrong.png")
    return root


def record_of(run):
    return json.loads(Path(run, "search.json").read_text())


def names_in(run):
    return [trial["name"] for trial in record_of(run)["trials"]]


def test_the_winner_is_an_ordinary_run_that_its_recipe_repeats(cli):
    write_noisy("data", 16, ("train", "val", "test"))
    outcome = cli("train", "--data", "data", "--device", "cpu", "--out", "run")
    assert outcome.status == 0, outcome.err
    record = record_of("run")
    assert [name.split("-")[0] for name in names_in("run")][:2] == ["scratch", "dinov2"]
    assert summary_of("run")["metrics"]["top1"] == max(each["score"] for each in record["trials"])
    assert not Path("run/trials").exists()

    tested = json.loads(cli("eval", "run", "--split", "test", "--json").out)
    assert summary_of("run")["test_metrics"] == tested
    for text in (outcome.err, Path("run/report.html").read_text()):
        expected = [each["title"] for each in record["trials"]]
        expected += ["the side network", "a little high", "16 test samples"]
        assert [words for words in expected if words not in text] == []

    again = cli("train", "--data", "data", "--device", "cpu", "--out", "run")
    assert "already finished" in again.err
    foveal.train("run/recipe.toml", out="repeated")
    assert not Path("repeated/search.json").exists()
    assert_same_run("run", "repeated")

    assert cli("resume", "run", "--extend", "--epochs", 31).status == 0
    assert "test samples" not in Path("run/report.html").read_text()


def test_a_perfect_score_ends_the_search(photos):
    assert foveal.train(data=photos, **CPU, budget=60, out="run").metrics["top1"] == 100
    assert [trial["score"] for trial in record_of("run")["trials"]].count(100) == 1


@pytest.mark.parametrize(
    ("short", "probe", "goes_on"),
    [(94, 98, True), (90, 98, False), (62, 80, True), (55, 80, False)],
)
def test_a_short_run_goes_on_only_if_it_may_catch_up(monkeypatch, short, probe, goes_on):
    def run_and_score(self, name, fields, hooks):
        done = run(self, name, fields, hooks)
        done.metrics["top1"] = short if name == "scratch-short" else probe
        return done

    run = trials.Trials.run
    monkeypatch.setattr(trials.Trials, "run", run_and_score)
    foveal.train(data=write_noisy("data", 16), **CPU, out="run")
    assert ("scratch" in names_in("run")) == goes_on


@pytest.mark.parametrize("method", [{"epochs": 1}, {"lr": 0.01}, {"hooks": [StopAt(1)]}])
def test_a_named_method_or_a_hook_makes_one_run(photos, method):
    foveal.train(data=photos, **CPU, **method, out="run")
    assert not Path("run/search.json").exists()


@pytest.mark.parametrize(
    ("size", "flags", "line"),
    [
        (70, "--balance loss --image-size 28", "none, because of --balance, --image-size:"),
        (70, "--track.tensorboard", "none, because of --track.tensorboard:"),
        (70, "--no-nesterov --optimizer sgd --budget 5", "because of --no-nesterov, --optimizer."),
        (70, "--model small_cnn --epochs 1", None),
        (8, "--epochs 1", None),  # Too small for a search.
    ],
)
def test_the_plan_names_the_flags_that_turn_the_search_off(cli, size, flags, line):
    done = cli("train", "--data", write_noisy("data", size), *flags.split(), "--dry-run")
    assert done.status == 0, done.err
    assert line in " ".join(done.err.split()) if line else "\nsearch " not in done.err, done.err


def test_small_images_train_without_a_backbone_to_download(monkeypatch, capsys):
    def offline(model):
        raise InputError("The hub cannot be reached.")

    monkeypatch.setattr(measuring, "pretrained_backbone", offline)
    assert foveal.train(data=write_noisy("data", 16), **CPU, out="run").status == "finished"
    assert "No pretrained model is tried" in capsys.readouterr().err
    with pytest.raises(InputError, match="hub"):
        foveal.train(data=write_noisy("large", 70), **CPU, out="refused")
    assert not Path("refused/search.json").exists()


class Killed(BaseException):
    pass


@pytest.mark.slow
def test_a_kill_at_any_write_resumes_to_the_same_bits(monkeypatch, cli):
    monkeypatch.setattr("foveal.training.pooled_defaults.fused_epochs", lambda _: 2)
    fields = CPU | {"data": write_noisy("data", 70)}
    renames, replace = [0, None], Path.replace

    def dying(self, target):
        if "run" in Path(target).absolute().relative_to(Path.cwd()).parts[:1]:
            renames[0] += 1
            if renames[1] is not None and renames[0] >= renames[1]:
                raise Killed
        return replace(self, target)

    monkeypatch.setattr(Path, "replace", dying)
    monkeypatch.setattr("threading.excepthook", lambda _: None)
    foveal.train(**fields, out="run")
    shutil.move("run", "whole")
    for last in range(2, renames[0] + 1, 3):
        renames[:] = 0, last
        with pytest.raises((Killed, foveal.RunError)):
            foveal.train(**fields, out="run")
        renames[1] = None
        outcome = cli("resume", "run")
        assert outcome.status == 0, outcome.err
        assert_same_run("whole", "run")
        assert (summary_of("run")["status"], record_of("run")["is_finished"]) == ("finished", True)
        shutil.rmtree("run")


def test_a_signal_stops_the_search_with_the_best_model_so_far(monkeypatch, cli):
    fields = CPU | {"data": write_noisy("data", 16)}
    foveal.train(**fields, out="whole")
    use = FusedProbe.use
    with monkeypatch.context() as patch:
        patch.setattr(FusedProbe, "use", lambda *a: (use(*a), os.kill(os.getpid(), signal.SIGTERM)))
        with pytest.raises(SystemExit) as stop:
            foveal.train(**fields, out="run", save_minutes=0)
    assert stop.value.code == 128 + signal.SIGTERM
    assert summary_of("run")["status"] == "stopped"
    assert cli("predict", "run", "data/val/red").status == 0
    assert "another --out" in cli("resume", "run", "--seed", 1).err
    assert cli("resume", "run").status == 0
    assert_same_run("whole", "run")


@pytest.mark.parametrize("kind", ["numbers", "several labels"])
def test_other_pooled_tasks_search_too(kind):
    rng, rows = np.random.default_rng(0), ["image,label"]
    Path("data").mkdir()
    for number, colour in enumerate(rng.integers(256, size=(60, 3))):
        Image.new("RGB", (70, 70), tuple(colour.tolist())).save(f"data/{number}.png")
        tags = ";".join(["any", *(name for name, v in zip("rgb", colour, strict=True) if v > 127)])
        rows.append(f"{number}.png,{colour[0] / 2.55 if kind == 'numbers' else tags}")
    Path("data/labels.csv").write_text("\n".join(rows))
    metrics = foveal.train(data="data", **CPU, out="run").metrics
    assert metrics["mae"] < 12 if kind == "numbers" else metrics["map"] > 90
    assert len(record_of("run")["trials"][0]["variants"]) == 3


def test_flips_are_unsafe_where_they_change_the_label(photos):
    for split in ("train", "val"):
        for number in range(16):
            pixels = np.random.default_rng(number).integers(60, size=(16, 16), dtype=np.uint8)
            pixels[:, :4] = 255
            for name, image in (("left", pixels), ("right", pixels[:, ::-1])):
                Path("sides", split, name).mkdir(parents=True, exist_ok=True)
                Image.fromarray(image).save(f"sides/{split}/{name}/{number}.png")
    found = []
    for data in ("sides", photos):
        run = foveal.train(**TINY, data=data, epochs=15, out=f"run{len(found)}")
        assert run.metrics["top1"] == 100
        reader = open_reader(spec := get_spec("classification"), {})
        val = reader.splits(str(data))["val"]
        found.append(measuring.are_flips_safe(run.path, val, spec.metrics[0], torch.device("cpu")))
    assert found == [False, True]


@pytest.fixture
def pretend_clock(monkeypatch):
    """Time passes only with training steps, at a second each."""
    steps = [0]

    def counting(self, step=Loop._step):
        steps[0] += 1
        step(self)

    monkeypatch.setattr(Loop, "_step", counting)
    clock = SimpleNamespace(monotonic=lambda: steps[0], perf_counter=lambda: steps[0])
    for module in (trials, measuring, import_module("foveal.training.train")):
        monkeypatch.setattr(module, "time", clock)
    monkeypatch.setattr(measuring.Pilots, "speed", lambda *_: Speed(0.05, 0.05, 0.05, 1000))
    return steps


def test_a_budget_climbs_the_ladder_and_is_never_worse_than_a_rung(pretend_clock, monkeypatch):
    monkeypatch.setattr(measuring.Pilots, "error", lambda _, model, size: 1 / size)
    run = foveal.train(data=write_noisy("data", 70), **CPU, budget=2, out="run")
    first, larger, views, tuned = record_of("run")["trials"]
    assert (first["fields"]["image_size"], larger["fields"]["image_size"]) == (42, 56)
    assert views["fields"]["views"] > 1
    assert tuned["fields"]["unfreeze"]
    assert run.metrics["top1"] == max(each["score"] for each in (first, larger, views, tuned))
    assert 0.6 * 120 < pretend_clock[0] <= 120
    foveal.train("run/recipe.toml", out="repeated")
    assert_same_weights(weights_of("run"), weights_of("repeated"))
    assert foveal.train(data="data", **CPU, budget=2, out="run").metrics == run.metrics
    with pytest.raises(InputError, match="without this budget"):
        foveal.train(data="data", **CPU, budget=3, out="run")


@pytest.mark.parametrize("task", ["classification", "mae"])
def test_a_budget_sets_the_length_of_a_named_model_and_a_resume_keeps_it(
    photos, pretend_clock, task
):
    fields = (TINY if task == "classification" else TINY_MAE) | {"data": photos, "budget": 1}
    stopped = foveal.train(**fields, out="run", hooks=[StopAt(3)])
    assert (stopped.status, stopped.path) == ("stopped", Path("run"))
    pretend_clock[0] += 1000
    run = foveal.train(**fields, out="run")
    assert 25 < run.steps == stopped.settings["steps"] < 50
    assert "budget" not in Path("run/recipe.toml").read_text()


@pytest.mark.parametrize(("method", "size"), [(TINY, 70), (CPU, 70), (CPU, 16)])
def test_a_budget_that_is_too_small_names_one_that_works(pretend_clock, method, size):
    fields = method | {"data": write_noisy("data", size), "out": "run"}
    with pytest.raises(InputError, match="too small") as refusal:
        foveal.train(**fields, budget=0.05)
    least = float(re.search(r"--budget ([\d.]+\d|\d)", str(refusal.value))[1])
    assert least < 1
    assert str(pickle.loads(pickle.dumps(refusal.value))) == str(refusal.value)  # Between ranks.
    assert foveal.train(**fields, budget=least).status == "finished"


def test_a_later_trial_that_fails_leaves_the_leader(pretend_clock, monkeypatch, capsys):
    def diverge(_):
        raise foveal.RunError("The loss is not finite.")

    monkeypatch.setattr(FusedProbe, "unfreeze", diverge)
    run = foveal.train(data=write_noisy("data", 70), **CPU, budget=2, out="run")
    assert (run.status, run.settings["probe"]) == ("finished", "fused")
    assert "That trial failed" in capsys.readouterr().err


def test_a_budget_and_a_length_exclude_each_other(photos):
    with pytest.raises(InputError, match="budget and epochs"):
        foveal.train(data=photos, budget=1, epochs=1)
    preset = foveal.Recipe(**TINY, data=photos, epochs=1)
    assert foveal.train(preset, budget=1, dry_run=True).status == "planned"


def test_a_dry_run_names_the_search_and_writes_nothing(cli):
    outcome = cli("train", "--data", write_noisy("data", 70), "--budget", 5, "--dry-run")
    assert "more views" in " ".join(outcome.err.split())
    assert not Path("runs").exists()


@pytest.mark.slow
def test_two_processes_search_under_a_real_clock():
    fields = CPU | {"data": write_noisy("data", 70), "devices": 2, "budget": 0.8}
    Path("facebook/dinov2-base").symlink_to("dinov2-small")
    Path("facebook/dinov2-large").symlink_to("dinov2-small")
    run = foveal.train(**fields, out="run")
    assert run.metrics["top1"] == max(each["score"] for each in record_of("run")["trials"])


def stop_in_the_first_pilot(monkeypatch, **fields):
    def dying(model):
        raise Killed

    with monkeypatch.context() as patch:
        patch.setattr(measuring, "pretrained_backbone", dying)
        with pytest.raises(Killed):
            foveal.train(**CPU, **fields)


def test_flags_that_an_unfinished_search_cannot_take_leave_it_intact(monkeypatch, cli):
    stop_in_the_first_pilot(monkeypatch, data=write_noisy("data", 70), out="run")
    before = record_of("run")
    assert "resume run first" in cli("resume", "run", "--extend", "--epochs", 3).err
    assert "middle of a search" in cli("resume", "run", "--micro-batch", 4).err
    assert record_of("run") == before


def test_a_search_without_a_model_yet_keeps_its_default_folder(monkeypatch):
    for data in (write_noisy("a/data", 70), write_noisy("b/data", 72), "a/data"):
        stop_in_the_first_pilot(monkeypatch, data=data)
    assert len([*Path("runs").iterdir()]) == 2


def test_a_signal_in_the_last_step_of_a_trial_stops_the_search(monkeypatch, cli):
    validate = Loop._validate

    def signalling(self, evaluator):
        validate(self, evaluator)
        if self.is_finished:
            signal.raise_signal(signal.SIGTERM)

    with monkeypatch.context() as patch:
        patch.setattr(Loop, "_validate", signalling)
        with pytest.raises(SystemExit):
            foveal.train(**CPU, data=write_noisy("data", 70), out="run")
    assert summary_of("run")["status"] == "stopped"
    assert cli("resume", "run").status == 0
    assert summary_of("run")["status"] == "finished"


def test_a_budget_leaves_time_for_the_test_split(pretend_clock):
    fields, steps = TINY | {"data": write_noisy("data", 16), "budget": 1}, []
    steps.append(foveal.train(**fields, out="without").steps)
    write_class_folders(Path("data/test"), {"red": 80, "blue": 80}, 5)
    steps.append(foveal.train(**fields, out="with").steps)
    assert steps[1] < steps[0]


def test_a_search_climbs_to_fine_tuning_on_a_pretend_gpu(pretend_clock, monkeypatch):
    monkeypatch.setitem(pooled._LARGEST_UNASKED, "cuda", 42)
    with pretend_gpu(autocast=False):
        foveal.train(data=write_noisy("data", 70), budget=1.2, workers=0, out="run")
    assert names_in("run")[-1] == "tuned"


def test_a_size_that_runs_out_of_memory_is_passed_over(pretend_clock, monkeypatch):
    def speed(_, model, size):
        if size > 42:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return Speed(0.05, 0.05, 0.05, 1000)

    monkeypatch.setattr(measuring.Pilots, "speed", speed)
    monkeypatch.setattr(measuring.Pilots, "error", lambda _, model, size: 1 / size)
    run = foveal.train(data=write_noisy("data", 70), **CPU, budget=1, out="run")
    assert (run.status, run.settings["image_size"]) == ("finished", 42)
