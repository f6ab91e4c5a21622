"""What a report says of a run, and that the commands it gives do run."""

import logging
import re
import shlex
from pathlib import Path

import pytest

import foveal
from foveal.config.recipe_files import read_recipe
from foveal.registry import get_spec
from foveal.reporting.charts import draw_chart
from foveal.reporting.ending import show_ending
from tests.reporting.stored import commands_in, edit_summary, page_of, rewrite
from tests.support import TINY, StopAt, fit, mlp, points, summary_of

RISING = [(1, 50, 1.0), (2, 60, 1.0), (3, 70, 1.0), (4, 80, 1.0)]
AWKWARD = Path("it's a $run; <b>")


@pytest.fixture
def run(photos):
    return foveal.train(**TINY, data=photos, steps=4, lr=0.01, out=AWKWARD).path.resolve()


@pytest.fixture
def paste(cli, monkeypatch):
    """Runs, from another folder, the one command of a run's report that holds a word."""

    def paste(run, word):
        (command,) = (line for line in commands_in(page_of(cli, run)) if word in line)
        Path("elsewhere").mkdir()
        monkeypatch.chdir("elsewhere")
        program, *arguments = shlex.split(command)
        outcome = cli(*arguments)
        assert (program, outcome.status) == ("foveal", 0), outcome.err
        return outcome

    return paste


def new_recipe():
    (path,) = Path("runs").glob("*/recipe.toml")
    return read_recipe(path)


@pytest.mark.parametrize("length", [{"steps": 4}, {"epochs": 1}])
def test_a_rising_curve_gets_a_command_that_trains_longer(length, photos, cli, paste):
    run = foveal.train(**TINY, data=photos, **length, out=AWKWARD)
    rewrite(folder := run.path.resolve(), RISING)
    assert "still rising at the end: train longer" in page_of(cli, folder)
    paste(folder, "--extend")
    assert summary_of(folder)["steps"] >= 2 * run.steps - 1


@pytest.mark.parametrize("scores", [[50, 80, 80, 80], [50, 80, 70, 60], [70, 80, 90, 100]])
def test_a_curve_that_has_levelled_off_gets_no_such_advice(scores, run, cli):
    rewrite(run, [(step, score, 1.0) for step, score in enumerate(scores, 1)])
    assert "train longer" not in page_of(cli, run)


def test_a_stopped_run_gets_the_command_that_resumes_it(photos, paste):
    foveal.train(**TINY, data=photos, steps=4, out=AWKWARD, hooks=[StopAt(2)])
    paste(run := AWKWARD.resolve(), "resume")
    assert summary_of(run)["status"] == "finished"


@pytest.fixture
def table(photos):
    """Data that cannot be read without its flags."""
    rows = [f"{path},{path.parent.name}" for path in sorted(photos.glob("train/*/*.png"))]
    Path("my table.csv").write_text("\n".join(["the file,the kind", *rows]))
    columns = {"image": "the file", "label": "the kind"}
    return {"data": "my table.csv", "columns": columns, "multi_label": False, "val_share": 0.25}


def test_a_probe_gets_a_command_that_fine_tunes_it_on_the_same_split(run, table, paste):
    probe = foveal.train(**table, weights=run, probe="linear", steps=2, out="a probe", device="cpu")
    rewrite(folder := probe.path.resolve(), [(2, 60, 1.0)])
    paste(folder, "--weights")
    recipe = new_recipe()
    assert (recipe["probe"], recipe["val_share"]) == ("none", 0.25)
    assert recipe["weights"] == str(folder)


def test_unreadable_samples_get_the_command_that_lists_them(table, paste):
    run = foveal.train(**TINY, **table, steps=1, out=AWKWARD).path.resolve()
    edit_summary(run, unreadable={"caf\udce9.png": "damaged"})
    assert "problems:" in paste(run, "foveal check").out


def test_waiting_for_data_gets_a_command_with_a_cache(run, paste):
    edit_summary(run, timings={"data_seconds": 60, "model_seconds": 1})
    paste(run, "--cache")
    assert new_recipe()["cache"] > 0


def test_a_trainers_run_gets_no_command_that_would_be_refused(cli):
    fit(mlp(), val=points(9), out="own")
    rewrite("own", RISING)
    page = page_of(cli, "own")
    assert ("train longer" in page, commands_in(page)) == (True, [])


def test_starting_weights_that_stay_the_best_are_named(run, cli, paste, caplog):
    rewrite(run, [(0, 75, 0.5), (2, 50, 0.9), (4, 60, 0.8)])
    said = "did not improve on the starting weights"
    page = page_of(cli, run)
    assert (said in page, "More data" in page) == (True, False)
    with caplog.at_level(logging.INFO, "foveal"):
        show_ending(run, summary_of(run), get_spec("classification"), "classification")
    assert said in caplog.text
    paste(run, "--lr")
    assert new_recipe()["lr"] == 0.001


def test_scores_on_fewer_samples_are_flagged_and_do_not_compete(run, cli):
    rewrite(run, RISING, counts=[12, 12, 5, 5])
    page = page_of(cli, run)
    assert ("from 5 to 12 samples" in page, "train longer" in page) == (True, False)
    (run / "summary.json").unlink()
    assert "gets 60.0% of 12 validation images" in page_of(cli, run)


@pytest.mark.parametrize(
    ("values", "ends"),
    [([75, 75], (72, 78)), ([75, 75.1], (72, 78)), ([100], (97.5, 100)), ([0, 0], (0, 2.5))],
)
def test_a_flat_curve_gets_an_axis_on_which_it_looks_flat(values, ends):
    chart = draw_chart("", {"": list(enumerate(values))}, ceiling=100)
    assert (float(chart.y_ticks[0][1]), float(chart.y_ticks[-1][1])) == ends


def test_suspect_images_get_a_command_that_trains_without_them(run, cli, paste):
    assert [line for line in commands_in(page_of(cli, run)) if line.endswith(" --deep")]
    (run / "audit.json").write_text('{"is_audited": true}')
    (run / "suspects.csv").write_text("path\n")
    assert not re.search("--exclude|--deep", page_of(cli, run))
    (run / "suspects.csv").write_text("path\ntrain/red/0.png\n")
    assert "35 images for training" in paste(run, "--exclude").err
