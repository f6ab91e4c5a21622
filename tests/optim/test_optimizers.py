import copy

import pytest
import timm.optim
import torch
from timm.utils import ModelEmaV2, ModelEmaV3
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import TensorDataset

import foveal
from foveal.optim.config import OptimConfig
from foveal.optim.optimizers import build_optimizer
from tests.support import (
    Regression,
    StopAt,
    assert_same_weights,
    fit,
    lines_of,
    mlp,
    points,
    summary_of,
    weights_of,
)

CONSTANT = {"shape": "constant", "warmup_steps": 0}
_DRAWS = torch.Generator().manual_seed(0)
PICTURES = TensorDataset(*(torch.randn(8, *shape, generator=_DRAWS) for shape in ((3, 8, 8), (2,))))


def vit():
    torch.manual_seed(0)
    sizes = {"img_size": 8, "patch_size": 4, "embed_dim": 12, "depth": 3}
    return foveal.create_model("vit_tiny_patch16_224", num_classes=2, **sizes)


def used_by_the_optimizer(model, key, **settings):
    """Each parameter's value of `key`, as the optimizer sees it when it steps."""
    names, used = {weight: name for name, weight in model.named_parameters()}, {}

    def look(optimizer, *_):
        used.update(
            {names[w]: group[key] for group in optimizer.param_groups for w in group["params"]}
        )

    with register_optimizer_step_pre_hook(look):
        fit(model, train=PICTURES, steps=2, schedule=CONSTANT, **settings)
    return used


def test_layer_decay_multipliers_and_batch_scaling_reach_the_optimizer():
    settings = {"lr": 0.01, "lr_batch": 4, "layer_decay": 0.5}
    multipliers = {"blocks.*.attn": 0.1, "*.qkv.bias": 3}
    rates = used_by_the_optimizer(vit(), "lr", lr_multipliers=multipliers, **settings)
    expected = {
        "head.weight": 1,
        "blocks.2.mlp.fc1.weight": 1 / 2,
        "blocks.0.mlp.fc1.weight": 1 / 8,
        "blocks.1.attn.proj.weight": 0.1 / 4,
        "blocks.1.attn.qkv.bias": 0.3 / 4,
        "pos_embed": 1 / 16,
        "patch_embed.proj.weight": 1 / 16,
    }
    assert {name: rates[name] / 0.02 for name in expected} == pytest.approx(expected)


def test_weight_decay_spares_vectors_tables_and_patterns():
    decays = used_by_the_optimizer(vit(), "weight_decay", weight_decay=0.2, no_decay=["blocks"])
    assert {name for name, decay in decays.items() if decay == 0.2} == {
        "head.weight",
        "patch_embed.proj.weight",
    }
    assert set(used_by_the_optimizer(vit(), "weight_decay", decay_all=True).values()) == {0.05}


@pytest.mark.parametrize(
    ("settings", "is_trained"),
    [
        (
            {"freeze": ["blocks.1", "*_embed"]},
            lambda name: "blocks.1" not in name and "_embed" not in name,
        ),
        ({"train_only": ["head"]}, lambda name: name.startswith("head")),
        (
            {"attention_only": True},
            lambda name: ".attn." in name or name.startswith(("head", "pos_embed")),
        ),
    ],
)
def test_only_the_chosen_parameters_move(settings, is_trained):
    model, before = vit(), vit().state_dict()
    fit(model, train=PICTURES, steps=2, **settings)
    moved = {
        name for name, weight in model.state_dict().items() if not torch.equal(weight, before[name])
    }
    assert moved == set(filter(is_trained, before))


def test_training_in_eval_mode_keeps_batchnorms_statistics():
    model = mlp(nn.BatchNorm1d(16))
    fit(model, val=points(4), eval_every=2, train_mode=False)
    assert not model[1].running_mean.any()
    assert model[1].bias.any()


def test_every_optimizer_of_timms_resumes_exactly_or_is_refused():
    refused = []
    for name in timm.optim.list_optimizers():
        settings = {"optimizer": name, "steps": 4, "lr": 1e-3}
        try:
            fit(mlp(), out=name, hooks=[StopAt(2)], **settings)
        except foveal.InputError:
            refused.append(name)
            continue
        resumed, unbroken = fit(mlp(), out=name, **settings), fit(mlp(), **settings)
        torch.testing.assert_close(
            weights_of(resumed), weights_of(unbroken), rtol=0, atol=0, msg=name
        )
    assert all(name.startswith(("bnb", "fused", "kron")) for name in refused), refused


def train_by_hand(model, optimizer, steps=4, **backward):
    inputs, targets = points(8).tensors
    for _ in range(steps):
        optimizer.zero_grad()
        nn.functional.mse_loss(model(inputs), targets).backward(**backward)
        optimizer.step()


@pytest.mark.parametrize(
    ("name", "peer"), [("adamw", torch.optim.AdamW), ("adam", torch.optim.Adam)]
)
def test_amsgrad_betas_and_eps_are_torchs(name, peer):
    settings = {"lr": 0.1, "betas": (0.5, 0.6), "eps": 1e-3, "amsgrad": True, "weight_decay": 0.1}
    ours, theirs = mlp(), mlp()
    train_by_hand(
        ours, build_optimizer(ours, OptimConfig(optimizer=name, decay_all=True, **settings), 0.1)
    )
    train_by_hand(theirs, peer(theirs.parameters(), **settings))
    assert_same_weights(ours.state_dict(), theirs.state_dict(), 1e-6)


