"""A Vim run that began with the fused kernels and was stopped, beside the summary that it finished
with. Its data is the stored sweep's. It is never regenerated."""

import json
import shutil
from pathlib import Path
from unittest.mock import Mock

import pytest

from foveal.ops.mixer import on_numba
from tests.support import summary_of

HERE = Path(__file__).parent


def test_a_fused_run_resumes_fused_to_the_same_end(cli, monkeypatch):
    shutil.copytree(HERE / "vim", ".", dirs_exist_ok=True)
    monkeypatch.setattr(on_numba, "backward", backward := Mock(wraps=on_numba.backward))
    assert "Resuming after step 4" in cli("resume", "run", "--data", HERE / "sweep/data").err
    assert backward.call_count == 2  # One for each step that was left.
    finished = json.loads(Path("finished.json").read_text())
    assert summary_of("run")["metrics"] == pytest.approx(finished["metrics"], rel=1e-3)
