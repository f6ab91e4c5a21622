"""Sweeps in real processes: side by side, killed, interrupted and continued."""

import os
import signal
from pathlib import Path

import psutil
import pytest

import foveal
from tests import processes
from tests.support import TINY, TINY_FLAGS, assert_same_run, summary_of
from tests.sweep_support import table_of

pytestmark = pytest.mark.slow
STEPS = 40


def command(photos, *words):
    flags = (*TINY_FLAGS, "--steps", STEPS, "--save-every", 1, "--workers", 0, "--out", "s")
    return ("sweep", "--data", photos, *flags, *words)


def test_a_sweep_goes_on_after_ctrl_c_and_a_kill_to_the_bits_of_single_runs(photos):
    words = command(photos, "--over", "seed=0,1,2")
    with processes.started(*processes.FOVEAL, *words) as process:
        processes.wait_until(lambda: processes.saved_step("s/seed=0"), process, interval=0.001)
        os.killpg(process.pid, signal.SIGINT)
        outcome = processes.ended(process)
    assert (outcome.status, "same command" in outcome.err) == (130, True)
    assert [row["status"] for row in table_of("s").values()] == ["stopped", "waiting", "waiting"]

    with processes.started(*processes.FOVEAL, *words) as process:
        processes.wait_until(lambda: processes.saved_step("s/seed=1"), process, interval=0.001)
        children = psutil.Process(process.pid).children(recursive=True)
        os.kill(process.pid, signal.SIGKILL)  # The sweep alone: its run must not live on.
        processes.wait_until(lambda: not any(map(processes.is_alive, children)))
    assert 0 < processes.saved_step("s/seed=1") < STEPS
    finished = Path("s/seed=0/summary.json").stat().st_mtime_ns

    outcome = processes.run(*words)
    assert outcome.status == 0, outcome.err
    assert Path("s/seed=0/summary.json").stat().st_mtime_ns == finished
    for seed in range(3):  # The last was trained by a process that had trained another.
        foveal.train(**TINY, data=photos, steps=STEPS, seed=seed, out=f"alone{seed}")
        assert_same_run(f"s/seed={seed}", f"alone{seed}")


def crash(output, target):
    print("Last words: 猫")
    os.kill(os.getpid(), signal.SIGKILL)


def meet(output, target):
    """Returns only once two processes are training."""
    Path(f"{os.getpid()}.here").touch()
    processes.wait_until(lambda: len([*Path().glob("*.here")]) > 1)
    return output.square().mean()


def test_runs_go_side_by_side_and_outlive_one_that_crashes(photos, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")  # Windows does not encode a pipe as UTF-8.
    losses = "loss=tests.sweep.test_processes:crash,tests.sweep.test_processes:meet"
    outcome = processes.run(*command(photos, "--over", losses, "seed=0,1", "--devices", 2))
    assert outcome.status == 1, outcome.err
    rows = table_of("s")
    assert [row["status"] for row in rows.values()] == ["failed", "finished"] * 2
    assert "2 of 4 runs did not finish" in outcome.err
    for name, row in rows.items():
        if row["status"] == "failed":
            assert "out of memory?" in row["error"]
            assert "Last words: 猫" in Path("s", name, "train.log").read_text("utf-8")
        else:
            assert summary_of(f"s/{name}")["steps"] == STEPS
            assert "Finished" in Path("s", name, "train.log").read_text()
