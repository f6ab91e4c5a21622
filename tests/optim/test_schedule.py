import pytest
import torch
from timm import scheduler

from foveal.optim.config import ScheduleConfig
from foveal.optim.schedule import Schedule

DECAYS = {"t_initial": 90, "lr_min": 0.01, "warmup_prefix": True}


@pytest.mark.parametrize(
    ("fields", "peer", "options"),
    [
        ({"floor": 0.01}, scheduler.CosineLRScheduler, DECAYS),
        (
            {"floor": 0.01, "from_start": True},
            scheduler.CosineLRScheduler,
            {"t_initial": 100, "lr_min": 0.01},
        ),
        (
            {"shape": "polynomial", "floor": 0.01, "power": 2},
            scheduler.PolyLRScheduler,
            DECAYS | {"power": 2},
        ),
        ({"shape": "linear", "floor": 0.01}, scheduler.PolyLRScheduler, DECAYS | {"power": 1}),
        (
            {"shape": "step", "step_epochs": 4, "step_factor": 0.5},
            scheduler.StepLRScheduler,
            {"decay_t": 20, "decay_rate": 0.5, "warmup_prefix": True},
        ),
        ({"shape": "constant"}, scheduler.StepLRScheduler, {"decay_t": 1000}),
    ],
)
def test_rates_equal_timms(fields, peer, options):
    ours = Schedule(ScheduleConfig(warmup_epochs=2, warmup_lr=0.05, **fields), 0.3, 100, 5)
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=0.3)
    theirs = peer(optimizer, warmup_t=10, warmup_lr_init=0.05, **options)
    for step in range(100):
        theirs.step(step)
        assert ours(step) == pytest.approx(optimizer.param_groups[0]["lr"])
