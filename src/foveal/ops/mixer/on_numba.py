"""The mixer's passes on the CPU: the kernels, the scan and the small products between them.

`projected` has a row for each output of `x_weight`, as a narrow product is quicker that way.
"""

import torch
from torch import Tensor

from foveal.ops.mixer import Direction, kernels, scan, unpack


def forward(inputs: list[Tensor]) -> list[Tensor]:
    both, *directions = inputs[0].contiguous(), *unpack(inputs)[1:]
    outputs, saved = [], []
    for own, reverse in zip(directions, (False, True), strict=True):
        u = kernels.convolve(both, kernels.convolution_weight(own), reverse)
        projected = own.x_weight @ u.flatten(0, 1).T
        y, kept = scan.forward(u, projected, own, reverse)
        outputs.append(y)
        saved += [projected, kept]
    return [*kernels.gate(both, *outputs), *saved]


def backward(inputs: list[Tensor], saved: list[Tensor], dmixed: Tensor) -> list[Tensor]:
    both, *directions = inputs[0].contiguous(), *unpack(inputs)[1:]
    dboth, slope = torch.empty_like(both), torch.empty_like(saved[0])
    dy, gradients = kernels.gate_backward(both, saved[0], dmixed.contiguous(), dboth), [dboth]
    for own, reverse in zip(directions, (False, True), strict=True):
        projected, kept = saved[3:] if reverse else saved[1:3]
        # Convolving again is quicker than keeping the result in fresh memory.
        weight = kernels.convolution_weight(own)
        u = kernels.convolve(both, weight, reverse, slope)
        du, ddelta, dBC, dA_log, dD, dbias = scan.backward(u, projected, own, reverse, kept, dy)
        u, du, ddelta = (tensor.flatten(0, 1) for tensor in (u, du, ddelta))
        dprojected = torch.cat([own.dt_weight.T @ ddelta.T, dBC])
        ddt_weight, dx_weight = (projected[: own.splits[0]] @ ddelta).T, dprojected @ u
        du.addmm_(dprojected.T, own.x_weight)
        dconv = kernels.convolve_backward(both, weight, reverse, slope, du, dboth)
        gradients += Direction(*dconv, dx_weight, ddt_weight, dbias, dA_log, dD)
    return gradients
