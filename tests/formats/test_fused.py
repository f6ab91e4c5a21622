"""The best model of a search, on a tiny backbone, beside its search.json and the
answers that it gave for the images of format 2. It is never regenerated."""

import json
from pathlib import Path

import pytest

import foveal
from foveal.reporting.search_record import SearchRecord

HERE = Path(__file__).parent


def test_a_stored_fused_probe_answers_as_it_did():
    expected = json.loads((HERE / "fused/answers.json").read_text())
    paths = [HERE / "2/data" / name for name in expected]
    answers = foveal.load(HERE / "fused/best").predict(paths)
    assert [each.values for each in answers] == [
        pytest.approx(v, rel=1e-4) for v in expected.values()
    ]


def test_a_stored_search_lists_its_trials():
    record = SearchRecord.read(HERE / "fused/search.json")
    assert (record.is_finished, record.metric, len(record.rows())) == (True, "mae", 5)
