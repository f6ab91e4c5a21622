"""The automatic batch grows with the devices, and the automatic rate with it."""

import pytest
import torch

from foveal.config.recipe import RunSettings
from foveal.distributed import DistContext
from foveal.training.auto import TaskDefaults, choose_run, schedule_of
from tests.pretend_gpu import pretend_gpu

IMAGENET = TaskDefaults(1_281_167, 64, 100, 1e-3, cpu_micro_batch=32)


def chosen(devices, gibibytes=8, defaults=IMAGENET, **given):
    with pretend_gpu(gibibytes=gibibytes):
        dist = DistContext(torch.device("cuda"))
        settings = choose_run(RunSettings(**given), defaults, dist, devices)
    return settings.batch_size, schedule_of(settings, defaults.samples).peak


@pytest.mark.parametrize(
    ("devices", "gibibytes", "batch"),
    [
        (1, 8, 64),
        (1, 23, 128),
        (1, 79, 256),
        (3, 8, 192),
        (8, 8, 512),
        (8, 79, 2048),
        (64, 79, 2048),
    ],
)
def test_adams_rate_follows_the_root_of_the_batch_and_sgds_the_batch(devices, gibibytes, batch):
    growth = batch / 64
    assert chosen(devices, gibibytes) == (batch, pytest.approx(1e-3 * growth**0.5, rel=0.01))
    assert chosen(devices, gibibytes, optimizer="sgd") == (batch, pytest.approx(0.05 * growth))


@pytest.mark.parametrize(
    ("samples", "epochs", "batch"),
    [(500, 30, 64), (5000, 5, 64), (5000, 30, 256), (20_000, 10, 512)],
)
def test_a_short_run_keeps_steps_to_learn_in(samples, epochs, batch):
    assert chosen(8, 79, IMAGENET._replace(samples=samples, epochs=epochs))[0] == batch


def test_given_values_are_kept():
    assert chosen(8, 79, batch_size=128) == (128, 1e-3)
    assert chosen(8, 79, lr=0.02) == (2048, 0.02)
    assert chosen(8, lr_batch=64) == (512, pytest.approx(8e-3))
    assert chosen(8, 79, steps=1000)[0] == 512
    assert chosen(1, 79, steps=1000)[0] == 64
