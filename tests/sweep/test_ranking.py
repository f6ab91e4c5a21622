"""The ranking's statistics, against SciPy and against settings that are known to be equal."""

from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from foveal.registry import get_spec
from foveal.reporting.history import History
from foveal.reporting.ranking import Entry, Ranking
from foveal.reporting.record import Record, Summary
from foveal.reporting.report_data import ReportData
from foveal.reporting.significance import over_folds, over_seeds
from foveal.reporting.sweep_page import sweep_page, sweep_table


def entry(name, score, task="classification", count=1000, **repeat):
    spec = get_spec(task)
    metrics = {spec.metrics[0].key: float(score), "count": count}
    summary = Summary(status="finished", steps=1, metrics=metrics, timings={})
    history = History(Path("none"), spec.metrics)
    record = Record(name, Path(name).resolve(), repeat, summary, history, ReportData(), spec)
    return Entry(name, {"kind": name, **repeat}, "finished", record)


def seeds(name, scores, **more):
    return [entry(name, score, seed=seed, **more) for seed, score in enumerate(scores)]


def folds(name, scores, of=None):
    entries = [entry(name, x, fold=n, folds=of or len(scores)) for n, x in enumerate(scores, 1)]
    return [each._replace(values={"kind": name, "fold": each.values["fold"]}) for each in entries]


def verdicts(entries):
    return {row[0].removeprefix("kind="): row[-1] for row in Ranking(entries).rows()[1:]}


@pytest.mark.parametrize("sizes", [(2, 2), (3, 7), (10, 4)])
def test_seeds_are_compared_as_scipy_does(sizes):
    rng = np.random.default_rng(0)
    first, second = rng.normal(1, 1, sizes[0]), rng.normal(0, 3, sizes[1])
    ours = over_seeds(first.tolist(), second.tolist())
    interval = stats.ttest_ind(first, second, equal_var=False).confidence_interval(0.95)
    margin = ours.margin(0.05)
    assert (ours.mean - margin, ours.mean + margin) == pytest.approx(tuple(interval))


@pytest.mark.parametrize("count", [2, 5, 10])
def test_folds_are_paired_as_scipy_does_and_widened_for_their_overlap(count):
    first, second = np.random.default_rng(0).normal(size=(2, count))
    ours = over_folds(dict(enumerate(first.tolist())), dict(enumerate(second.tolist())), count)
    low, high = stats.ttest_rel(first, second).confidence_interval(0.95)
    # Nadeau and Bengio replace 1 / k by 1 / k + validation size / training size.
    widening = np.sqrt(1 + count / (count - 1))
    assert ours.mean == pytest.approx((low + high) / 2)
    assert ours.margin(0.05) == pytest.approx((high - low) / 2 * widening)


def test_among_equal_settings_a_given_one_is_rarely_called_worse():
    rng, worse = np.random.default_rng(0), 0
    for scores in rng.normal(80, 1, (200, 6, 3)):
        runs = [each for n, own in enumerate(scores) for each in seeds(str(n), own)]
        worse += [*verdicts(runs).values()].count("worse")
    assert 0 < worse / (200 * 6) < 0.025


def test_settings_are_ranked_by_their_means_and_told_from_noise():
    runs = seeds("far", [60, 61, 62]) + seeds("near", [78, 83, 79]) + seeds("best", [80, 81, 82])
    ranking = Ranking(runs)
    assert ranking.rows()[1][:4] == ["kind=best", "81.00", "1.00", "3"]
    assert [*verdicts(runs).items()] == [
        ("best", "leads"),
        ("near", "within the noise"),
        ("far", "worse"),
    ]
    assert "1 other setting is within the noise" in ranking.headline()
    assert "beyond the noise" in Ranking(runs[:3] + runs[6:]).headline()


def test_the_lowest_error_leads():
    runs = seeds("high", [5, 5.1], task="regression") + seeds("low", [1, 1.1], task="regression")
    assert [*verdicts(runs).items()] == [("low", "leads"), ("high", "worse")]


def test_a_steady_gain_on_uneven_folds_is_found():
    scores = np.array([60, 90, 70, 80, 65])
    runs = folds("a", scores) + folds("b", scores + np.array([2, 2.2, 1.9, 2.1, 1.8]))
    assert verdicts(runs) == {"b": "leads", "a": "worse"}


def test_a_setting_does_not_lead_by_lacking_the_hard_fold():
    assert [*verdicts(folds("part", [89, 88], of=3) + folds("all", [90, 90, 50]))] == [
        "all",
        "part",
    ]


def test_seeds_that_agree_by_chance_on_few_images_prove_nothing():
    runs = seeds("a", [90, 90], count=10) + seeds("b", [80, 80], count=10)
    assert verdicts(runs)["b"] == "within the noise"


def test_copies_of_a_run_are_no_evidence():
    runs = seeds("a", [90]) * 3 + seeds("b", [10]) * 3
    assert verdicts(runs)["b"] == "too few runs"
    assert "same seed" in " ".join(Ranking(runs).remarks())


def test_single_runs_get_no_verdict():
    runs = seeds("a", [90]) + seeds("b", [10])
    assert verdicts(runs)["b"] == "too few runs"
    assert "may be luck" in Ranking(runs).headline()


@pytest.mark.parametrize(
    ("change", "remark"),
    [({"validation": "other"}, "not all validated on the same"), ({"training": "x"}, "changed?")],
)
def test_runs_on_other_samples_are_pointed_out(change, remark):
    first, second = seeds("a", [1, 2]), seeds("b", [3, 4])
    assert remark not in " ".join(Ranking(first + second).remarks())
    assert remark in " ".join(Ranking(first + [e._replace(**change) for e in second]).remarks())


def test_values_and_errors_stay_text():
    failed = Entry("run", {"kind": "=1+1", "seed": -1}, "failed", error="@<script>\x1b[2J")
    runs = [*seeds("<img src=x>", [-0.5]), failed]
    assert sweep_table(runs).splitlines()[1:] == [
        "<img src=x>,<img src=x>,0,finished,-0.5,1000,1,,,",
        r"run,'=1+1,-1,failed,,,,,,'@<script>\x1b[2J",
    ]
    page = sweep_page("<i>", Ranking(runs), Path())
    assert "&lt;img src=x&gt;" in page
    assert not any(raw in page for raw in ("<img src=x", "<script>", "<i>"))
