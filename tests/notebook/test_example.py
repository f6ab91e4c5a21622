import json
import re
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

from tests.notebook_support import Shown, own_kernel
from tests.processes import PATIENCE
from tests.support import REPOSITORY, summary_of

EXAMPLE = REPOSITORY / "examples/getting_started.ipynb"


def test_the_example_is_stored_without_outputs():
    notebook = nbformat.read(EXAMPLE, nbformat.NO_CONVERT)
    nbformat.validate(notebook)
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in notebook.cells)


@pytest.mark.slow
def test_the_example_runs_offline_and_learns(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    notebook = nbformat.read(EXAMPLE, nbformat.NO_CONVERT)
    with own_kernel() as manager:
        NotebookClient(notebook, manager, timeout=PATIENCE).execute(cleanup_kc=True)
    nbformat.write(notebook, "executed.ipynb")
    assert Path("executed.ipynb").stat().st_size < 100_000
    outputs = {cell.id: cell.get("outputs") for cell in notebook.cells}

    assert "classification" in outputs["check"][-1].data["text/plain"]
    (training,) = outputs["train"]
    assert "Finished" in training.data["text/plain"]
    top1 = summary_of("runs/digits")["metrics"]["top1"]
    (run,), (predictions,), (answers,) = outputs["run"], outputs["predict"], outputs["answers"]
    assert top1 > 95
    assert f"{top1:.4g}" in Shown(run.data).texts
    assert len(Shown(run.data).files) == 2
    assert [each.size for each in Shown(predictions.data).pictures] == [(8, 8)] * 12
    assert int(re.match(r"(\d+) of 12", answers.text)[1]) >= 10
    assert Path("digits.onnx").is_file()
    assert "stderr" not in json.dumps(outputs)
