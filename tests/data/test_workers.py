"""Whatever a worker was doing when it died, loading ends, and the error names the death."""

import multiprocessing
import os
import signal
import sys
import time
from contextlib import closing
from multiprocessing import resource_sharer

import pytest
import torch

from foveal.data import workers
from foveal.data.loader import load_batches
from foveal.data.source import Loaded, Source, in_order
from foveal.errors import RunError

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the mishaps are Linux's")


@pytest.fixture(autouse=True)
def _little_patience(monkeypatch):
    monkeypatch.setattr(workers, "_SECONDS_UNTIL_BLOCKED", 0.2)


class Numbers(Source):
    """Calls `mishap` before it loads sample 2, and adds `extra` to every batch."""

    def __init__(self, mishap=None, extra=None):
        self.mishap, self.extra = mishap, extra

    def __len__(self):
        return 12

    def load(self, request):
        if self.mishap and request.indices[0] == 2:
            self.mishap()
        return Loaded((self.extra, torch.from_numpy(request.indices)), {})


class SlowToUnpack:
    def __reduce__(self):
        return time.sleep, (0.5,)


def batches_of(source):
    return closing(load_batches(source, in_order(len(source), 1), 2, torch.device("cpu")))


def be_killed():
    os.kill(os.getpid(), signal.SIGKILL)


def give_up():
    os._exit(3)


def hang_up_then_be_killed():
    """A killed process closes its sockets a moment before it is reported dead."""
    time.sleep(0.2)
    resource_sharer.stop()
    time.sleep(1)
    be_killed()


def be_killed_holding_the_loaders_lock():
    frame = sys._getframe()
    while frame.f_code.co_name != "_worker_loop":
        frame = frame.f_back
    frame.f_locals["done_event"]._cond.acquire()
    be_killed()


def lose_the_network():
    raise ConnectionResetError("Connection reset by peer")


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (Numbers(be_killed), "was killed by SIGKILL"),
        (Numbers(give_up), "ended with status 3"),
        (Numbers(hang_up_then_be_killed, SlowToUnpack()), "was killed by SIGKILL"),
        (Numbers(be_killed_holding_the_loaders_lock), "was killed by SIGKILL"),
    ],
    ids=["killed", "exited", "still dying", "holding a lock"],
)
def test_a_dead_worker_is_named(source, cause):
    with pytest.raises(RunError, match=f"worker died: it {cause}"), batches_of(source) as batches:
        list(batches)


@pytest.mark.parametrize("extra", ["", "x" * 10**6], ids=["idle", "in mid-message"])
def test_a_death_interrupts_nothing_and_is_named_when_a_batch_is_missed(extra):
    others = set(multiprocessing.active_children())
    with batches_of(Numbers(extra=extra)) as batches:
        next(batches)
        time.sleep(0.5)  # A message too long for the pipe is half written by now.
        for worker in set(multiprocessing.active_children()) - others:
            worker.kill()
        time.sleep(0.1)
        with pytest.raises(RunError, match="worker died"):
            list(batches)


def test_a_datasets_own_error_is_not_blamed_on_the_worker():
    with pytest.raises(ConnectionResetError), batches_of(Numbers(lose_the_network)) as batches:
        list(batches)


def test_no_worker_outlives_a_loader_that_is_left_early():
    others = set(multiprocessing.active_children())
    with batches_of(Numbers()) as batches:
        next(batches)
    assert set(multiprocessing.active_children()) == others
