import logging
import re
import shlex
from pathlib import Path

import pytest

from foveal.errors import counted
from foveal.registry import builtin_specs, get_spec
from foveal.reporting.ending import show_ending
from foveal.reporting.plan import describe_run, show_plan
from foveal.reporting.summary_text import sentences
from foveal.reporting.text import speed
from foveal.training.run_report import read_record
from tests.reporting.stored import rewrite
from tests.support import TINY_FLAGS, summary_of


@pytest.fixture
def said(caplog):
    with caplog.at_level(logging.INFO, "foveal"):
        yield caplog


def test_counts_agree_with_their_nouns():
    found = [counted(1, "step"), counted(0, "class"), counted(1234567, "box"), counted(0.5, "hour")]
    assert found == ["1 step", "0 classes", "1,234,567 boxes", "0.5 hours"]
    assert [speed(30150.2), speed(57.64)] == ["30,150 images/s", "57.6 images/s"]


@pytest.mark.parametrize("task", builtin_specs())
def test_one_validation_sample_is_singular(task):
    metrics = get_spec(task).metrics
    scores = {"count": 1} | {metric.key: 50 for metric in metrics}
    assert not re.search(r"\b1 (validation )?\w+s\b", " ".join(sentences(metrics, scores)))


@pytest.mark.parametrize(
    ("run", "words"),
    [
        ((71, 64, "cpu", 1, "fp32"), "71 steps, batch size 64, on the CPU in fp32"),
        ((1, 8, "cpu", 2, "fp32"), "1 step, batch size 8, on the CPU with 2 processes in fp32"),
        ((9, 8, "mps", 1, "fp16"), "9 steps, batch size 8, on the GPU in fp16"),
        ((5000, 1024, "cuda", 8, "bf16"), "5,000 steps, batch size 1,024, on 8 GPUs in bf16"),
    ],
)
def test_the_plan_says_where_a_run_trains(run, words):
    assert describe_run(*run) == words


def test_the_plan_puts_what_matters_first(said):
    chosen = {"augment.flip": 0.5, "channels_last": True, "lr": 0.01, "mean": [0.5], "epochs": 3}
    show_plan({"time": "t", "run": "r", "teacher": "x", "model": "m", "data": "d"}, chosen)
    topics = [line.split()[0] for line in said.messages]
    assert topics == ["data", "model", "teacher", "run", "time", "chosen"]
    assert said.messages[-1] == "chosen  epochs=3 lr=0.01 augment.flip=0.5"


def test_a_run_ends_with_its_result_its_advice_and_commands_that_work(cli, photos, said):
    run = Path("my run")
    shown = cli("train", "--data", photos, *TINY_FLAGS, "--steps", 1, "--out", run).err
    assert "3 classes; 36 images for training, 12 for validation" in shown
    top1 = summary_of(run)["metrics"]["top1"]
    assert re.search(rf"Finished 1 step in \S+ The model gets {top1:.1f}% of 12 validation", shown)
    predict, score, *others = map(shlex.split, shown.partition("\nnext ")[2].splitlines())
    assert others == [["foveal", command, "my run"] for command in ("export", "serve")]
    assert cli(*predict[1:-1], photos / "val").status == cli(*score[1:]).status == 0

    rewrite(run, [(1, 50, 1.0), (2, 60, 1.0), (3, 70, 1.0), (4, 80, 1.0)])
    show_ending(run, summary_of(run), get_spec("mae"), "mae", read_record(run))
    assert "advice  The score was still rising at the end: train longer." in said.messages
    assert "--extend --steps 8" in said.text
    assert "--deep" not in said.text
    assert "next    foveal train --data LABELLED_IMAGES --weights 'my run'" in said.messages


def test_throughput_speaks_of_images_a_second(cli):
    shown = cli("throughput", "small_cnn", "--image-size", "8x12", "--passes", 1).out
    assert shown.startswith("input      8x12 pixels, batch size 16\n")
    assert re.search(r"\ninference  [\d,.]+ images/s\ntraining   [\d,.]+ images/s\n", shown)
