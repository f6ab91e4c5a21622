"""Runs stored by earlier releases. They are never regenerated: a release that cannot open one
needs a migration. Each folder is a stopped run, beside the weights that it finished with."""

import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file

import foveal
from tests.support import assert_same_weights, lines_of, summary_of, weights_of

HERE = Path(__file__).parent


@pytest.fixture(params=["1"])
def stored(request):
    return Path(shutil.copytree(HERE / request.param, request.param))


def test_a_stored_model_scores_as_it_did(stored):
    scores = foveal.load(stored / "best").evaluate("builtin:digits")
    assert scores == pytest.approx(summary_of(stored)["metrics"], abs=1e-4)


def test_a_stored_checkpoint_resumes_to_the_same_weights(stored, cli):
    done = cli("resume", stored)
    assert "Resuming after step 40" in done.err
    assert_same_weights(
        weights_of(stored), load_file(HERE / f"{stored}-finished.safetensors"), 1e-4
    )
    assert [line["step"] for line in lines_of(stored, "lr")] == [10, 20, 30, 40, 44]


def test_a_stored_recipe_trains_the_same_run(stored):
    run = foveal.train(stored / "recipe.toml")
    assert lines_of(run, "lr")[0]["loss"] == pytest.approx(
        lines_of(stored, "lr")[0]["loss"], abs=1e-3
    )


def test_a_later_format_asks_for_an_upgrade(stored):
    config = stored / "best" / "config.json"
    config.write_text(config.read_text().replace('"format": 1', '"format": 99'))
    with pytest.raises(foveal.InputError, match="Upgrade foveal"):
        foveal.load(stored)
