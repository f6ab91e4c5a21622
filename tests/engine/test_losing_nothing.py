"""A run overwrites and deletes only its own, and damage is never passed over."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import foveal
from tests.support import (
    TINY,
    StopAt,
    assert_same_run,
    assert_same_weights,
    fit,
    lines_of,
    mlp,
    points,
    summary_of,
    weights_of,
)


class At(foveal.Hook):
    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_step(self, progress):
        if progress.step == self.step:
            self.action()


def contents(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in files}


@pytest.mark.parametrize("step", [2, 4, 11])
def test_a_run_whose_folder_is_replaced_stops_and_leaves_the_newcomer_alone(step):
    def replace():
        shutil.rmtree("out")
        fit(mlp(nn.LayerNorm(16)), val=points(4), save_every=2, out="out")
        newcomer.update(contents("out"))

    newcomer = {}
    with pytest.raises(foveal.RunError, match="deleted or moved"):
        fit(mlp(), val=points(4), eval_every=4, out="out", hooks=[At(step, replace)])
    assert contents("out") == newcomer


def test_pruning_spares_what_the_user_put_into_a_checkpoint():
    fit(mlp(), save_every=2, out="run", hooks=[StopAt(4)])
    Path("run/checkpoints/step-00000002/notes.txt").write_text("mine")
    Path("run/checkpoints/step-00000004").rename("elsewhere")
    Path("run/checkpoints/step-00000004").symlink_to(Path("elsewhere").absolute())
    linked = contents("elsewhere")
    fit(mlp(), save_every=2, out="run")
    assert [path.name for path in Path("run").glob("checkpoints/old-*2/*")] == ["notes.txt"]
    assert contents("elsewhere") == linked


def test_resuming_a_finished_run_writes_nothing_unless_a_model_is_damaged(photos, cli):
    foveal.train(**TINY, data=photos, steps=4, out="run")
    before = contents("run")
    assert cli("resume", "run").status == 0
    assert contents("run") == before

    path = Path("run/best/model.safetensors")
    content = path.read_bytes()
    path.write_bytes(content[:-200] + bytes(200))
    done = cli("eval", "run")
    assert (done.status, "checksum" in done.err) == (2, True)
    assert cli("resume", "run").status == 0
    assert path.read_bytes() == content


def test_the_last_weights_never_stand_in_for_the_best_unannounced(photos, cli):
    foveal.train(**TINY, data=photos, steps=4, out="run")
    Path("run/best/config.json").unlink()
    assert "last weights of run, not the best: config.json is missing" in cli("eval", "run").err


def test_nan_weights_are_not_scored(photos, cli):
    foveal.train(**TINY, data=photos, steps=1, out="run")
    path = Path("run/best/model.safetensors")
    save_file(load_file(path) | {"head.bias": torch.full([3], torch.nan)}, path)
    done = cli("eval", "run", "--json")
    assert (done.status, done.out, "NaN in head.bias" in done.err) == (1, "", True)


@pytest.mark.parametrize("name", ["summary.json", "hardware.json"])
@pytest.mark.parametrize("text", ["{}", "[", "[" * 1000 + "]" * 1000])
def test_a_damaged_record_does_not_stop_a_resume(photos, cli, name, text):
    foveal.train(**TINY, data=photos, steps=4, out="run", hooks=[StopAt(2)])
    Path("run", name).write_text(text)
    assert cli("resume", "run").status == 0
    assert summary_of("run")["status"] == "finished"


def test_a_missing_fingerprint_is_named(photos, cli):
    foveal.train(**TINY, data=photos, steps=1, out="run")
    Path("run/data.json").unlink()
    assert "has no data.json" in cli("resume", "run").err


def test_a_shortened_log_goes_on_from_its_last_whole_line(capsys):
    fit(mlp(), log_every=1, out="run", hooks=[StopAt(4)])
    log = Path("run/metrics.jsonl")
    log.write_bytes(log.read_bytes()[:-30])
    fit(mlp(), log_every=1, out="run")
    assert [line["step"] for line in lines_of("run", "lr")] == [1, 2, 3, *range(5, 13)]
    assert "lost its last lines" in capsys.readouterr().err


def train_while_files_vanish(photos, names, lose_best=False, **settings):
    shutil.copytree(photos, "data")
    vanish = At(3, lambda: [Path("data/val", name).unlink() for name in names])
    hooks = [vanish, At(3, lambda: lose_best and shutil.rmtree("run/best"))]
    recipe = TINY | {"image_size": 72, "steps": 12, "eval_every": 2, "lr": 0.03, "workers": 0}
    return foveal.train(**recipe, **settings, data="data", out="run", hooks=hooks)


def test_scores_on_far_fewer_samples_never_replace_the_best(photos, capsys):
    names = [f"{colour}/{n}.png" for colour in ("red", "green") for n in range(4)]
    run = train_while_files_vanish(photos, names)
    assert (summary_of(run)["best_step"], run.metrics["count"]) == (2, 12)
    assert foveal.load(run).evaluate(photos) == run.metrics
    said = capsys.readouterr().err
    assert (said.count("green/0.png"), said.count("8 fewer samples")) == (1, 2)


def test_when_a_few_samples_vanish_the_best_weights_are_scored_again_and_compete(photos):
    run = train_while_files_vanish(photos, ["red/0.png", "blue/0.png"], True, ema={"decay": 0.5})
    assert summary_of(run)["best_step"] > 2
    assert foveal.load(run).evaluate("data") | {"skipped": 2} == pytest.approx(run.metrics)
    recipe = {name: value for name, value in run.settings.items() if name != "data"}
    assert_same_weights(weights_of(run), weights_of(foveal.train(**recipe, data=photos)))


def test_trained_starting_weights_compete_for_best(photos):
    start = foveal.train(**TINY, data=photos, steps=20, lr=0.03)
    recipe = {"data": photos, "weights": start, "steps": 3, "lr": 30, "eval_every": 1}
    run = foveal.train(**recipe, out="unbroken")
    assert (summary_of(run)["best_step"], run.metrics) == (0, start.metrics)
    assert_same_weights(weights_of(run, "best"), weights_of(start, "best"))
    foveal.train(**recipe, out="broken", hooks=[StopAt(1)])
    assert_same_run(run, foveal.train(out="broken"))


def test_a_model_that_caches_in_eval_mode_is_told_when_training_goes_on():
    class Caching(nn.Sequential):
        """As timm's LeViT does with its attention biases."""

        cached = None

        def train(self, mode=True):
            self.cached = None if mode else self.cached
            return super().train(mode)

        def forward(self, inputs):
            if not self.training and self.cached is None:
                self.cached = self[0].weight.clone()
            weight = self[0].weight if self.training else self.cached
            return self[2](self[1](nn.functional.linear(inputs, weight, self[0].bias)))

    settings = {"val": points(5), "eval_every": 2, "ema": {"decay": 0.5}}
    assert_same_run(fit(Caching(*mlp()), **settings), fit(mlp(), **settings))


