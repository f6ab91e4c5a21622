"""The Triton forms: on a GPU if there is one, and otherwise interpreted and compiled."""

import os
import random
import subprocess
import sys

import numpy as np
import pytest
import torch

from foveal.ops import backends
from foveal.ops.dcn.window import Window
from tests.ops.cases import assert_near, goldens, random_dcn, random_scan
from tests.support import REPOSITORY

triton = pytest.importorskip("triton")

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = "cpu" if INTERPRETED else "cuda"
runs_kernels = (
    pytest.mark.filterwarnings("ignore::RuntimeWarning") if INTERPRETED else pytest.mark.gpu
)
GOLDENS = goldens()


def scan_by_slices(scan, tensors):
    """The interpreter's scan, with the same arithmetic on whole slices and not on each number."""
    results = []
    for index in range(tensors[0].handle.data.shape[scan.axis]):
        now = [scan.to_tensor(t.handle.data.take([index], scan.axis), t.dtype) for t in tensors]
        results.append(scan.combine_fn.fn(*results[-1], *now) if results else now)
    return [
        scan.to_tensor(
            np.concatenate([part.handle.data for part in parts], scan.axis), tensor.dtype
        )
        for tensor, *parts in zip(tensors, *results, strict=True)
    ]


@pytest.fixture(autouse=INTERPRETED)
def _quick_scans(monkeypatch):
    monkeypatch.setattr("triton.runtime.interpreter.ScanOps.generic_scan", scan_by_slices)


@pytest.mark.slow
def test_in_the_interpreter():
    """The interpreter must be chosen before Triton is imported, so in another process."""
    command = [sys.executable, "-m", "pytest", "-q", __file__, "-k", "test_kernels"]
    env = os.environ | {"TRITON_INTERPRET": "1"}
    done = subprocess.run(command, env=env, cwd=REPOSITORY, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    assert "skipped" not in done.stdout


@runs_kernels
@pytest.mark.parametrize("name", GOLDENS)
def test_kernels_match_the_goldens(name):
    case, expected = GOLDENS[name]
    assert_near(case.run("triton", device=DEVICE), expected, 1e-5)


@runs_kernels
@pytest.mark.parametrize(
    ("seed", "dtype"), [*enumerate([torch.float32] * 2 + [torch.bfloat16, torch.float16])]
)
def test_kernels_equal_the_other_forms_on_odd_shapes_and_strides(seed, dtype):
    chance = random.Random(seed)
    for case in (random_scan(chance, 9, 35), *(random_dcn(chance, 5) for _ in range(3))):
        share = 2e-5 if dtype == torch.float32 else 2e-2
        assert_near(case.run("triton", dtype, DEVICE), case.run("numba", dtype), share)


@runs_kernels
def test_kernels_have_a_backward_pass_that_ignores_the_order_of_sums(monkeypatch):
    from foveal.ops.dcn import on_triton

    case, expected = GOLDENS["scale2"]
    torch.use_deterministic_algorithms(True)
    try:
        first = case.run("triton", device=DEVICE)
        monkeypatch.setattr(on_triton, "ITEMS", 8)
        assert torch.equal(case.run("triton", device=DEVICE)[1], first[1])
    finally:
        torch.use_deterministic_algorithms(False)
    assert_near(first, expected, 1e-5)


@runs_kernels
@pytest.mark.parametrize("far", [torch.nan, torch.inf, -1e19])
def test_kernels_stay_inside_the_map(far):
    case = GOLDENS["stride1"][0]
    value, offset, mask = case.inputs
    output = case._replace(inputs=[value, torch.full_like(offset, far), mask]).run(
        "triton", device=DEVICE
    )[0]
    assert (output == 0).all() if far == -1e19 else output.isnan().all()


@runs_kernels
def test_kernels_give_way_if_wrong(monkeypatch):
    from foveal.ops.dcn import on_triton

    device, forward = torch.device(DEVICE), on_triton.forward
    monkeypatch.setattr(backends, "_self_test_results", {})
    monkeypatch.setattr(on_triton, "forward", lambda *arguments: forward(*arguments).flip(1))
    with pytest.warns(UserWarning, match="results differ"):
        assert not backends.triton_passes_self_test("dcnv3", device, torch.float32)


@runs_kernels
@pytest.mark.parametrize("operator", ["selective_scan", "dcnv3"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_kernels_pass_their_self_check(operator, dtype):
    with torch.inference_mode():
        assert backends.triton_passes_self_test(operator, torch.device(DEVICE), dtype)


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:The Triton kernel")
@pytest.mark.parametrize("name", ["short", "stride1"])
def test_cuda_takes_the_kernels_by_default_and_keeps_them(name, monkeypatch):
    monkeypatch.setattr(backends, "_fallen_back", set())
    case, expected = GOLDENS[name]
    assert_near(case.run(None, device="cuda"), expected, 1e-5)
    assert all(backends._self_test_results.values())


def test_a_kernel_that_cannot_run_is_fallen_back_with_a_warning(monkeypatch):
    monkeypatch.setattr(backends, "_self_test_results", {})
    with pytest.warns(UserWarning, match="Triton kernel of selective_scan is not used"):
        assert not backends.triton_passes_self_test(
            "selective_scan", torch.device("cpu"), torch.float32
        )


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("operator", ["scan", "dcn"])
def test_compiles_for_ampere_and_hopper(operator, capability, dtype):
    from triton.backends.compiler import GPUTarget

    from foveal.ops.dcn import on_triton as dcn
    from foveal.ops.scan import on_triton as scan

    module = {"scan": scan, "dcn": dcn}[operator]
    window = Window(3, 3, 1, 1, 1, 1, 1, 1, 4, 0)
    constants = (
        scan.constants(16, True, capability == 90) if module is scan else dcn.constants(window, 16)
    )
    types = dict.fromkeys(["kept", "dA", "dB", "dC", "dD", "dbias", "unit"], "*fp32")
    types |= dict.fromkeys(
        ["length", "channels", "states", "items", "height", "width", "rows", "columns"], "i32"
    )
    types |= {"scale": "fp32", "dvalue": "*i64" if capability == 90 else "*fp32"}
    types |= dict.fromkeys(constants, "constexpr")
    for kernel in (module.forward_kernel, module.backward_kernel):
        signature = {name: types.get(name, f"*{dtype}") for name in kernel.arg_names}
        source = triton.compiler.ASTSource(kernel, signature, constants)
        assert triton.compile(source, GPUTarget("cuda", capability, 32)).asm["cubin"]
