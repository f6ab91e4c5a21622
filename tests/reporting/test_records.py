"""Reading a run folder: long runs, damaged files and missing ones."""

import json
import re
import shutil
from pathlib import Path

import pytest

import foveal
from foveal.training.run_report import RunReport
from tests.reporting.stored import page_of
from tests.support import REPOSITORY, TINY, StopAt, summary_of

DEEP = "[" * 1000 + "]" * 1000
WRONG = [None, "x", [], [[]], {}, {"a": None}, {"a": "x"}, -1, 1e308, 10**400, float("nan")]


@pytest.fixture
def run():
    stored = REPOSITORY / "tests/formats/54e9e3a/classification/finished"
    return Path(shutil.copytree(stored, "run"))


def test_each_line_is_parsed_once_and_the_live_report_equals_the_offline_one(run, cli, monkeypatch):
    parsed, loads = [], json.loads
    monkeypatch.setattr(json, "loads", lambda text: parsed.append(text) or loads(text))
    report, summary = RunReport(run, {"model": "", "data": ""}, None, dict), summary_of(run)
    lines = [{"step": n, "epoch": n / 9, "loss": 1 + (n == 2000) * 1e4} for n in range(5000)]
    text = "".join(f"{json.dumps(line)}\n" for line in lines)
    for tenth in range(1, 11):  # Most of these end halfway through a line.
        (run / "metrics.jsonl").write_text(text[: len(text) * tenth // 10])
        report.write(summary)
    assert len(parsed) < 5100

    live = (run / "report.html").read_text(encoding="utf-8")
    assert page_of(cli, run) == live
    (curve,) = re.findall(r'<polyline points="(.*?)"', live)
    assert 150 <= len(curve.split()) <= 300
    assert len({point.partition(",")[2] for point in curve.split()}) == 2  # The spike shows.


def test_a_resumed_run_reports_as_it_does_offline(photos, cli):
    settings = TINY | {"data": photos, "steps": 6, "eval_every": 2, "log_every": 1, "out": "a"}
    foveal.train(**settings, hooks=[StopAt(3)])
    with Path("a/metrics.jsonl").open("a") as file:  # As if it had been killed after its save.
        file.write('{"step": 4, "epoch": 1, "loss": 99}\n')
    foveal.train(**settings)
    live = Path("a/report.html").read_text(encoding="utf-8")
    assert page_of(cli, "a") == live


@pytest.mark.parametrize("name", ["summary.json", "findings.json"])
@pytest.mark.parametrize(
    "text", ["[]", "", DEEP, f'{{"facts": {DEEP}}}', '{"facts": 1}'], ids=range(5)
)
def test_a_damaged_file_is_named(name, text, run, cli):
    (run / name).write_text(text)
    outcome = cli("report", run)
    assert (outcome.status != 0, name in outcome.err) == (True, True)


def test_an_empty_summary_is_named_with_the_cure(run, cli):
    (run / "summary.json").write_text("{}")
    assert "summary.json is damaged (status is missing). Delete" in cli("report", run).err


def spoilt(value):
    """Yields copies in which one value, at any depth, is wrong."""
    yield from WRONG
    if isinstance(value, dict):
        for key, item in value.items():
            yield from (value | {key: wrong} for wrong in spoilt(item))
            yield {other: value[other] for other in value.keys() - {key}}
    elif isinstance(value, list) and value:
        for index in range(1 if isinstance(value[0], list) else len(value)):
            for wrong in spoilt(value[index]):
                yield [*value[:index], wrong, *value[index + 1 :]]


@pytest.mark.parametrize("name", ["summary.json", "findings.json", "metrics.jsonl"])
def test_no_wrong_value_gives_a_traceback(name, run):
    from foveal.reporting.page import comparison_page, run_page
    from foveal.training.run_report import read_record

    if name == "metrics.jsonl":
        (run / "summary.json").unlink()
        value = json.loads((run / name).read_text().splitlines()[-1])
    else:
        value = json.loads((run / name).read_text())
    if name == "findings.json":
        value["suspects"] = [["a.png", "red", "blue", 0.9, None]]
    for wrong in spoilt(value):
        (run / name).write_text(json.dumps(wrong) + "\n")
        try:
            record = read_record(run)
        except foveal.InputError as error:
            assert name in str(error)  # noqa: PT017
        else:
            assert run_page(record)
            assert comparison_page([record])


def test_damaged_lines_are_passed_over(run, cli):
    before = page_of(cli, run)
    damage = f'{DEEP}\n3\n{{"loss": 1}}\n\xff\0\n'.encode("latin-1")
    (run / "metrics.jsonl").write_bytes(damage + (run / "metrics.jsonl").read_bytes())
    assert page_of(cli, run) == before


def test_a_report_needs_only_the_recipe(run, cli):
    Path("bare").mkdir()
    shutil.copy(run / "recipe.toml", "bare")
    assert "Nothing has been scored" in page_of(cli, "bare")


def test_label_errors_stored_without_pictures_borrow_those_of_the_mistakes(run, cli):
    findings = json.loads((run / "findings.json").read_text())
    findings["galleries"] = [["Mistakes", [[findings["batch"][1][0][0], "", "", "a.png"]], False]]
    findings["suspects"] = [[name, "red", "blue", 0.9] for name in ("a.png", "b.png")]
    (run / "findings.json").write_text(json.dumps(findings))
    suspects = page_of(cli, run).partition("Likely label errors")[2].partition("<h2>")[0]
    assert (suspects.count("<img "), "b.png" in suspects) == (1, True)
