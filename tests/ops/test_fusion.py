"""Vim's fused mixer and norm, against their separate operations in plain PyTorch."""

import random
from functools import partial

import pytest
import torch
from torch.nn import functional

from foveal.ops import selective_scan
from foveal.ops.fusion import fused_kernels
from foveal.ops.mixer import Direction, unpack
from foveal.ops.mixer.operator import mix_both_ways
from foveal.ops.norm.operator import rms_norm
from tests.ops.cases import Case, _random, assert_near


def plain_mix(both, ahead, back):
    """As the paper writes it: the backward direction sees the sequence flipped."""

    def one_way(both, own):
        signal, gate = both.mT.chunk(2, 1)
        padded = functional.pad(signal, (own.conv_weight.shape[2] - 1, 0))
        u = functional.silu(functional.conv1d(padded, *own[:2], groups=len(own.D)))
        coarse, B, C = (own.x_weight @ u).split(own.splits, 1)
        inputs = u, own.dt_weight @ coarse, -own.A_log.exp(), B, C, own.D, gate, own.dt_bias
        return selective_scan(*inputs, True, backend="reference").mT

    return one_way(both, ahead) + one_way(both.flip(1), back).flip(1)


def mixer(seed, length=None):
    chance = random.Random(seed)
    draw = partial(_random, chance)
    batch, channels = chance.randint(1, 3), chance.choice([32, 96])
    length = length or [1, 2, 32, 33, 70][seed % 5]
    taps, rank, states = chance.choice([1, 4, 5]), chance.choice([1, 3]), chance.choice([1, 3])
    inputs = [draw(batch, length, 2 * channels)]
    for _ in range(2):
        inputs += Direction(
            *(draw(channels, 1, taps), draw(channels), draw(rank + 2 * states, channels) / 8),
            *(draw(channels, rank), draw(channels), draw(channels, states), draw(channels)),
        )

    def call(*inputs, backend):
        return (plain_mix if backend == "reference" else mix_both_ways)(*unpack(inputs))

    return Case(call, inputs, draw(batch, length, channels))


def norm(seed, length=None):
    chance = random.Random(seed)
    shape = (chance.randint(1, 3), length or [1, 2, 32, 33, 70][seed % 5], chance.choice([16, 48]))

    def call(x, weight, backend):
        if backend == "reference":
            return x * (x.square().mean(-1, keepdim=True) + 0.01).rsqrt() * weight
        return rms_norm(x, weight, 0.01)

    inputs = [_random(chance, *shape), _random(chance, shape[-1])]
    return Case(call, inputs, _random(chance, *shape))


BOTH = pytest.mark.parametrize("make", [mixer, norm])


@BOTH
@pytest.mark.parametrize("seed", range(10))
def test_both_forms_equal_plain_pytorch_on_odd_shapes_and_strides(make, seed):
    case = make(seed)
    expected, fused = case.run("reference", torch.float64), case.run(None)
    with fused_kernels(False):
        unfused = case.run(None)
    assert_near(fused, expected, 2e-5)
    assert_near(unfused, expected, 2e-5)
    assert not all(map(torch.equal, fused, unfused))


@BOTH
def test_without_gradients_nothing_is_fused(make):
    case = make(4)
    with fused_kernels(False):
        expected = case.call(*case.inputs, backend=None)
    with torch.no_grad():
        assert torch.equal(case.call(*case.inputs, backend=None), expected)


@BOTH
def test_float64_keeps_its_precision_and_has_second_derivatives(make):
    case = make(1, length=5)
    assert_near(case.run(None, torch.float64), case.run("reference", torch.float64), 1e-12)
    inputs = [tensor.double().requires_grad_() for tensor in case.inputs]
    assert torch.autograd.gradgradcheck(partial(case.call, backend=None), inputs, fast_mode=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_mixer_works_in_float32_under_autocast(dtype):
    case = mixer(3)
    case = Case(case.call, [x.to(dtype) for x in case.inputs], case.doutput.to(dtype))
    with torch.autocast("cpu", dtype):
        found = case.run(None, dtype)
    assert_near(found, case.run("reference"), torch.finfo(dtype).eps)


@pytest.mark.parametrize(("dt_bias", "A_log"), [(-12, -8), (-200, 0), (100, 10)])
def test_decays_near_one_and_near_zero(dt_bias, A_log):
    case = mixer(0, length=300)
    for own in unpack(case.inputs)[1:]:
        own.dt_bias.add_(dt_bias)
        own.A_log.add_(A_log)
    for found, expected in zip(case.run(None), case.run("reference", torch.float64), strict=True):
        bound = 2e-5 * expected.abs().max().item() + 1e-6
        torch.testing.assert_close(found.double(), expected, rtol=0, atol=bound)


@BOTH
def test_nan_in_any_input_comes_out(make):
    case = make(3)
    for index in range(len(case.inputs)):
        inputs = [tensor.contiguous().clone() for tensor in case.inputs]
        inputs[index].view(-1)[-1] = torch.nan
        assert case.call(*inputs, backend=None).isnan().any(), index


@BOTH
def test_the_thread_count_changes_no_bit(make):
    case, results = make(4), []
    for threads in (1, 3):
        torch.set_num_threads(threads)
        results.append(case.run(None))
    assert_near(*results, 0)


@BOTH
def test_compiles_as_one_graph_in_either_form_and_exports_as_standard_operators(make):
    case = make(1, length=3)
    compiled = case._replace(call=torch.compile(case.call, fullgraph=True, backend="aot_eager"))
    # Under torch 2.9's compiler `is_exporting` is always true, which selects the separate form.
    probe = torch.compile(lambda x: x + torch.compiler.is_exporting(), backend="eager")
    rounding = 1e-4 if probe(torch.zeros(())) else 0
    assert_near(compiled.run(None), case.run(None), rounding)
    with fused_kernels(False):
        assert_near(compiled.run(None)[:1], case.run(None)[:1], rounding)

    class Module(torch.nn.Module):
        def forward(self, *inputs):
            return case.call(*inputs, backend=None)

    program = torch.export.export(Module(), tuple(case.inputs))
    assert not any("foveal" in str(node.target) for node in program.graph.nodes)


def test_opcheck():
    inputs = [tensor.requires_grad_() for tensor in mixer(3).inputs]
    torch.library.opcheck(torch.ops.foveal.mix_both_ways, (inputs,))
    inputs = [tensor.requires_grad_() for tensor in norm(3).inputs]
    torch.library.opcheck(torch.ops.foveal.rms_norm, (*inputs, 0.01))