@pytest.fixture
def probe(photos):
    wide = {"model_args": {"width": 64, "depth": 2}}
    start = foveal.train(**TINY | wide, data=photos, steps=1)
    return {"data": photos, "weights": start, "probe": "linear", "steps": 6, "eval_every": 2}


def test_a_probe_stores_its_backbone_once_and_every_folder_stands_alone(probe, photos):
    run = foveal.train(**probe, ema={"decay": 0.5})
    sizes = {p.stat().st_ino: p.stat().st_size for p in run.path.rglob("*.safetensors")}
    assert sum(sizes.values()) < 1.2 * (run.path / "best/model.safetensors").stat().st_size
    assert json.loads((run.path / "best/config.json").read_text())["format"] == 1
    for name in ("best", "last"):
        shutil.copytree(run.path / name, name)
    shutil.rmtree(run.path)
    scores = {name: foveal.load(name).evaluate(photos) for name in ("best", "last")}
    assert scores["best"] == pytest.approx(run.metrics, abs=1e-6)
    assert scores["last"]["count"] == 12
    Path("last/frozen.safetensors").unlink()
    with pytest.raises(foveal.InputError, match=r"frozen\.safetensors is missing"):
        foveal.load("last")


@pytest.mark.parametrize("has_links", [True, False])
def test_a_probe_resumes_from_its_checkpoint_alone(probe, monkeypatch, has_links):
    def refuse(*_):
        raise PermissionError

    if not has_links:
        monkeypatch.setattr(Path, "hardlink_to", refuse)
    for step in (1, 3):
        foveal.train(**probe, out="broken", hooks=[StopAt(step)])
    for name in ("best", "last"):
        shutil.rmtree(Path("broken", name))
    assert_same_run(foveal.train(out="broken"), foveal.train(**probe, out="unbroken"))


def test_a_probes_feature_pass_counts_as_computing(probe, monkeypatch):
    """On a clock that moves only when a module runs."""
    now = [0.0]

    def tick(module, _inputs):
        now[0] += 1000 if isinstance(module, nn.Conv2d) else 1

    monkeypatch.setattr("time.perf_counter", lambda: now[0])
    with nn.modules.module.register_module_forward_pre_hook(tick):
        timings = summary_of(foveal.train(**probe))["timings"]
    assert timings["data_seconds"] == 0
    assert timings["model_seconds"] > 1000
