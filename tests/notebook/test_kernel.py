"""Training in a real kernel, which is interrupted as Jupyter does it: the whole process group."""

import json
import os
import re
from pathlib import Path

import pytest

import foveal
from tests.notebook_support import started_kernel
from tests.support import (
    TINY,
    assert_same_run,
    summary_of,
    write_class_folders,
    write_default_backbone,
)

SETUP = """
import os, signal, sys, time
sys.modules["ipywidgets"] = None
import foveal
from pathlib import Path
from unittest.mock import patch
from foveal.training.search import measuring, pooled
from tests.support import TINY, fit, mlp, points

pooled.SIZES, pooled.BACKBONES = (28, 42), pooled.BACKBONES[:1]
pooled._LARGEST_UNASKED["cpu"] = 42

def waiting_in(owner, name):
    '''The first call waits there for the interrupt.'''
    def wait(*args, **kwargs):
        if not Path("waiting").exists():
            handler, came = signal.getsignal(signal.SIGINT), []
            signal.signal(signal.SIGINT, lambda *_: came.append(1))
            Path("waiting").touch()
            while not came:
                time.sleep(0.01)
            signal.signal(signal.SIGINT, handler)
            signal.raise_signal(signal.SIGINT)
        return function(*args, **kwargs)
    function = getattr(owner, name)
    return patch.object(owner, name, wait)
"""
SEARCH = "run = foveal.train(data={!r}, device='cpu', precision='fp32', out={!r})"


@pytest.fixture(scope="module")
def shared_kernel():
    with started_kernel() as kernel:
        kernel.evaluate(SETUP)
        yield kernel


@pytest.fixture
def kernel(shared_kernel):
    cache = os.environ["FOVEAL_CACHE"]
    shared_kernel.evaluate(f"os.chdir({os.getcwd()!r}); os.environ['FOVEAL_CACHE'] = {cache!r}")  # noqa: PTH109
    return shared_kernel


