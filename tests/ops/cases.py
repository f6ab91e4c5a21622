"""Calls of both operators, and the comparison that every form must pass."""

import json
from functools import partial
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file

from foveal.ops import dcnv3, selective_scan
from foveal.ops.dcn.window import Window
from tests.support import REPOSITORY

SCAN_INPUTS = ("u", "delta", "A", "B", "C", "D", "z", "delta_bias")


class Case(NamedTuple):
    call: Any
    inputs: list[torch.Tensor]
    doutput: torch.Tensor

    def run(self, backend, dtype=torch.float32, device="cpu"):
        """The output and every gradient."""
        inputs = [tensor.to(device, dtype).detach().requires_grad_() for tensor in self.inputs]
        output = self.call(*inputs, backend=backend)
        assert output.dtype == dtype
        return [output.detach(), *torch.autograd.grad(output, inputs, self.doutput.to(output))]


def assert_near(found, expected, share):
    """Within a share of each tensor's largest value."""
    for ours, theirs in zip(found, expected, strict=True):
        bound = share * theirs.abs().max().item()
        torch.testing.assert_close(ours.cpu().double(), theirs.double(), rtol=0, atol=bound)


def goldens():
    """By name, each case with its expected output and gradients."""
    found = {}
    for file, names in {
        "op_selective_scan": SCAN_INPUTS,
        "op_dcnv3": ("input", "offset", "mask"),
    }.items():
        path = REPOSITORY / "tests" / "goldens" / file
        stored = load_file(path.with_suffix(".safetensors"))
        for name, facts in json.loads(path.with_suffix(".json").read_text())["cases"].items():
            if "kernel_hw" in facts:
                order = (
                    "kernel_hw",
                    "stride",
                    "pad_hw",
                    "dilation",
                    "groups",
                    "offset_scale",
                    "remove_center",
                )
                call = partial(_dcn, [facts[key] for key in order])
            else:
                call = partial(selective_scan, delta_softplus=True)
            case = Case(
                call, [stored[f"{name}.{key}"] for key in names], stored[f"{name}.grad_out"]
            )
            found[name] = (
                case,
                [stored[f"{name}.{key}"] for key in ("out", *(f"grad_{n}" for n in names))],
            )
    return found


def _dcn(options, *inputs, backend):
    return dcnv3(*inputs, *options, backend=backend)


def _random(chance, *shape):
    """With its axes in a random order in memory, and gaps between its values."""
    order = chance.sample(range(len(shape)), len(shape))
    generator = torch.Generator().manual_seed(chance.getrandbits(30))
    stored = torch.randn(
        *(shape[axis] for axis in order), chance.choice([1, 2]), generator=generator
    )
    return stored[..., 0].permute([order.index(axis) for axis in range(len(shape))])


def random_scan(chance, channels=None, length=None):
    batch, state = chance.randint(1, 2), chance.choice([1, 2, 3])
    channels, length = (
        channels or chance.choice([1, 5, 64, 70]),
        length or chance.choice([1, 7, 32, 33, 70]),
    )
    u, delta, z, doutput = (_random(chance, batch, channels, length) for _ in range(4))
    B, C = (_random(chance, batch, state, length) for _ in range(2))
    D, bias, softplus = _random(chance, channels), _random(chance, channels), chance.random() < 0.7
    if not softplus:
        delta, bias = delta.abs(), bias.abs()
    call = partial(selective_scan, delta_softplus=softplus, reverse=chance.random() < 0.5)
    return Case(
        call, [u, delta, -_random(chance, channels, state).abs(), B, C, D, z, bias], doutput
    )


def random_dcn(chance, largest=8):
    def pair(*choices):
        return chance.choice(choices), chance.choice(choices)

    kernel, stride, dilation, groups = (
        pair(1, 2, 3, 3),
        pair(1, 2),
        pair(1, 2),
        chance.randint(1, 3),
    )
    padding = tuple(
        chance.randint(0, 1) + (k - 1) * d // 2 for k, d in zip(kernel, dilation, strict=True)
    )
    no_centre = kernel == (3, 3) and chance.random() < 0.5
    window = Window(*kernel, *stride, *padding, *dilation, groups, no_centre)
    batch, size = chance.randint(1, 2), pair(*range(2, largest))
    channels, points = groups * chance.choice([3, 16]), groups * window.point_count()
    out = (batch, *window.output_size(*size))
    options = [kernel, stride, padding, dilation, groups, chance.choice([0.5, 1.0, 2.0]), no_centre]
    inputs = [
        _random(chance, batch, *size, channels),
        _random(chance, *out, 2 * points),
        _random(chance, *out, points),
    ]
    return Case(partial(_dcn, options), inputs, _random(chance, *out, channels))
