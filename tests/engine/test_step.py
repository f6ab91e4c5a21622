import math

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import foveal
from tests.support import Regression, assert_same_weights, fit, lines_of, mlp, points


class Recording(Regression):
    def __init__(self):
        self.batches = []

    def loss(self, model, batch):
        self.batches.append(batch)
        return super().loss(model, batch)


@pytest.mark.parametrize("name", ["adamw", "sgd"])
def test_weights_equal_a_plain_loops(name):
    model, task = mlp(nn.BatchNorm1d(16, affine=False)), Recording()
    del model[0].bias  # BatchNorm cancels it, and Adam would amplify the rounding that is left.
    model[0].register_parameter("bias", None)
    plain = mlp(nn.BatchNorm1d(16, affine=False))
    plain[0].bias = None
    run = fit(
        model, task, optimizer=name, lr=0.05, clip=0.3, schedule={"warmup_steps": 3}, log_every=1
    )

    groups = [
        {"params": [p for p in plain.parameters() if p.ndim > 1], "weight_decay": 0.05},
        {"params": [p for p in plain.parameters() if p.ndim == 1], "weight_decay": 0},
    ]
    optimizer = (
        torch.optim.AdamW(groups) if name == "adamw" else torch.optim.SGD(groups, momentum=0.9)
    )
    losses = []
    for step, (inputs, targets) in enumerate(task.batches):
        share = step / 3 if step < 3 else (1 + math.cos(math.pi * (step - 3) / 9)) / 2
        for group in optimizer.param_groups:
            group["lr"] = 0.05 * share
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(plain(inputs), targets)
        loss.backward()
        nn.utils.clip_grad_norm_(plain.parameters(), 0.3)
        optimizer.step()
        losses.append(loss.item())

    assert_same_weights(model.state_dict(), plain.state_dict(), 1e-6)
    assert [line["loss"] for line in lines_of(run, "lr")] == pytest.approx(losses, abs=1e-6)
    assert lines_of(run, "epoch_loss")[0]["epoch_loss"] == pytest.approx(sum(losses[:7]) / 7)


def test_four_micro_batches_of_eight_equal_one_of_32():
    whole, pieces, task = mlp(), mlp(), Recording()
    fit(whole, batch_size=32, clip=0.1)
    fit(pieces, task, batch_size=32, micro_batch=8, clip=0.1)
    assert {len(inputs) for inputs, _ in task.batches} == {8}
    assert_same_weights(whole.state_dict(), pieces.state_dict(), 1e-6)


@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.half)])
def test_mixed_precision_trains_in_half_and_validates_in_fp32(precision, dtype):
    exact, mixed, seen = mlp(), mlp(), set()
    mixed.register_forward_hook(lambda module, _, out: seen.add((module.training, out.dtype)))
    fit(exact, optimizer="sgd")
    fit(mixed, val=points(9), optimizer="sgd", precision=precision)
    assert seen == {(True, dtype), (False, torch.float32)}
    assert_same_weights(exact.state_dict(), mixed.state_dict(), 2e-2)


class ReadCounter(TorchDispatchMode, foveal.Hook):
    reads = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.reads += func in (
            torch.ops.aten._local_scalar_dense.default,
            torch.ops.aten.nonzero.default,
        )
        return func(*args, **(kwargs or {}))

    def on_step(self, progress):
        if progress.step == 2:
            self.__enter__()
        elif progress.step == 6:
            self.__exit__(None, None, None)


@pytest.mark.parametrize(("optimizer", "reads"), [("adamw", False), ("sgd", False), ("lion", True)])
def test_fused_optimizers_read_nothing_back_inside_a_step(optimizer, reads):
    counter = ReadCounter()
    model = mlp(nn.BatchNorm1d(16), nn.Dropout())
    fit(
        model,
        train=points(500),
        optimizer=optimizer,
        precision="fp16",
        clip=1,
        ema={"decay": 0.9},
        hooks=[counter],
    )
    assert bool(counter.reads) == reads


@pytest.mark.slow
def test_compiling_keeps_the_result():
    eager, compiled, was_compiling = mlp(), mlp(), []
    compiled.register_forward_hook(lambda *_: was_compiling.append(torch.compiler.is_compiling()))
    fit(eager, optimizer="sgd")
    fit(compiled, optimizer="sgd", compile=True)
    assert was_compiling[0]
    assert_same_weights(eager.state_dict(), compiled.state_dict(), 1e-5)


def test_a_task_can_log_figures_of_its_own():
    class WithBias(Regression):
        def loss(self, model, batch):
            return {"loss": super().loss(model, batch), "three": torch.tensor(3.0)}

    run = fit(mlp(), WithBias(), val=points(5), micro_batch=4)
    assert lines_of(run, "lr")[0]["three"] == 3
    assert run.metrics["three"] == 3
