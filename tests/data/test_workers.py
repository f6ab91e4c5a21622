"""Whatever a worker was doing when it died, loading ends, and the error names the death."""

import errno
import multiprocessing
import os
import pickle
import runpy
import signal
import sys
import time
from contextlib import closing, nullcontext
from functools import partial
from multiprocessing import resource_sharer

import pytest
import torch
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from foveal.data.loading import workers
from foveal.data.loading.dataset import BatchDataset, Loaded, UserDataset, in_order
from foveal.data.loading.loader import load_batches
from foveal.data.names import Names
from foveal.errors import RunError

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the mishaps are Linux's")


@pytest.fixture(autouse=True)
def _little_patience(monkeypatch):
    monkeypatch.setattr(workers, "_SECONDS_UNTIL_BLOCKED", 0.2)


class Numbers(BatchDataset):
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


def leave_quietly():
    os._exit(0)


def be_killed_by_a_nameless_signal():
    os.kill(os.getpid(), 40)


def run_out_of_shared_memory():
    import resource

    resource.setrlimit(resource.RLIMIT_FSIZE, (1, 1))


def hang_up_then(end):
    """A dying process closes its sockets a moment before it is reported dead."""
    time.sleep(0.2)
    resource_sharer.stop()
    time.sleep(1)
    end()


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
        (Numbers(leave_quietly), "ended with status 0"),
        (Numbers(be_killed_by_a_nameless_signal), "was killed by signal 40"),
        (Numbers(partial(hang_up_then, be_killed), SlowToUnpack()), "was killed by SIGKILL"),
        (Numbers(partial(hang_up_then, leave_quietly), SlowToUnpack()), "ended with status 0"),
        (Numbers(be_killed_holding_the_loaders_lock), "was killed by SIGKILL"),
    ],
    ids=[
        "killed",
        "exited",
        "exited with 0",
        "nameless signal",
        "still dying",
        "still exiting",
        "holding a lock",
    ],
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


def test_a_batch_that_cannot_be_shared_is_an_error():
    source = Numbers(run_out_of_shared_memory)
    with pytest.raises(RunError, match="could not hand over"), batches_of(source) as batches:
        list(batches)


@pytest.fixture
def _spawning():
    before = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method("spawn", force=True)
    yield
    multiprocessing.set_start_method(before, force=True)


class SignalledAtStart(Numbers):
    """A spawned worker gets the signal while it unpacks this source."""

    def __init__(self, number):
        self.first = Raises(number)
        super().__init__(extra="x" * 10**6)


class Raises:
    def __init__(self, number):
        self.number = int(number)

    def __reduce__(self):
        return signal.raise_signal, (self.number,)


@pytest.mark.slow
@pytest.mark.usefixtures("_spawning")
@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT"])
def test_a_stop_signal_spares_a_worker_that_is_still_starting(name):
    with batches_of(SignalledAtStart(signal.Signals[name])) as batches:
        assert [int(loaded.batch[1]) for loaded in batches] == list(range(12))


class EndsAtStart:
    def __reduce__(self):
        return os._exit, (5,)


@pytest.mark.slow
@pytest.mark.usefixtures("_spawning")
def test_loading_ends_if_spawned_workers_cannot_start():
    source = Numbers(extra=(EndsAtStart(), "x" * 10**6))
    with pytest.raises(RunError, match="ended with status 5"), batches_of(source) as batches:
        list(batches)


def hang_up():
    signal.raise_signal(signal.SIGHUP)


def test_a_dropped_terminal_spares_the_workers():
    with batches_of(Numbers(hang_up)) as batches:
        assert len(list(batches)) == 12


@pytest.mark.parametrize("mishap", [None, lose_the_network])
@pytest.mark.parametrize("part", ["function", "attribute"])
def test_the_stock_loader_serves_if_torchs_private_parts_change(part, mishap, monkeypatch):
    if part == "function":
        monkeypatch.setitem(sys.modules, "torch.utils.data._utils.signal_handling", None)
    else:
        monkeypatch.setattr(workers, "_PRIVATE_PARTS", ["_renamed"])
    others = set(multiprocessing.active_children())
    outcome = pytest.raises(ConnectionResetError) if mishap else nullcontext()
    with outcome, batches_of(Numbers(mishap)) as batches:
        assert [int(loaded.batch[1]) for loaded in batches] == list(range(12))
    assert set(multiprocessing.active_children()) == others


def test_the_import_needs_none_of_torchs_private_parts(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch.utils.data._utils.signal_handling", None)
    runpy.run_path(workers.__file__)


def test_full_shared_memory_is_named_when_names_are_shared():
    import resource

    names, limits = Names.of(["a.jpg"]), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1, limits[1]))
    try:
        with pytest.raises(RunError, match="Shared memory"):
            pickle.dumps(names)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_full_shared_memory_is_named_when_workers_start(monkeypatch):
    def no_space(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr("_multiprocessing.SemLock", no_space)
    with pytest.raises(RunError, match="Shared memory"), batches_of(Numbers()) as batches:
        list(batches)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_tensors_on_an_accelerator_are_not_sent_to_workers(device):
    tensors = TensorDataset(torch.zeros(4, 2, device=device), torch.zeros(4))
    for dataset in (tensors, ConcatDataset([Subset(tensors, [0, 1])]), list(tensors)):
        assert UserDataset(dataset).suits_workers == (device == "cpu")


def test_a_datasets_own_error_is_not_blamed_on_the_worker():
    with pytest.raises(ConnectionResetError), batches_of(Numbers(lose_the_network)) as batches:
        list(batches)


def test_no_worker_outlives_a_loader_that_is_left_early():
    others = set(multiprocessing.active_children())
    with batches_of(Numbers()) as batches:
        next(batches)
    assert set(multiprocessing.active_children()) == others