@pytest.mark.parametrize("decay", [0, 0.1])
def test_lars_adapts_matrices_and_only_them(decay):
    ours, plain = mlp(), mlp()
    train_by_hand(
        ours, build_optimizer(ours, OptimConfig(optimizer="lars", weight_decay=decay), 2), 1
    )
    train_by_hand(plain, torch.optim.SGD(plain.parameters(), lr=0), 1)
    for after, before in zip(ours.parameters(), plain.parameters(), strict=True):
        move = before.grad
        if before.ndim > 1:
            trust = 0.001 * before.norm() / (move.norm() + decay * before.norm())
            move = trust * (move + decay * before)
        torch.testing.assert_close(after, before - 2 * move, atol=2e-7, rtol=0)


def test_muon_stays_in_fp32_on_the_cpu():
    class Dtypes(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            seen.add(getattr(result, "dtype", None))
            return result

    ours, theirs, seen = mlp(), mlp(), set()
    optimizer = build_optimizer(ours, OptimConfig(optimizer="muon", weight_decay=0), 0.02)
    with Dtypes():
        train_by_hand(ours, optimizer)
    train_by_hand(theirs, timm.optim.Muon(theirs.parameters(), lr=0.02))
    assert torch.bfloat16 not in seen
    assert_same_weights(ours.state_dict(), theirs.state_dict(), 5e-3)


@pytest.mark.filterwarnings("ignore:Using backward")
def test_adahessian_equals_timms_where_the_estimate_is_exact():
    class Bowl(nn.Module, foveal.Task):
        """Its Hessian is diagonal, so the random signs cancel."""

        def __init__(self):
            super().__init__()
            self.kernel = nn.Parameter(torch.linspace(0.5, 2, 16).view(2, 2, 2, 2))
            self.vector = nn.Parameter(torch.linspace(-2, -1, 3))

        def loss(self, model, batch):
            return model.kernel.pow(4).sum() + model.vector.exp().sum()

    ours, theirs = Bowl(), Bowl()
    fit(
        ours,
        ours,
        optimizer="adahessian",
        lr=0.1,
        steps=5,
        decay_all=True,
        schedule=CONSTANT,
        micro_batch=4,
    )
    peer = timm.optim.Adahessian(
        theirs.parameters(), lr=0.1, weight_decay=0.05, avg_conv_kernel=True
    )
    for _ in range(5):
        peer.zero_grad()
        theirs.loss(theirs, None).backward(create_graph=True)
        peer.step()
    assert_same_weights(ours.state_dict(), theirs.state_dict(), 1e-5)


def test_adahessian_accumulates_and_passes_through_attention():
    whole, pieces = vit(), vit()
    settings = {
        "train": PICTURES,
        "optimizer": "adahessian",
        "lr": 0.002,
        "eps": 0.1,
        "steps": 4,
        "log_every": 1,
    }
    run = fit(whole, **settings)
    fit(pieces, micro_batch=2, activation_checkpointing=True, **settings)
    assert_same_weights(whole.state_dict(), pieces.state_dict(), 1e-5)
    assert lines_of(run, "lr")[-1]["loss"] < lines_of(run, "lr")[0]["loss"]


@pytest.mark.parametrize("on_cpu", [False, True])
@pytest.mark.parametrize("warmup", [False, True])
def test_the_average_equals_timms(warmup, on_cpu):
    model = mlp(nn.BatchNorm1d(16))
    peer = ModelEmaV3(model, 0.7, use_warmup=True) if warmup else ModelEmaV2(model, 0.7)

    class Follow(foveal.Hook):
        def on_step(self, progress):
            peer.update(model, *([progress.step] if warmup else []))

    run = fit(
        model, lr=0.05, ema={"decay": 0.7, "warmup": warmup, "on_cpu": on_cpu}, hooks=[Follow()]
    )
    ours, theirs = weights_of(run, "best"), dict(peer.module.state_dict())
    del ours["1.num_batches_tracked"], theirs["1.num_batches_tracked"]
    assert_same_weights(ours, theirs, 1e-6)


@pytest.mark.parametrize(("lr", "decay", "winner"), [(0.01, 0.99, "raw"), (1.0, 0.7, "ema")])
def test_the_better_of_raw_and_averaged_weights_becomes_best(lr, decay, winner):
    model, val = mlp(), points(20, seed=1)
    ema = {"decay": decay, "warmup": False}
    run = fit(model, val=val, lr=lr, steps=30, eval_every=30, schedule=CONSTANT, ema=ema)
    (line,) = lines_of(run, "val_loss")
    best = copy.deepcopy(model)
    best.load_state_dict(weights_of(run, "best"))
    assert summary_of(run)["best_weights"] == winner
    assert Regression().loss(best, val.tensors).item() == pytest.approx(
        min(line["val_loss"], line["val_ema_loss"])
    )
    assert_same_weights(weights_of(run, "last"), dict(model.state_dict()))


def test_an_optimizer_is_told_the_scaled_peak():
    scaled, direct = mlp(), mlp()
    fit(scaled, optimizer="adamc", lr=0.005, lr_batch=4)
    fit(direct, optimizer="adamc", lr=0.01)
    assert_same_weights(scaled.state_dict(), direct.state_dict())


@pytest.mark.parametrize(("name", "expected"), [("sgdw", False), ("nesterov", True)])
def test_nesterov_is_on_only_where_asked_for(name, expected):
    assert build_optimizer(mlp(), OptimConfig(optimizer=name), 0.1).defaults["nesterov"] == expected
