"""What `--out` may replace, and how a command ends when something gets in its way."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import foveal
from foveal.files import writing
from tests.processes import FOVEAL, ended, saved_step, started, wait_until
from tests.support import TINY, TINY_FLAGS, summary_of


@pytest.fixture
def run(photos):
    shutil.copytree(photos, "photos")
    return foveal.train(**TINY, data="photos", steps=1, out="run")


@pytest.mark.parametrize(
    ("out", "command"),
    [
        ("photos/labels.csv", ["predict", "run", "photos/val"]),
        ("beside.csv", ["predict", "run", "photos/val"]),
        ("run/metrics.jsonl", ["predict", "run", "photos/val"]),
        ("arrays.npz", ["predict", "run", "photos/val", "--features"]),
        ("photos/model.onnx", ["export", "run"]),
        ("photos/index.html", ["report", "run"]),
        ("run/report.html", ["report", "run", "./run/../run"]),
        ("link.csv", ["predict", "run", "photos/val"]),
    ],
)
def test_a_file_of_the_data_or_of_a_run_is_replaced_only_on_request(run, cli, out, command):
    for name in ("photos/labels.csv", "beside.csv", "photos/model.onnx", "photos/index.html"):
        Path(name).write_text("image,label\nphotos/val/red/0.png,red\n")
    np.savez("arrays.npz", images=np.zeros(3))
    Path("link.csv").symlink_to("photos/labels.csv")
    before = Path(out).read_bytes()
    done = cli(*command, "--out", out)
    assert (done.status, "--overwrite" in done.err, Path(out).read_bytes()) == (2, True, before)
    if command[0] != "export":
        assert "was replaced" in cli(*command, "--out", out, "--overwrite").err
        assert Path(out).read_bytes() != before
    assert Path("link.csv").is_symlink()


@pytest.mark.parametrize(
    ("out", "command"),
    [
        ("photos/answers.csv", ["predict", "run", "photos/val"]),
        ("photos/answers.jsonl", ["predict", "run", "photos/val"]),
        ("photos/features.npz", ["predict", "run", "photos/val", "--features"]),
        ("photos/report.html", ["report", "run"]),
        pytest.param("photos/model.onnx", ["export", "run"], marks=pytest.mark.slow),
    ],
)
def test_the_same_command_replaces_its_own_output_and_says_so(run, cli, out, command):
    first, second = (cli(*command, "--out", out) for _ in range(2))
    assert (first.status, "replaced" in first.err) == (0, False)
    assert (second.status, "replaced" in second.err) == (0, True)


def test_predictions_that_have_become_a_runs_labels_are_kept(run, cli):
    rows = [
        f"{path.relative_to('photos')},{path.parent.name},1,"
        for path in Path("photos").glob("*/*/*")
    ]
    Path("photos/labels.csv").write_text("\n".join(["path,label,confidence,error", *rows]))
    assert cli("predict", "run", "photos/val", "--out", "photos/labels.csv").status == 2


def test_two_writers_of_one_file_do_not_mix():
    with writing(Path("out.csv")) as first, first.open("w") as file:
        file.write("first\n" * 9999)
        with writing(Path("out.csv")) as second:
            second.write_text("second\n")
    assert Path("out.csv").read_text() == "first\n" * 9999
    assert [path.name for path in Path().iterdir()] == ["out.csv"]


class WithExtraLoss(nn.Sequential):
    def __init__(self, num_classes):
        super().__init__(nn.Flatten(), nn.Linear(3 * 12 * 12, num_classes))

    def forward(self, images):
        logits = super().forward(images)
        return (logits, torch.ones(())) if self.training else logits


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--model", f"{__name__}:WithExtraLoss"], "only the logits would be used"),
        (["--class-weights", "red=0", "green=0", "blue=0"], "every class a weight of 0"),
        (["--batch-size", 10**9], "far more than the 36 training samples"),
        (["--model-args", "x=" + "[" * 1000 + "]" * 1000], "nested more than"),
        (["--model-args", "x=" + "[" * 100 + "]" * 100], "nested more than"),
    ],
)
def test_a_setting_that_cannot_work_is_refused_with_its_cause(cli, photos, flags, cause):
    done = cli("train", "--data", photos, "--image-size", 12, *flags)
    assert (done.status, cause in done.err) == (2, True)


@pytest.mark.parametrize("depth", [300, 1000])
def test_deeply_nested_settings_are_refused(run, cli, depth):
    Path("arrays.toml").write_text("betas = " + "[" * depth + "]" * depth)
    Path("tables.toml").write_text("model_args" + ".a" * depth + " = 1")
    config = json.loads(Path("run/best/config.json").read_text()) | {"task_args": "DEEP"}
    deep = '{"a":' * depth + "1" + "}" * depth
    Path("run/best/config.json").write_text(json.dumps(config).replace('"DEEP"', deep))
    for command in (["train", "arrays.toml"], ["train", "tables.toml"], ["eval", "run"]):
        done = cli(*command)
        assert (done.status, "nested more than" in done.err) == (2, True)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
@pytest.mark.parametrize("command", [["recipes"], ["--help"], ["eval", "--help"]])
def test_standard_output_on_a_full_disk_is_an_error_in_one_line(command):
    with Path("/dev/full").open("w") as full:
        done = subprocess.run([*FOVEAL, *command], stdout=full, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert "standard output" in done.stderr


@pytest.mark.parametrize("module", ["rich.console", "tyro", "numpy"])
def test_ctrl_c_during_an_import_ends_quietly(module):
    script = f"""
