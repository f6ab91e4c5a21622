import hashlib
import random
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import foveal
from tests.ops.cases import Case, assert_near, goldens, random_dcn, random_scan

GOLDENS = goldens()
BOTH = pytest.mark.parametrize("make", [random_scan, random_dcn])


def small(make, seed=0):
    sizes = {"channels": 2, "length": 4} if make is random_scan else {"largest": 4}
    return make(random.Random(seed), **sizes)


@pytest.mark.parametrize("name", GOLDENS)
@pytest.mark.parametrize("backend", ["reference", "numba"])
def test_goldens(name, backend):
    case, expected = GOLDENS[name]
    assert_near(case.run(backend), expected, 3e-6)
    assert_near(case.run(backend, torch.float64), expected, 1e-10)


@BOTH
@pytest.mark.parametrize("seed", range(25))
def test_numba_equals_the_reference_on_odd_shapes_and_strides(make, seed):
    case = make(random.Random(seed))
    assert_near(case.run("numba"), case.run("reference"), 2e-5)


@BOTH
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_is_accumulated_in_float32_under_autocast(make, dtype):
    case = make(random.Random(3))
    with torch.autocast("cpu", dtype):
        assert_near(case.run(None, dtype), case.run("reference", dtype), 1e-2)


@BOTH
def test_first_and_second_derivatives(make):
    case = small(make)
    inputs = [tensor.double().requires_grad_() for tensor in case.inputs]

    def call(*inputs):
        return case.call(*inputs, backend="numba")

    assert torch.autograd.gradcheck(call, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(call, inputs, fast_mode=True)


def test_second_derivatives_hold_when_one_input_comes_from_another():
    _, _, A, B, C, *_ = (case := small(random_scan)).inputs

    def curvature(backend):
        u = case.inputs[0].clone().requires_grad_()
        y = foveal.ops.selective_scan(u, u.sigmoid(), A, B, C, backend=backend)
        (slope,) = torch.autograd.grad(y.square().sum(), u, create_graph=True)
        return [slope, *torch.autograd.grad(slope.square().sum(), u)]

    assert_near(curvature("numba"), curvature("reference"), 1e-5)


def test_opcheck():
    u, delta, A, B, C, D, _, bias = small(random_scan).inputs
    inputs = [tensor.requires_grad_() for tensor in (u.mT, delta.mT, A, B.mT, C.mT, D, bias)]
    torch.library.opcheck(torch.ops.foveal.selective_scan, (inputs, True, False, "numba"))
    inputs = [tensor.clone().requires_grad_() for tensor in GOLDENS["stride1"][0].inputs]
    torch.library.opcheck(
        torch.ops.foveal.dcnv3, (*inputs, [3, 3, 1, 1, 1, 1, 1, 1, 2, 0], 1.0, "numba")
    )


@BOTH
def test_compiles_as_one_graph_and_exports_as_standard_operators(make):
    case = small(make)
    compiled = case._replace(call=torch.compile(case.call, fullgraph=True, backend="aot_eager"))
    assert_near(compiled.run(None), case.run(None), 1e-6)

    class Module(torch.nn.Module):
        def forward(self, *inputs):
            return case.call(*inputs, backend=None)

    program = torch.export.export(Module(), tuple(case.inputs))
    assert not any("foveal" in str(node.target) for node in program.graph.nodes)
    assert_near([program.module()(*case.inputs)], case.run(None)[:1], 1e-5)


@BOTH
@pytest.mark.parametrize("has_openmp", [True, False])
def test_the_thread_count_changes_no_bit(make, has_openmp, monkeypatch):
    if not has_openmp:
        monkeypatch.setattr("foveal.ops.threads._torchs_openmp", lambda: None)
    for seed in range(5):
        case, results = make(random.Random(seed)), []
        for threads in (1, 3):
            torch.set_num_threads(threads)
            results.append(case.run("numba"))
        assert_near(*results, 0)


def many_groups():
    """Seven groups are a whole block and a part. NumPy's legacy generator never changes."""
    rng = np.random.RandomState(0)
    *inputs, doutput = (
        torch.from_numpy(rng.randint(-(2**22), 2**22, (2, 5, 7, 7 * size))) / 2**20
        for size in (16, 18, 9, 16)
    )
    return Case(partial(foveal.ops.dcnv3, groups=7, offset_scale=0.7), inputs, doutput)


def test_blocks_of_groups_equal_the_reference():
    case = many_groups()
    assert_near(case.run("numba"), case.run("reference", torch.float64), 1e-5)


@pytest.mark.skipif(
    torch.backends.cpu.get_cpu_capability() != "AVX2", reason="The bits were recorded with AVX2."
)
@pytest.mark.parametrize("threads", [1, 3])
def test_dcnv3_gives_the_bits_that_stored_runs_were_trained_with(threads):
    torch.set_num_threads(threads)
    found = b"".join(tensor.numpy().tobytes() for tensor in many_groups().run("numba"))
    assert hashlib.sha256(found).hexdigest().startswith("14383bb386a2cb98")  # From 4e4fa56.


class Scanned(torch.utils.data.Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        case = random_scan(random.Random(index), channels=130)
        return case.call(*case.inputs)


def test_kernels_run_in_loader_workers_started_after_they_ran():
    torch.set_num_threads(2)
    here = [Scanned()[index] for index in range(2)]
    loader = torch.utils.data.DataLoader(Scanned(), batch_size=None, num_workers=1, timeout=60)
    assert_near(list(loader), here, 1e-6)


@BOTH
@pytest.mark.parametrize("backend", ["reference", "numba"])
def test_nan_in_any_input_comes_out(make, backend):
    case = GOLDENS["short" if make is random_scan else "stride1"][0]
    for index in range(len(case.inputs)):
        inputs = [tensor.clone() for tensor in case.inputs]
        inputs[index].view(-1)[inputs[index].numel() // 2] = torch.nan
        assert case.call(*inputs, backend=backend).isnan().any()


@pytest.mark.parametrize("backend", ["reference", "numba"])
@pytest.mark.parametrize("far", [1e4, -3e9, 1e19, -1e38])
def test_huge_offsets_sample_nothing(backend, far):
    case = GOLDENS["stride1"][0]
    value, offset, mask = case.inputs
    results = case._replace(inputs=[value, torch.full_like(offset, far), mask]).run(backend)
    assert not any(tensor.any() for tensor in results)


@BOTH
def test_a_wrong_shape_or_type_is_named(make):
    case = GOLDENS["short" if make is random_scan else "stride1"][0]
    for index, tensor in enumerate(case.inputs):
        for wrong in (tensor[None], torch.cat([tensor, tensor]), tensor.long(), tensor.to("meta")):
            inputs = [*case.inputs[:index], wrong, *case.inputs[index + 1 :]]
            with pytest.raises(foveal.InputError, match=r"has shape|floating-point|is on"):
                case.call(*inputs, backend=None)


@pytest.mark.parametrize(
    "options",
    [{"groups": 4}, {"stride": 0}, {"kernel_size": 2, "remove_center": True}, {"backend": "cuda"}],
)
def test_wrong_options_are_refused(options):
    with pytest.raises(foveal.InputError):
        foveal.ops.dcnv3(*GOLDENS["stride1"][0].inputs, **{"groups": 2} | options)


@BOTH
def test_forward_mode_derivatives_match_finite_differences(make):
    case = small(make)
    first, *rest = (tensor.double().contiguous() for tensor in case.inputs)
    direction = torch.randn_like(first)

    def call(x):
        return case.call(x, *rest, backend=None)

    slope = torch.func.jvp(call, (first,), (direction,))[1]
    assert_near([slope], [call(first + direction) - call(first)], 1e-9)  # Both are linear in it.


@BOTH
def test_a_dispatch_mode_sees_both_passes_and_changes_no_bit(make):
    case, seen = small(make), []

    class Watcher(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            seen.append(operator.namespace)
            return operator(*args, **kwargs or {})

    with Watcher():
        watched = case.run(None)
    assert seen.count("foveal") == 2
    assert_near(case.run(None), watched, 0)


def test_a_batch_of_gradients_equals_one_at_a_time():
    case = small(random_dcn)
    inputs = [tensor.clone().requires_grad_() for tensor in case.inputs]
    output, doutputs = case.call(*inputs, backend=None), torch.stack([case.doutput, -case.doutput])
    batched = torch.autograd.grad(output, inputs, doutputs, is_grads_batched=True)
    assert_near([-gradient[1] for gradient in batched], case.run(None)[1:], 1e-6)
