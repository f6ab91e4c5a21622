import re
import runpy
import subprocess
import sys

import pytest

import foveal
from foveal.cli import COMMANDS
from tests.support import REPOSITORY


def test_every_public_name_resolves():
    assert all(getattr(foveal, name) for name in foveal.__all__)


@pytest.mark.parametrize("command", ["", *COMMANDS])
def test_help_does_not_wait_for_torch(command):
    arguments = [sys.executable, "-X", "importtime", "-m", "foveal", *command.split(), "--help"]
    done = subprocess.run(arguments, capture_output=True, text=True, check=True)
    assert "usage" in done.stdout
    assert not re.search(r"\| +(torch|numpy)$", done.stderr, re.MULTILINE)


def test_the_example_learns(capsys):
    runpy.run_path(REPOSITORY / "examples" / "own_model.py", run_name="__main__")
    error = re.search(r"Off by ([\d.]+)", capsys.readouterr().out)[1]
    assert float(error) < 1  # Guessing is off by 3.2.
