"""The command, from its flags to its table, with the runs trained in this process."""

import json
import shutil
from pathlib import Path
from statistics import fmean

import pytest

import foveal
from foveal.training.sweep.pool import Event, Pool
from tests.support import TINY, TINY_FLAGS, summary_of
from tests.sweep_support import table_of, train_in_this_process


@pytest.fixture
def trained(monkeypatch):
    return train_in_this_process(monkeypatch)


@pytest.fixture
def sweep(cli, photos, trained):
    def run(*words):
        trained.clear()
        return cli("sweep", "--data", photos, *TINY_FLAGS, "--steps", 2, "--out", "s", *words)

    return run


def test_a_grid_is_trained_once_and_can_grow(sweep, trained, cli):
    assert sweep("--over", "lr=1e-3,1e-1").status == 0
    assert trained == ["lr=0.001", "lr=0.1"]
    outcome = sweep("--over", "seed=0,1", "lr=0.1,0.001")
    assert (outcome.status, trained) == (0, ["lr=0.1_seed=1", "lr=0.001_seed=1"])
    rows = table_of("s")
    assert [row["seed"] for row in rows.values()] == ["0", "0", "1", "1"]
    for name, row in rows.items():
        assert float(row["loss"]) == summary_of(f"s/{name}")["metrics"]["loss"]
    mean = fmean(float(row["top1"]) for row in rows.values() if row["lr"] == "0.1")
    assert ["lr=0.1", f"{mean:.2f}"] in [line.split()[:2] for line in outcome.out.splitlines()]
    assert (sweep("--over", "lr=0.1", "seed=0,1").out, trained) == (outcome.out, [])

    Path("s").rename("moved")
    Path("moved/report.html").unlink()
    assert "holds a sweep" in cli("train", "--out", "moved").err
    assert cli("report", "moved").out == outcome.out
    assert 'href="lr%3D0.1_seed%3D1/report.html"' in Path("moved/report.html").read_text()
    assert cli("report", *Path("moved").glob("*")).out.endswith(outcome.out)
    assert "holds a sweep" in cli("resume", "moved").err
    assert "sweep's own" in cli("predict", "moved/lr=0.1", ".", "--out", "moved/sweep.csv").err

    Path("moved").rename("s")
    refusal = sweep("--over", "lr=0.1", "--clip", 1)
    assert (refusal.status, trained) == (2, [])
    assert "clip: not set -> 1.0" in refusal.err


def test_report_ranks_runs_that_were_made_one_by_one(photos, cli):
    fields = TINY | {"data": photos, "steps": 1}
    runs = [
        foveal.train(**fields, lr=lr, seed=seed, log_every=seed + 1, out=f"{lr}-{seed}").path
        for lr in (0.1, 0.2)
        for seed in (0, 1)
    ]
    lines = [line.split() for line in cli("report", *runs).out.splitlines()]
    start = next(n for n, line in enumerate(lines) if line[:2] == ["setting", "top1"])
    assert {(each[0], each[3]) for each in lines[start + 1 : start + 3]} == {
        ("lr=0.1", "2"),
        ("lr=0.2", "2"),
    }
    assert "behind by" in Path("comparison.html").read_text()
    copies = [shutil.copytree(run, f"copy-{run.name}") for run in runs]
    assert cli("report", *runs, *copies).status == 0
    assert "Settings, the best first" in Path("comparison.html").read_text()


def test_a_refused_setting_is_named_first_and_ends_no_other(sweep, trained):
    outcome = sweep("--over", "weights=missing.safetensors,none")
    assert outcome.status == 1
    assert outcome.err.index("will fail") < outcome.err.index("started")
    failed, finished = table_of("s").values()
    assert (failed["status"], finished["status"]) == ("failed", "finished")
    assert "missing.safetensors" in failed["error"]
    assert sweep("--over", "weights=missing.safetensors,none").status == 1
    assert trained == [failed["run"]]
    assert sweep("--over", "weights=none").status == 0
    assert [*table_of("s")] == ["weights=none"]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("", "nothing to sweep"),
        ("--lr 1 --over lr=2,3", "--lr and --over both"),
        ("--over epochs=1,2", "--steps and --over both"),
        ("--folds 1", "folds"),
        ("--folds 99", "too few for 99 folds"),
        ("--over weights=none,missing.safetensors --dry-run", "missing.safetensors"),
    ],
)
def test_a_sweep_that_cannot_work_leaves_nothing(sweep, words, cause):
    outcome = sweep(*words.split())
    assert (outcome.status, Path("s").exists()) == (2, False)
    assert cause in outcome.err


def test_a_dry_run_lists_the_runs_with_every_setting_before_any_repeat(sweep):
    outcome = sweep("--over", "lr=1,2", "--folds", 2, "--dry-run")
    assert outcome.out.split()[::2] == [f"lr={lr}_fold={n}" for n in (1, 2) for lr in (1, 2)]
    assert not Path("s").exists()


@pytest.mark.parametrize("name", ["sweep.csv", "report.html", "recipe.toml", "sweep.json"])
def test_a_file_of_the_users_is_not_replaced(sweep, name):
    Path("s").mkdir()
    Path("s", name).write_text("mine")
    assert sweep("--over", "lr=1,2").status == 2
    assert Path("s", name).read_text() == "mine"


def test_a_stored_name_cannot_lead_out_of_the_folder(sweep):
    Path("s").mkdir()
    runs = [{"name": "../elsewhere", "values": {"lr": 1.0}}]
    Path("s/sweep.json").write_text(json.dumps({"format": 1, "base": {}, "runs": runs}))
    assert "is damaged at runs.0.name" in sweep("--over", "lr=1").err


def test_a_launcher_with_several_processes_is_refused(sweep, monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert "without torchrun or srun" in sweep("--over", "lr=1,2").err


def test_warnings_that_repeat_are_shown_once(sweep, monkeypatch):
    def run(_pool, jobs):
        for job in jobs:
            yield Event("warning", job, "An image is blank.")
            for step in range(20):
                yield Event("warning", job, f"Step {step} had a non-finite loss, on {job.name}")

    monkeypatch.setattr(Pool, "run", run)
    said = sweep("--over", "lr=1,2", "--dry-run").err
    assert (said.count("is blank"), said.count("non-finite")) == (1, 2)
