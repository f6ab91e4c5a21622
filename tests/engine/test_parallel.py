"""What can be shown of the code for other devices without having one."""

import pytest
import torch
from torch import nn

import foveal
from foveal.engine.config import ParallelConfig
from foveal.engine.parallel import distribute
from foveal.group import Group
from foveal.optim.averaging import Average
from foveal.optim.config import AverageConfig
from tests.support import TINY, mlp


def test_sync_batchnorm_replaces_the_layers_and_needs_cuda(photos, monkeypatch):
    monkeypatch.setattr(Group, "broadcast_", lambda _, tensor: tensor)
    config = ParallelConfig(sync_batchnorm=True)
    placed = distribute(mlp(nn.BatchNorm1d(16)), config, Group(size=2), by_hand=False)
    assert isinstance(placed.model[1], nn.SyncBatchNorm)
    with pytest.raises(foveal.InputError, match="needs CUDA"):
        foveal.train(
            **TINY, data=photos, devices=2, parallel={"sync_batchnorm": True}, dry_run=True
        )


@pytest.mark.parametrize("on_cpu", [False, True])
def test_on_cpu_holds_the_average_away_from_the_device(on_cpu):
    moves = []

    class OnDevice(torch.Tensor):
        def cpu(self):
            moves.append(self.shape)
            return self.as_subclass(torch.Tensor)

    weights = [torch.ones(3).as_subclass(OnDevice)]
    Average(lambda: weights, AverageConfig(decay=0.5, on_cpu=on_cpu))
    assert moves == [(3,)] * on_cpu
