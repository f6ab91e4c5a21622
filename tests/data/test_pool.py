"""Workers start once, serve every pass, and never outnumber the batches."""

import multiprocessing
import sys
from contextlib import closing
from itertools import islice
from multiprocessing.process import BaseProcess

import psutil
import pytest
import torch

import foveal
from foveal.data.loading.dataset import BatchDataset, Loaded, in_order
from foveal.data.loading.loader import Loader
from tests.processes import is_alive, started, wait_until
from tests.support import TINY, StopAt, assert_same_run

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="they count on fork")


class Numbers(BatchDataset):
    def __init__(self, first, count, bad=None):
        self.first, self.count, self.bad = first, count, bad

    def __len__(self):
        return self.count

    def load(self, request):
        if request.indices[0] == self.bad:
            raise ZeroDivisionError
        return Loaded(self.first + int(request.indices[0]), {})


@pytest.fixture
def starts(monkeypatch):
    """The processes that have been started."""
    seen, start = [], BaseProcess.start
    monkeypatch.setattr(BaseProcess, "start", lambda own: (seen.append(own), start(own))[1])
    return seen


@pytest.fixture
def loader():
    with closing(Loader(torch.device("cpu"))) as loader:
        yield loader


@pytest.fixture(params=["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def _any_start_method(request):
    before = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method(request.param, force=True)
    yield
    multiprocessing.set_start_method(before, force=True)


def numbers(loader, source, workers=2):
    batches = loader.batches(source, in_order(len(source), 1), workers)
    return (loaded.batch for loaded in batches)


@pytest.mark.parametrize(("batches", "expected"), [(0, 0), (1, 0), (2, 2), (9, 3)])
def test_workers_never_outnumber_the_batches(loader, starts, batches, expected):
    assert [*numbers(loader, Numbers(0, batches), 3)] == [*range(batches)]
    assert len(starts) == expected


@pytest.mark.usefixtures("_any_start_method")
def test_a_paused_pass_goes_on_after_others_with_the_same_workers(loader, starts):
    announced, later = Numbers(100, 7), Numbers(200, 3)
    loader.expect(announced, 7)
    training, seen = numbers(loader, Numbers(0, 30)), []
    for length, other in [(1, announced), (2, later), (9, announced), (17, later), (1, later)]:
        seen += islice(training, length)
        assert [*numbers(loader, other)] == [*range(other.first, other.first + len(other))]
    assert (seen, [*training], len(starts)) == ([*range(30)], [], 2)


def test_a_late_dataset_that_does_not_pickle_gets_new_workers(loader, starts):
    training, late = numbers(loader, Numbers(0, 9)), Numbers(100, 4, bad=lambda: None)
    assert (next(training), [*numbers(loader, late)]) == (0, [100, 101, 102, 103])
    assert ([*training], len(starts)) == ([*range(1, 9)], 4)


def test_an_error_waits_for_the_pass_and_the_batch_that_it_belongs_to(loader):
    training = numbers(loader, Numbers(0, 9, bad=2))
    assert (next(training), [*numbers(loader, Numbers(100, 3))]) == (0, [100, 101, 102])
    assert next(training) == 1
    with pytest.raises(ZeroDivisionError):
        next(training)


@pytest.mark.usefixtures("_any_start_method")
def test_a_run_starts_its_workers_once_and_they_change_no_bit(photos, starts, monkeypatch):
    monkeypatch.setattr("foveal.inference.resources._PIXELS_IN_A_PASS", 16 * 65**2)
    recipe = TINY | {"data": photos, "image_size": 65, "ema": {"decay": 0.5}}
    recipe |= {"steps": 4, "eval_every": 2, "batch_size": 4}
    unbroken = foveal.train(**recipe, workers=2, out="unbroken")
    assert len(starts) == 2
    assert not any(worker.is_alive() for worker in starts)
    foveal.train(**recipe, workers=0, out="broken", hooks=[StopAt(3)])
    assert_same_run(foveal.train(out="broken", workers=1), unbroken)


def test_predicting_one_image_starts_no_worker(photos, starts):
    model = foveal.load(foveal.train(**TINY, data=photos, steps=1), workers=4, batch_size=6)
    assert (len(model.predict([photos / "val/red/0.png"])), len(starts)) == (1, 0)
    assert (len(model.predict(photos / "val")), len(starts)) == (12, 2)


ORPHANS = """
import time, torch
from foveal.data.loading.loader import load_batches
from foveal.data.loading.dataset import BatchDataset, Loaded, in_order

class Long(BatchDataset):
    def __len__(self): return 9
    def load(self, request): return Loaded("x" * 10**6, {})

batches = load_batches(Long(), in_order(9, 1), 2, torch.device("cpu"))
print(len(next(batches).batch), flush=True)
time.sleep(600)
"""


@pytest.mark.slow
def test_workers_end_with_a_killed_parent_even_in_mid_message():
    with started(sys.executable, "-c", ORPHANS) as process:
        assert process.stdout.readline() == "1000000\n"
        workers = psutil.Process(process.pid).children()
        process.kill()
        try:
            wait_until(lambda: not any(map(is_alive, workers)))
        finally:
            for worker in filter(is_alive, workers):
                worker.kill()
    assert len(workers) == 2
