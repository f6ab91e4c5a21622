import sys
from types import SimpleNamespace

from foveal.reporting.console import console
from tests.support import fit, mlp, points


def test_a_notebook_gets_one_live_bar_however_long_the_run(monkeypatch):
    outputs = []

    def display(item, display_id=None):
        def update(item):
            versions.append(item._repr_mimebundle_(None, None)["text/plain"])

        outputs.append(versions := [])
        update(item)
        return SimpleNamespace(update=update) if display_id else None

    monkeypatch.setattr(console, "is_jupyter", True)
    monkeypatch.setitem(sys.modules, "IPython.display", SimpleNamespace(display=display))
    monkeypatch.setitem(sys.modules, "ipywidgets", None)
    fit(mlp(), val=points(9), steps=60, log_every=1, eval_every=3, out="a")
    (live,) = (versions for versions in outputs if len(versions) > 1)
    assert len(outputs) < 15
    assert " 0/60" in live[0]
    assert (live[-1].count("val_loss"), live[-1].count("60/60")) == (10, 2)


def test_a_terminal_prints_evaluations_above_its_bar(monkeypatch, capsys):
    monkeypatch.setattr(console, "_force_terminal", True)
    fit(mlp(), val=points(9), steps=6, log_every=1, eval_every=3, out="a")
    shown = capsys.readouterr().err
    assert (shown.count("val_loss"), "step 1/6" in shown) == (2, False)
