import random

import numpy as np
import pytest
import torch
from torch import nn

import foveal
from tests.support import TINY, StopAt, assert_same_run, fit, lines_of, mlp, points, weights_of

IN_MEMORY = {"crop": "shift", "shift": 2, "flip": 0.5}
STREAMED = {"crop": "resized", "flip": 0.5}


@pytest.mark.parametrize("augment", [IN_MEMORY, STREAMED], ids=["in memory", "streamed"])
def test_stops_and_workers_change_no_bit(photos, augment):
    recipe = {
        **TINY,
        "data": photos,
        "augment": augment,
        "epochs": 3,
        "micro_batch": 4,
        "log_every": 4,
    }
    unbroken = foveal.train(**recipe, out="unbroken", workers=0)
    assert_same_run(unbroken, foveal.train(**recipe, out="workers", workers=2))

    for step, workers in [(3, 0), (7, 2)]:  # An epoch is four and a half steps.
        run = foveal.train(**recipe, out="broken", workers=workers, hooks=[StopAt(step)])
        assert (run.status, run.steps) == ("stopped", step)
    assert_same_run(unbroken, foveal.train(**recipe, out="broken", workers=0))

    other_seed = foveal.train(**recipe, seed=1)
    assert not torch.equal(weights_of(other_seed)["head.bias"], weights_of(unbroken)["head.bias"])


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 30

    def __getitem__(self, index):
        inputs = torch.randn(6) + random.random() + np.random.rand()
        return inputs, inputs[:2] * index / 30


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_users_random_dataset_resumes_exactly(precision):
    def run(out, **settings):
        model = mlp(nn.BatchNorm1d(16), nn.Dropout(0.2))
        return fit(model, train=Noisy(), val=points(9), out=out, precision=precision, **settings)

    run("broken", hooks=[StopAt(5)], workers=2)
    assert_same_run(run("unbroken"), run("broken"))


def test_another_model_is_refused():
    fit(mlp(), out="run", hooks=[StopAt(5)])
    with pytest.raises(foveal.InputError, match="another model"):
        fit(mlp(nn.LayerNorm(16)), out="run")
    assert fit(mlp(), out="run").status == "finished"


def test_the_callers_generators_are_left_as_they_were(photos):
    def draws(work):
        torch.manual_seed(1), random.seed(1), np.random.seed(1)
        work()
        return torch.rand(1).item(), random.random(), np.random.rand()

    assert draws(lambda: foveal.train(**TINY, data=photos, steps=2)) == draws(lambda: None)


def test_everything_at_once_resumes_exactly(photos):
    foveal.train(**TINY | {"image_size": 16}, data=photos, steps=3, out="teacher")
    recipe = TINY | {
        "data": photos,
        "steps": 12,
        "micro_batch": 4,
        "clip": 0.5,
        "precision": "fp16",
        "mix": {"mixup": 0.8, "cutmix": 1, "until": 0.75},
        "distill": {"teacher": "teacher", "temperature": 2},
        "ema": {"decay": 0.9},
        "balance": "sampling",
        "augment": {
            "policy": "rand-m9-mstd0.5-inc1",
            "erase": 0.5,
            "repeats": 2,
            "scales": [8, 12],
        },
    }
    foveal.train(**recipe, out="broken", hooks=[StopAt(7)], workers=2)
    unbroken = foveal.train(**recipe, out="unbroken", workers=0)
    assert_same_run(foveal.train(out="broken"), unbroken)
    assert lines_of(unbroken, "lr")[-1]["from_teacher"] > 0
