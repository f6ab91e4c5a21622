"""A sweep with two finished runs, a stopped one and a waiting one, beside its data and the table
that it finished with. The data has moved since. It is never regenerated."""

import csv
import shutil
from pathlib import Path

import pytest

from tests.sweep_support import table_of, train_in_this_process

COMMAND = """sweep --data data --model small_cnn --model-args width=4 depth=2 --image-size 12
    --batch-size 8 --device cpu --steps 6 --eval-every 3 --over lr=0.01,0.1 --folds 2 --out sweep"""


def test_a_stored_sweep_reports_and_continues_to_the_same_end(cli, monkeypatch):
    shutil.copytree(Path(__file__).with_name("sweep"), ".", dirs_exist_ok=True)
    stored = table_of("sweep")
    assert cli("report", "sweep").status == 0
    assert [row["status"] for row in table_of("sweep").values()] == [
        row["status"] for row in stored.values()
    ]
    trained = train_in_this_process(monkeypatch)
    outcome = cli(*COMMAND.split())
    assert (outcome.status, trained) == (0, ["lr=0.01_fold=2", "lr=0.1_fold=2"])
    assert "Resuming after step 4" in outcome.err
    # The waiting run is a new one, and takes the defaults of its day.
    for row in [*csv.DictReader(Path("finished.csv").read_text().splitlines())][:3]:
        loss = table_of("sweep")[row["run"]]["loss"]
        assert float(loss) == pytest.approx(float(row["loss"]), rel=1e-3)
