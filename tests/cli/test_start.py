"""What a prediction leaves unimported, in a new interpreter."""

import gc
import subprocess
import sys

import pytest

import foveal
from tests.support import REPOSITORY

HEAVY = {
    *("timm", "torchvision", "transformers", "huggingface_hub", "tokenizers"),
    *("torch._dynamo", "sympy", "numba", "triton", "scipy", "sklearn", "pyarrow", "pandas"),
    *("foveal.training", "foveal.engine.loop", "jinja2"),
}
PREDICT = """
import gc, sys
from foveal.cli import main
image, *models = sys.argv[1:]
assert not any(main(["predict", model, image, "--device", "cpu"]) for model in models)
assert gc.isenabled() and gc.get_freeze_count() > 10_000
print(*sys.modules)
"""
STORED = REPOSITORY / "tests/formats"


@pytest.fixture
def resnet(photos):
    fields = {"image_size": 32, "steps": 1, "batch_size": 4, "precision": "fp32"}
    return foveal.train(data=photos, model="resnet18", weights="none", **fields).path


def test_predicting_with_a_default_model_imports_no_heavy_module(resnet):
    models = [resnet, STORED / "fused", STORED / "1", STORED / "segmentation/light"]
    command = [sys.executable, "-c", PREDICT, STORED / "segmentation/scene.png", *models]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    imported = set(done.stdout.splitlines()[-1].split())
    assert "torch" in imported
    assert not HEAVY & imported


def test_a_program_that_calls_the_command_keeps_its_collector(cli):
    frozen = gc.get_freeze_count()
    assert cli("predict", STORED / "1", STORED / "segmentation/scene.png").status == 0
    assert gc.isenabled()
    assert gc.get_freeze_count() <= frozen
