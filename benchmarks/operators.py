"""foveal's two operators, and the models on them, against the best plain PyTorch forms.

Every figure is a forward and a backward pass in fp32, as the median of interleaved rounds. It
runs on a GPU if there is one.
"""

import argparse
from contextlib import contextmanager, nullcontext
from functools import partial
from unittest.mock import patch

import torch
from mambapy.pscan import pscan
from timing import DEVICE, IS_SMOKE, compare, record, seconds
from torch.nn import functional

import foveal
from foveal.ops import dcnv3, selective_scan
from foveal.ops.fusion import fused_kernels

BATCH = 2 if IS_SMOKE else 16 if DEVICE == "cuda" else 4
VIM, INTERNIMAGE = ({"depth": 1}, {"depths": [1] * 4}) if IS_SMOKE else ({}, {})


def loop_scan(u, delta, A, B, C, D, z, bias, softplus, reverse=False):
    """Discretises inside the loop, so that no tensor holds every position's state."""
    u, B, C, step = u.mT, B.mT, C.mT, functional.softplus(delta.mT + bias)
    positions = list(zip(*(x.unbind(1) for x in (step, step * u, B, C)), strict=True))
    state, outputs = 0, []
    for size, drive, b, c in reversed(positions) if reverse else positions:
        state = (size[..., None] * A).exp() * state + drive[..., None] * b[:, None]
        outputs.append((state @ c[..., None])[..., 0])
    y = (torch.stack(outputs[::-1] if reverse else outputs, 1) + D * u).mT
    return y if z is None else y * functional.silu(z)


def parallel_scan(u, delta, A, B, C, D, z, bias, softplus, reverse=False):
    u, delta, B, C = (x.mT.flip(1) if reverse else x.mT for x in (u, delta, B, C))
    step = functional.softplus(delta + bias)
    states = pscan((step[..., None] * A).exp(), (step * u)[..., None] * B[:, :, None])
    y = (states @ C[..., None])[..., 0] + D * u
    y = (y.flip(1) if reverse else y).mT
    return y if z is None else y * functional.silu(z)


def grid_sample_dcn(value, offset, mask, groups, offset_scale=1.0, remove_center=False):
    """For the 3 x 3 kernel that the models use."""
    batch, height, width, channels = value.shape
    steps = torch.arange(-1.0, 2, device=value.device)
    xs, ys = (torch.arange(n, device=value.device) + 0.5 for n in (width, height))
    centres = torch.stack(torch.meshgrid(xs, ys, indexing="xy"), 2)[:, :, None, None]
    moves = torch.cartesian_prod(steps, steps) + offset.unflatten(3, (groups, 9, 2))
    grid = (centres + offset_scale * moves) * value.new_tensor([2 / width, 2 / height]) - 1
    maps = value.permute(0, 3, 1, 2).reshape(batch * groups, -1, height, width)
    samples = functional.grid_sample(
        maps, grid.flatten(1, 2).transpose(1, 2).flatten(0, 1), align_corners=False
    )
    weights = mask.view(batch, -1, groups, 9).transpose(1, 2).flatten(0, 1)[:, None]
    return (samples * weights).sum(3).view(batch, channels, height, width).permute(0, 2, 3, 1)


def randn(*shape):
    return torch.randn(shape, device=DEVICE, requires_grad=True)


def operator_passes(forms, inputs):
    expected = forms["foveal"](*inputs).detach()
    doutput = torch.randn_like(expected)

    def passes(form):
        return torch.autograd.grad(
            form(*inputs), [x for x in inputs if torch.is_tensor(x)], doutput
        )[-1].sum()

    for form in forms.values():
        torch.testing.assert_close(form(*inputs), expected, rtol=1e-3, atol=1e-3)
    return {name: partial(passes, form) for name, form in forms.items()}


def model_step(name, size=224, batch=BATCH, **overrides):
    """A training step with AdamW, which takes a context that may swap the operator."""
    model = foveal.create_model(name, **overrides).to(DEVICE, memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    images = torch.randn(batch, 3, size, size, device=DEVICE).contiguous(
        memory_format=torch.channels_last
    )
    labels = torch.arange(batch, device=DEVICE)

    def step(context=nullcontext):
        with context():
            loss = functional.cross_entropy(model(images), labels)
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


def peak_megabytes(work):
    """The most that the step's tensors take at once, from the allocator's own events."""
    if DEVICE == "cuda":
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        work()
        return (torch.cuda.max_memory_allocated() - before) / 2**20
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True
    ) as profile:
        work()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = [e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())]
    return torch.tensor(changes).cumsum(0).max().item() / 2**20


@contextmanager
def plain_vim(scan):
    with fused_kernels(False), patch("foveal.ops.mixer.reference.selective_scan", scan):
        yield


def scan_and_vim():
    forms = {"foveal": selective_scan, "loop": loop_scan, "mambapy": parallel_scan}
    u, delta, z = (randn(8, 197, 384).mT for _ in range(3))
    A = -torch.arange(1.0, 17, device=DEVICE).repeat(384, 1).requires_grad_()
    inputs = [
        u,
        delta - 3,
        A,
        randn(8, 197, 16).mT,
        randn(8, 197, 16).mT,
        randn(384),
        z,
        randn(384),
        True,
    ]
    best = compare("scan 8 x 197 x 384 x 16", operator_passes(forms, inputs), 7)

    step = model_step("vim_tiny", **VIM)
    steps = {"foveal": step, best: partial(step, partial(plain_vim, forms[best]))}
    compare("Vim-Tiny step", steps, 3)
    peaks = {name: peak_megabytes(work) for name, work in steps.items()}
    print("  peak memory:", ", ".join(f"{name} {peak:.0f} MB" for name, peak in peaks.items()))
    record("Vim-Tiny step", peak_megabytes=peaks)
    sizes = {(size // 16) ** 2 + 1: size for size in ((32, 64) if IS_SMOKE else (224, 400, 720))}
    times = seconds(
        {
            tokens: model_step("vim_tiny", size, 4, img_size=size, **VIM)
            for tokens, size in sizes.items()
        },
        1,
    )
    print(
        "  per token:", ", ".join(f"{1000 * taken / n:.2f} ms at {n}" for n, taken in times.items())
    )
    record("Vim-Tiny step by the number of tokens", seconds=times)


def dcn():
    for stage in range(4):
        side, groups = 56 // 2**stage, 4 * 2**stage
        forms = {
            "foveal": partial(dcnv3, groups=groups),
            "grid_sample": partial(grid_sample_dcn, groups=groups),
        }
        inputs = [randn(BATCH, side, side, groups * n) for n in (16, 18, 9)]
        compare(
            f"DCNv3 {BATCH} x {side} x {side} x {16 * groups}", operator_passes(forms, inputs), 21
        )


def internimage():
    step = model_step("internimage_t", **INTERNIMAGE)
    swap = partial(patch, "foveal.models.internimage_layers.dcnv3", grid_sample_dcn)
    compare("InternImage-T step", {"foveal": step, "grid_sample": partial(step, swap)}, 9)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parts = {"scan": scan_and_vim, "dcn": dcn, "internimage": internimage}
    parser.add_argument("--only", nargs="+", choices=parts, default=[*parts])
    for name in parser.parse_args().only:
        parts[name]()
