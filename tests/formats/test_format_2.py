"""A stopped run in format 2: a regression probe on an input that is not square, beside its data
and the summary that it finished with. It is never regenerated."""

import json
import shutil
from pathlib import Path

import pytest

import foveal
from tests.support import summary_of


@pytest.fixture(autouse=True)
def _stored(_in_own_folder):
    shutil.copytree(Path(__file__).with_name("2"), ".", dirs_exist_ok=True)


@pytest.mark.parametrize("folder", ["run/best", "run/last"])
def test_a_stored_model_scores_as_it_did(folder, cli):
    scores = json.loads(cli("eval", folder, "--json", "--device", "cpu").out)
    assert scores == pytest.approx(summary_of("run")["metrics"], rel=1e-4)
    assert foveal.load(folder).classes == ("mass", "tilt")


def test_a_stored_run_reports_and_resumes_to_the_same_end(cli):
    assert cli("report", "run").status == 0
    assert "Resuming after step 4" in cli("resume", "run", "--data", "data").err
    finished = json.loads(Path("finished.json").read_text())
    assert summary_of("run")["metrics"] == pytest.approx(finished["metrics"], rel=1e-3)
