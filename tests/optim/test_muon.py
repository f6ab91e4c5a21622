import copy
from functools import partial
from pathlib import Path

import pytest
import timm.optim
import torch
from torch import nn

import foveal.optim
from foveal.optim.config import OptimConfig
from foveal.optim.groups import parameter_groups
from foveal.optim.optimizers import build_optimizer, set_lr
from tests.support import assert_same_weights

NAMES = timm.optim.list_optimizers("*muon")
MATRICES = [(8, 6), (6, 20), (4, 512), (8, 4, 3, 3), (30, 2, 2)]
OTHERS = [(8,), (3, 9), (4, 513), (8, 1, 3, 3), (1, 5, 8)]


def weights():
    model = nn.ParameterList(torch.randn(shape) for shape in MATRICES + OTHERS)
    model[3].data = model[3].data.contiguous(memory_format=torch.channels_last)
    return model


def step(model, optimizer, seed, *finite):
    generator = torch.Generator().manual_seed(seed)
    for index, weight in enumerate(model):
        values = torch.randn(weight.shape, generator=generator)
        weight.grad = None if index == seed else torch.empty_like(weight).copy_(values)
    optimizer.step(*finite)


@pytest.mark.parametrize("name", NAMES)
def test_muon_has_the_bits_and_the_state_of_timms_in_fp32(name, monkeypatch):
    if "adamuon" in name and timm.__version__ == "1.0.26":
        pytest.skip("this timm scales a convolution's update by the wrong shape")
    config = OptimConfig(optimizer=name, weight_decay=0.1, momentum=0.9)
    ours, theirs = (model := weights()), copy.deepcopy(model)
    optimizer = build_optimizer(ours, config, 0.02)
    for seed in range(4):
        step(ours, optimizer, seed)

    in_fp32 = partial(timm.optim.muon.zeropower_via_newtonschulz, dtype=torch.float32)
    monkeypatch.setattr(timm.optim.muon, "zeropower_via_newtonschulz", in_fp32)
    groups = parameter_groups(theirs, config)
    timms = timm.optim.get_optimizer_class(name)(groups, lr=0.02, momentum=0.9)
    for seed in range(4):
        step(theirs, timms, seed)
    assert_same_weights(ours.state_dict(), theirs.state_dict())
    assert_same_weights(optimizer.state_dict()["state"], timms.state_dict()["state"])


@pytest.mark.parametrize("name", NAMES)
def test_skipping_on_the_device_equals_not_stepping(name):
    config = OptimConfig(optimizer=name, weight_decay=0.1, momentum=0.9)
    plain, gated = (model := weights()), copy.deepcopy(model)
    reference, optimizer = (build_optimizer(each, config, 0.02) for each in (plain, gated))
    for seed in range(4):
        before = copy.deepcopy(gated.state_dict())
        for weight in gated:
            weight.grad = torch.full_like(weight, [torch.nan, torch.inf][seed % 2])
        optimizer.step(torch.tensor(False))
        assert_same_weights(gated.state_dict(), before)
        step(gated, optimizer, seed, torch.tensor(True))
        step(plain, reference, seed)
    assert_same_weights(gated.state_dict(), plain.state_dict(), tolerance=1e-5)


def test_the_schedule_reaches_every_parameter():
    before = copy.deepcopy(model := weights())
    optimizer = build_optimizer(model, OptimConfig(optimizer="muon", weight_decay=0.1), 0.02)
    set_lr(optimizer, 0.0)
    step(model, optimizer, 0)
    assert_same_weights(model.state_dict(), before.state_dict())


def test_no_optimizer_patches_a_library():
    sources = Path(foveal.optim.__file__).parent.glob("*.py")
    assert not [path.name for path in sources if "unittest" in path.read_text()]
