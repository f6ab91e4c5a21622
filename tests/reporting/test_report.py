import shlex
import shutil
from collections import Counter
from pathlib import Path

import pytest

import foveal
from foveal.reporting.report_data import Confusion
from foveal.training.run_report import read_record, write_report
from tests.reporting.stored import rewrite
from tests.support import TINY, StopAt, fit, mlp, points, write_class_folders

NAMES = ["<script>alert(1)<_script>", "\"><img src=x onerror=alert(2)> [bold]'", "=1+1"]


@pytest.fixture
def odd_run(photos):
    """Its classes have hostile names, and one validation image has the wrong label."""
    root = Path(shutil.copytree(photos, "photos"))
    shutil.move(root / "val/red/0.png", root / "val/blue/misfiled.png")
    for split in ("train", "val"):
        for old, new in zip(("red", "green", "blue"), NAMES, strict=True):
            (root / split / old).rename(root / split / new)
    return foveal.train(**TINY, data=root, steps=40, lr=0.02, mix={"cutmix": 1}, out="a")


def test_the_report_finds_the_misfiled_image_and_says_how_the_run_went(odd_run):
    page = Path("a/report.html").read_text()
    assert "The model gets 91.7% of 12 validation images right." in page
    assert "misfiled.png" in page.partition("The most confident mistakes")[2].partition("<h2>")[0]
    suspects = page.partition("Likely label errors")[2].partition("<h2>")[0]
    assert (suspects.count("<img "), "misfiled.png" in suspects) == (1, True)
    assert page.count("<img ") == 1 + 1 + 12
    assert "waiting for data" in page


def test_it_is_refreshed_at_each_evaluation_and_needs_no_data_afterwards(cli):
    class Look(foveal.Hook):
        def on_step(self, progress):
            pages.append(Path("a/report.html").exists() and Path("a/report.html").read_text())

    pages, data = [], write_class_folders(Path("data"), {"red": 9, "blue": 9})
    foveal.train(**TINY, data=data, steps=6, eval_every=2, out="a", hooks=[Look()])
    assert pages[1] is False
    assert ["at step 2." in pages[2], "at step 4." in pages[4]] == [True, True]
    final = Path("a/report.html").read_text()
    shutil.rmtree(data)
    Path("a/report.html").unlink()
    assert cli("report", "a").status == 0
    assert Path("a/report.html").read_text() == final


def test_runs_are_compared_by_their_scores_and_the_settings_that_differ(cli, photos):
    foveal.train(**TINY, data=photos, steps=4, lr=0.01, out="a")
    foveal.train(**TINY, data=photos, steps=4, lr=0.02, out="b", hooks=[StopAt(2)])
    fit(mlp(), val=points(9), out="c")
    Path("b/summary.json").unlink()
    rows = {line.split()[0]: line.split()[1:] for line in cli("report", "a", "b").out.splitlines()}
    assert (rows["lr"], rows["status"]) == (["0.01", "0.02"], ["finished", "running"])
    assert "seed" not in rows
    assert cli("report", "a", "c").status == cli("report", "b").status == 0
    assert "<td>lr</td>" in Path("comparison.html").read_text()
    assert "is not a run folder" in cli("report", photos).err


def test_at_a_thousand_classes_the_matrix_holds_those_confused_most():
    counts = Counter({(n, n): 40 for n in range(1000)} | {(n, 999 - n): 1 for n in range(400)})
    counts[700, 7] = 9
    confusion = Confusion.of([f"c{n}" for n in range(1000)], counts)
    assert (len(confusion.classes), confusion.pairs[0]) == (12, ("c700", "c7", 9))
    assert (confusion.counts[0][:2], confusion.counts[1][-1]) == ([40, 9], 1)


@pytest.mark.slow
def test_in_a_browser_names_stay_text_and_nothing_is_fetched(
    browser, odd_run, segmenter, photos, cli
):
    mae = foveal.train("mae-small", data=photos, steps=2, out="<b>mae")
    cli("report", "a", mae.path)
    expected = {
        Path("a/report.html"): NAMES,
        mae.path / "report.html": ["Reconstructions"],
        segmenter[0].path / "report.html": ["The worst masks", "top dog"],
        Path("comparison.html"): ["<b>mae"],
    }
    for path, texts in expected.items():
        page, events = browser.new_page(viewport={"width": 360, "height": 700}), []
        page.on("request", lambda request, seen=events: seen.append(request.url))
        page.on("console", lambda message, seen=events: seen.append(message.text))
        page.goto(address := path.resolve().as_uri())
        assert [event for event in events if not event.startswith("data:")] == [address]
        assert all(text in page.inner_text("body") for text in texts)
        assert page.locator("script, img:not([src^='data:'])").count() == 0
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        assert page.evaluate("document.documentElement.scrollWidth") <= 360


@pytest.mark.slow
def test_in_a_browser_flags_stay_whole_and_a_command_is_copied_exactly(browser, photos):
    run = foveal.train(**TINY, data=photos, steps=2, out="it's  <b>")
    rewrite(run.path, [(1, 50, 1), (2, 60, 1), (3, 70, 1)])
    write_report([read_record(run.path)], run.path / "report.html")
    page = browser.new_page()
    page.goto((run.path / "report.html").resolve().as_uri())
    for width in range(300, 700, 9):
        page.set_viewport_size({"width": width, "height": 700})
        assert page.locator(".flag").evaluate_all(
            "flags => flags.map(flag => flag.getClientRects().length)"
        ) == [1, 1, 1, 1, 1]
    page.click("pre")
    copied = shlex.split(page.evaluate("getSelection().toString()"))
    assert copied == ["foveal", "resume", str(run.path.resolve()), "--extend", "--steps", "6"]
