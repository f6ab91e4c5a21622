import re

import pytest

import foveal
from foveal.reporting import bars
from foveal.reporting.console import console
from tests.support import TINY, StopAt, fit, lines_of, mlp, points

PLAIN = {"crop": "none", "flip": 0}


@pytest.fixture
def drawn(monkeypatch):
    """The text of a terminal's bar at its start and after each update, by the count done."""
    found = []

    def recording(method):
        def call(self, *args):
            method(self, *args)
            (task,) = self._progress.tasks
            found.append((task.completed, task.description))

        return call

    monkeypatch.setattr(console, "_force_terminal", True)
    for name in ("__init__", "update"):
        monkeypatch.setattr(bars._TerminalBar, name, recording(getattr(bars._TerminalBar, name)))
    return found


def test_a_terminal_prints_evaluations_above_its_bar(monkeypatch, capsys):
    monkeypatch.setattr(console, "_force_terminal", True)
    fit(mlp(), val=points(9), steps=6, log_every=1, eval_every=3, out="a")
    shown = capsys.readouterr().err
    assert (shown.count("val_loss"), "step 1/6" in shown) == (2, False)


def test_the_bar_has_a_loss_and_a_time_from_the_first_step_of_each_start(drawn):
    fit(mlp(), log_every=10, out="a", hooks=[StopAt(3)])
    fit(mlp(), log_every=10, out="a")
    shown = dict(reversed(drawn))
    losses = [line["loss"] for line in lines_of(fit(mlp(), log_every=1, out="b"), "lr")]
    assert shown[0] == "training"
    for step in (1, 4):
        assert re.fullmatch(rf"loss {losses[step - 1]:.4g}  \d+:\d\d left", shown[step])
    assert [line["step"] for line in lines_of("a", "lr")] == [10, 12]


def test_the_feature_pass_is_labelled_before_its_first_batch(drawn, photos):
    trained = foveal.train(**TINY, data=photos, steps=1)
    drawn.clear()
    foveal.train(**TINY, data=photos, weights=trained.path, probe="linear", augment=PLAIN, steps=1)
    assert drawn[0] == (0, "computing features")
    assert (48, "computing features  0:00 left") in drawn
