"""A Triton kernel that passes its trial and fails later. Numba's kernels stand in for it."""

import random
import sys
import warnings
from functools import partial
from importlib import import_module
from types import SimpleNamespace

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from foveal.ops import backends
from tests.ops.cases import assert_near, random_dcn, random_scan

PASSES = pytest.mark.parametrize("failing", ["forward", "backward"])


def tensor_on(device):
    return SimpleNamespace(device=torch.device(device), dtype=torch.float32, numel=lambda: 1)


@pytest.fixture(autouse=True)
def _nothing_fallen_back(monkeypatch):
    monkeypatch.setattr(backends, "_fallen_back", set(), raising=False)
    monkeypatch.setattr(backends, "_self_test_results", {})


@pytest.fixture(params=["scan", "dcn"])
def broken(request, monkeypatch):
    """Makes a case whose backend is chosen as on CUDA, and whose kernel fails in one pass."""

    def make(failing, error):
        def fail(*_):
            raise error

        numba = import_module(f"foveal.ops.{request.param}.on_numba")
        kernels = {"forward": numba.forward, "backward": numba.backward, failing: fail}
        name = f"foveal.ops.{request.param}.on_triton"
        monkeypatch.setitem(sys.modules, name, SimpleNamespace(**kernels))
        monkeypatch.setattr(backends, "triton_passes_self_test", lambda *_: True)
        default = backends.choose_backend("any", None, tensor_on("cuda"))
        monkeypatch.setattr(backends, "choose_backend", lambda _, asked, __: asked or default)
        chance = random.Random(1)
        return random_scan(chance, 3, 5) if request.param == "scan" else random_dcn(chance, 4)

    return make


@PASSES
@pytest.mark.parametrize("mode", ["eager", "checkpointed", "compiled"])
def test_the_reference_takes_over_with_one_warning(broken, failing, mode):
    case = broken(failing, RuntimeError("PTX assembly aborted"))
    call = {
        "eager": case.call,
        "checkpointed": partial(checkpoint, case.call, use_reentrant=False),
        "compiled": torch.compile(case.call, fullgraph=True, backend="aot_eager"),
    }[mode]
    with pytest.warns(UserWarning, match="PTX assembly aborted") as caught:
        results = [case._replace(call=call).run(None) for _ in range(2)]
    assert sum("Triton" in str(each.message) for each in caught) == 1
    for found in results:
        assert_near(found, case.run("reference"), 2e-5)


@PASSES
@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError("full"), RuntimeError("Triton Error [CUDA]: out of memory")]
)
def test_running_out_of_memory_is_left_to_the_caller(broken, failing, error):
    case = broken(failing, error)
    for _ in range(2):
        with pytest.raises(type(error)):
            case.run(None)


@PASSES
def test_a_backend_that_was_asked_for_is_never_replaced(broken, failing):
    with pytest.raises(RuntimeError, match="no compiler"):
        broken(failing, RuntimeError("no compiler")).run("triton")


def test_a_trial_that_runs_out_of_memory_gives_no_verdict(monkeypatch):
    def trial(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setitem(backends.SELF_TESTS, "dcnv3", trial)
    with pytest.raises(torch.OutOfMemoryError):
        backends.triton_passes_self_test("dcnv3", torch.device("cpu"), torch.float32)
    assert not backends._self_test_results


def test_a_device_with_no_kernel_is_warned_of_once():
    with warnings.catch_warnings(record=True, action="always") as caught:
        for asked in ("reference", None, None):
            assert backends.choose_backend("dcnv3", asked, tensor_on("mps")) == "reference"
    assert ["no kernel for mps" in str(each.message) for each in caught] == [True]