@pytest.fixture(scope="module")
def searched(shared_kernel, tmp_path_factory):
    """A default search that was not interrupted: its data, its run and its cell."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(root := tmp_path_factory.mktemp("search"))
        write_default_backbone()
    data = str(write_class_folders(root / "data", {"red": 10, "blue": 10}, size=(70, 70)))
    shared_kernel.evaluate(f"os.chdir({str(root)!r}); os.environ['FOVEAL_CACHE'] = 'cache'")
    return data, root, shared_kernel.run(SEARCH.format(data, "run"))


def assert_stopped(kernel, cell):
    assert cell.error is None, cell.error
    assert [kind for kind, _ in cell.outputs] == ["display_data"], cell.outputs
    assert "Stopping as soon as" in cell.text
    assert "To go on: run the cell again" in cell.text
    assert kernel.evaluate("run.status") == "'stopped'"
    assert kernel.children() == []


def test_a_long_run_has_one_small_output(kernel):
    cell = kernel.run("run = fit(mlp(), val=points(9), steps=120, log_every=1, eval_every=3)")
    assert [kind for kind, _ in cell.outputs] == ["display_data"]
    assert any(re.search(r"─+ +0/120 training$", text) for text in cell.versions)
    assert max(len(re.findall("^[━─]", text, re.MULTILINE)) for text in cell.versions) == 1
    assert re.findall(r"step (\d+)/120", cell.text) == [str(n) for n in range(93, 121, 3)]
    assert "Finished 120 steps" in cell.text
    assert "─" not in cell.text


def test_a_search_has_one_output_for_its_trials_and_passes(searched):
    _, root, cell = searched
    assert cell.error is None, cell.error
    assert [kind for kind, _ in cell.outputs] == ["display_data"], cell.outputs[1:]
    assert any(re.search(r" 0/\d+ computing features", text) for text in cell.versions)
    for trial in json.loads((root / "run/search.json").read_text())["trials"]:
        assert f"trying  {trial['title']}" in cell.text
    assert "foveal.load('run').predict(IMAGES)" in cell.text


def test_a_flood_of_lines_is_cut_and_stays_text(kernel):
    cell = kernel.run(
        "from foveal.reporting.console import say, showing_notices\n"
        "with showing_notices(True):\n"
        "    for n in range(3000): say(f'<b>{n}</b>')"
    )
    assert len(cell.versions) < 300
    lines = cell.text.splitlines()
    assert (lines[0], lines[40], lines[-1]) == ("<b>0</b>", "(2,920 lines left out)", "<b>2999</b>")
    assert "&lt;b&gt;0&lt;/b&gt;" in cell.outputs[0][1]["data"]["text/html"]


def test_counts_of_a_pass_over_the_data_replace_each_other(kernel):
    cell = kernel.run(
        "from foveal.data import progress\n"
        "from foveal.reporting.console import say, showing_notices\n"
        "clock = iter(range(0, 10**6, 10)).__next__\n"
        "with showing_notices(True), patch.object(progress, 'monotonic', clock):\n"
        "    say('first')\n"
        "    list(progress.with_progress(range(103), 'reading'))"
    )
    counts = [f"first\nreading: {n} so far" for n in (101, 102)]
    assert cell.versions == ["first", *counts, "first"]


def test_an_interrupt_returns_the_saved_run_and_the_cell_resumes_it(kernel, photos):
    fields = {"data": str(photos), "steps": 40, "eval_every": 20, "workers": 2}
    code = f"run = foveal.train(**TINY, **{fields!r})"
    waiting = f"with waiting_in(foveal.engine.loop.Loop, '_validate'): {code}"
    assert_stopped(kernel, kernel.run(waiting, Path("waiting").exists))
    assert kernel.evaluate("run.steps") == "20"

    assert "Resuming after step 20" in kernel.run(code).text
    (resumed,) = Path("runs").iterdir()
    assert_same_run(foveal.train(**TINY, **fields, out="whole"), resumed)
    assert kernel.run("while True: time.sleep(0.01)", after(0.2)).error


def after(seconds):
    calls = iter(range(round(seconds / 0.02)))
    return lambda: next(calls, None) is None


@pytest.mark.parametrize(
    "place",
    [
        "sys.modules['foveal.training.train'], '_choose_task'",
        "measuring.Pilots, '_setup'",
        "foveal.data.loading.stored_features.StoredFeatures, 'fill'",
        "foveal.engine.checkpoint_manager.CheckpointManager, 'save_last'",
    ],
    ids=["reading the data", "measuring", "the feature pass", "a trial's ending"],
)
def test_a_search_stops_wherever_it_is_interrupted(searched, kernel, place):
    data, root, _ = searched
    Path("facebook").symlink_to(root / "facebook")
    code = SEARCH.format(data, "run")
    cell = kernel.run(f"with waiting_in({place}): {code}", Path("waiting").exists)
    assert_stopped(kernel, cell)
    assert kernel.run("run").error is None
    assert kernel.run(code).error is None
    assert summary_of("run")["status"] == "finished"
    assert_same_run(root / "run", "run")


def test_a_second_interrupt_does_not_wait(kernel):
    cell = kernel.run(
        "class Twice(foveal.Hook):\n"
        "    def on_step(self, progress):\n"
        "        for _ in range(2): signal.raise_signal(signal.SIGINT)\n"
        "fit(mlp(), hooks=[Twice()])"
    )
    assert "KeyboardInterrupt" in cell.error
    assert "Stopped without saving" in cell.text


@pytest.mark.slow
def test_several_devices_share_the_output_and_stop_even_while_they_start(kernel, photos):
    code = f"run = foveal.train(**TINY, data={str(photos)!r}, steps=30, devices=2, out='run')"
    cell = kernel.run(code, lambda: len(kernel.children()) == 2)
    assert_stopped(kernel, cell)
    assert any("0/30 training" in text for text in cell.versions)
    assert 0 < summary_of("run")["steps"] < 30