import sys
class Interrupting:
    def find_spec(self, name, *_):
        if name == {module!r}:
            raise KeyboardInterrupt
sys.meta_path.insert(0, Interrupting())
from foveal.cli import main
sys.exit(main(["check", "."]))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (130, "")


@pytest.mark.slow
def test_a_dropped_terminal_saves_the_run(photos):
    import pty

    flags = [*TINY_FLAGS, "--steps", "999999", "--save-every", "5", "--workers", "1"]
    flags += ["--augment.crop", "resized", "--data", str(photos), "--out", "run"]
    # The child takes the terminal for its own, so that closing it sends SIGHUP. It would inherit
    # the ignored signal from a suite that runs under nohup.
    take = (
        "import os, signal, sys; signal.signal(signal.SIGHUP, signal.SIG_DFL); "
        "os.login_tty(0); os.execv(sys.argv[1], sys.argv[1:])"
    )
    ours, theirs = pty.openpty()
    command = [sys.executable, "-c", take, *FOVEAL, "train", *flags]
    with subprocess.Popen(command, stdin=theirs) as process:
        try:
            os.close(theirs)
            while not saved_step("run"):
                os.read(ours, 65536)
            os.close(ours)
            assert process.wait(60) == 128 + signal.SIGHUP
        finally:
            process.kill()
    summary = summary_of("run")
    assert (summary["reason"], summary["steps"]) == ("SIGHUP", saved_step("run"))


@pytest.mark.slow
def test_under_nohup_a_hangup_changes_nothing(photos):
    flags = [*TINY_FLAGS, "--steps", 999999, "--save-every", 5, "--data", photos, "--out", "run"]
    with started("nohup", *FOVEAL, "train", *flags) as process:
        wait_until(lambda: saved_step("run"), process)
        process.send_signal(signal.SIGHUP)
        process.send_signal(signal.SIGTERM)
        assert ended(process).status == 128 + signal.SIGTERM


@pytest.mark.slow
def test_a_name_that_the_output_cannot_encode_is_escaped(photos):
    shutil.copytree(photos / "train", "photos")
    Path("photos/red").rename("photos/赤")
    with started(*FOVEAL, "check", "photos", fresh=True, PYTHONIOENCODING="cp1252") as process:
        done = ended(process)
    assert (done.status, r"\u8d64" in done.out) == (0, True)
