import gc
import os
import shutil
from contextlib import nullcontext

import pytest
import torch

import foveal
from foveal.cli import main
from tests.pretend_gpu import pretend_gpu
from tests.referring_support import tiny_cgformer, write_mask_table, write_text_encoder
from tests.support import Outcome, write_class_folders


def pytest_addoption(parser):
    parser.addoption(
        "--pretend-gpu",
        action="store_true",
        help="run GPU tests, but for kernels, on a pretend GPU",
    )


def pytest_collection_finish():
    # Otherwise every full collection walks the million objects that the imports have made.
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(autouse=True)
def _with_gpu(request):
    is_wanted = request.node.get_closest_marker("gpu")
    can_pretend = request.config.option.pretend_gpu and request.path.parent.name != "ops"
    with pretend_gpu() if is_wanted and can_pretend else nullcontext():
        if is_wanted and not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")
        yield


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FOVEAL_CACHE", str(tmp_path / ".cache"))
    # The suite runs on several processes, and tiny models gain nothing from threads.
    torch.set_num_threads(1)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


@pytest.fixture(autouse=True)
def _without_waiting_for_the_disk(monkeypatch):
    """Only a power cut could show the difference. Commands in real processes still wait."""
    monkeypatch.setattr(os, "fsync", os.fstat)


@pytest.fixture(autouse=True)
def _seeded():
    """A test's random inputs must not depend on which tests its process ran before."""
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """Three colours, 36 images to train on and 12 to validate. Tests must not change it."""
    root = tmp_path_factory.mktemp("data") / "photos"
    write_class_folders(root / "train", {"red": 12, "green": 12, "blue": 12})
    write_class_folders(root / "val", {"red": 4, "green": 4, "blue": 4}, seed=1)
    return root


@pytest.fixture
def cli(capsys):
    """The command, run in this process."""

    def run(*arguments):
        capsys.readouterr()
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as exit:
            status = exit.code
        return Outcome(status, *capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def text_encoder(tmp_path_factory):
    return write_text_encoder(tmp_path_factory.mktemp("text"))


@pytest.fixture(scope="session")
def segmenter(tmp_path_factory, text_encoder):
    """A trained run, and its table. Tests must change neither."""
    root = tmp_path_factory.mktemp("segmenter")
    table = write_mask_table(root / "data")
    torch.set_num_threads(1)
    settings = tiny_cgformer(text_encoder) | {"steps": 60, "eval_every": 30, "lr": 0.01}
    return foveal.train(**settings, data=table, out=root / "run"), table


@pytest.fixture
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if chromium is None and "FOVEAL_REQUIRE_CHROMIUM" not in os.environ:
        pytest.skip("needs Chromium")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)
