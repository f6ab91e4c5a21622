"""A sweep whose runs each search for their method."""

from tests.support import summary_of
from tests.sweep_support import table_of, train_in_this_process
from tests.training.test_search import _tiny, pretend_clock, record_of, write_noisy  # noqa: F401


def test_each_fold_gets_the_budget_and_searches_on_its_own_images(cli, monkeypatch, request):
    steps, trained = request.getfixturevalue("pretend_clock"), train_in_this_process(monkeypatch)
    monkeypatch.setattr("foveal.training.search.measuring.Pilots.error", lambda *_: 0.1)
    flags = ("--data", write_noisy("data", 70), "--device", "cpu", "--precision", "fp32")
    command = ("sweep", *flags, "--budget", 1, "--folds", 2, "--out", "s")
    outcome = cli(*command)
    assert outcome.status == 0, outcome.err
    assert 60 < steps[0] <= 120
    for name, row in table_of("s").items():
        assert summary_of(f"s/{name}")["metrics"]["count"] == 8
        assert float(row["top1"]) == max(each["score"] for each in record_of(f"s/{name}")["trials"])
    assert "searched for its own method" in outcome.out
    assert (cli(*command).out, len(trained)) == (outcome.out, 2)
