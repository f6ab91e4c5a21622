"""What can be shown of the code for other devices without having one."""

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import foveal
from foveal.distributed import DistContext
from foveal.engine.config import ParallelConfig
from foveal.engine.parallel import distribute
from foveal.optim.config import EmaConfig
from foveal.optim.ema import ModelEma
from tests.support import TINY


def test_sync_batchnorm_replaces_the_layers_and_needs_cuda(photos, monkeypatch):
    monkeypatch.setattr(DistContext, "broadcast_", lambda _, tensor: tensor)
    config = ParallelConfig(sync_batchnorm=True)
    model, images = foveal.create_model("test_efficientnet").eval(), torch.randn(2, 3, 32, 32)
    before = model(images)
    strategy = distribute(model, config, DistContext(size=2), second_order=False)
    assert isinstance(strategy.model.bn1, nn.SyncBatchNorm)
    torch.testing.assert_close(strategy.model(images), before)
    with pytest.raises(foveal.InputError, match="needs CUDA"):
        foveal.train(
            **TINY, data=photos, devices=2, parallel={"sync_batchnorm": True}, dry_run=True
        )


@pytest.mark.parametrize("on_cpu", [False, True])
def test_on_cpu_holds_the_average_away_from_the_device(on_cpu):
    live = []

    class OnDevice(torch.Tensor):
        """Refuses to be mixed with host tensors, except by copying."""

        def to(self, device, non_blocking):
            assert (device, non_blocking) == ("cpu", False)
            return self.as_subclass(torch.Tensor).clone()

        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            tensors = [t for t in tree_leaves(args) if isinstance(t, torch.Tensor)]
            assert func.__name__ == "copy_" or all(isinstance(t, cls) for t in tensors)
            return super().__torch_function__(func, types, args, kwargs)

    live.append(torch.ones(3).as_subclass(OnDevice))
    average = ModelEma(lambda: live, EmaConfig(decay=0.5, warmup=False, on_cpu=on_cpu))
    live[0] += 2
    average.update_if(torch.tensor(True).as_subclass(OnDevice), 0)
    assert isinstance(average._held[0], OnDevice) != on_cpu
    with average.applied():
        assert live[0].tolist() == [2, 2, 2]
    assert live[0].tolist() == [3, 3, 3]
