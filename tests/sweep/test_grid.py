"""What `--over` accepts, the folders that it names, and how devices are shared out."""

import os
import re

import pytest
import torch

from foveal import InputError, Recipe
from foveal.engine import cores
from foveal.reporting.sweep_record import SweepRun
from foveal.training.sweep.devices import share_out
from foveal.training.sweep.grid import folder_name, parse_axes


@pytest.mark.parametrize(
    ("word", "axes"),
    [
        ("lr=1e-3,.01", {"lr": [0.001, 0.01]}),
        ("weight-decay=0,0.1", {"weight_decay": [0, 0.1]}),
        ("mix.mixup=0,0.2", {"mix.mixup": [0, 0.2]}),
        ("cosub=true,False", {"cosub": [True, False]}),
        ("model_args.depth=2,4", {"model_args.depth": [2, 4]}),
        ("model_args={a=1,b=2},{a=3}", {"model_args": [{"a": 1, "b": 2}, {"a": 3}]}),
        ("mean=[0,0,0],[1,1,1]", {"mean": [[0, 0, 0], [1, 1, 1]]}),
        ("image_size=32,24x48", {"image_size": [32, [24, 48]]}),
        ("data=2024,'a,b',it's", {"data": ["2024", "a,b", "it's"]}),
        ("model=hf:org/a,resnet18", {"model": ["hf:org/a", "resnet18"]}),
    ],
)
def test_values_are_read_as_their_field_reads_them(word, axes):
    assert parse_axes([word], Recipe) == axes


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("lr", "FIELD=A,B"),
        ("lr=1, 2", "empty value"),
        ("lr=1e-3,0.001", "twice"),
        ("lr=1 lr=2", "twice"),
        ("lr=nan", "lr cannot be 'nan'"),
        ("lr=-1", "lr cannot be '-1'"),
        ("precision=bf61", "bf16"),
        ("mixup=1", "mix.mixup"),
        ("mix=1", "no field 'mix'"),
        ("out=a,b", "cannot be swept"),
    ],
)
def test_a_bad_grid_is_refused_with_its_cause(words, cause):
    with pytest.raises(InputError, match=cause):
        parse_axes(words.split(), Recipe)


def test_any_values_get_short_portable_folders_of_their_own():
    odd = ["../up", "a/b", "a\\b", "a-b", "A-B", "a b", "a.", "", "猫", "犬", "x\n", "C:*?", None]
    odd += ["y" * 300 + "1", "1" + "y" * 300, "2" + "y" * 300, [1, 2], {"a": 1}]
    taken = set()
    for value in odd:
        name = folder_name({"data": value}, taken)
        assert re.fullmatch(r"[\w=.+-]{1,80}(?<!\.)", name, re.ASCII)
        assert SweepRun(name=name, values={}).name.lower() not in taken
        taken.add(name.lower())
    assert folder_name({"lr": 0.001, "seed": 0}, taken) == "lr=0.001_seed=0"


def test_each_run_sees_one_of_the_visible_gpus_and_its_own_cpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {*range(1000, 1008)}, raising=False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5, 2,7")
    shares = share_out(2, None)
    assert [share.environment["CUDA_VISIBLE_DEVICES"] for share in shares] == ["5", "2"]
    assert [share.cpus for share in shares] == [[*range(1000, 1004)], [*range(1004, 1008)]]
    assert all("CUDA_VISIBLE_DEVICES" not in share.environment for share in share_out(4, "cpu"))
    for count, device, cause in ((4, None, "sees 3 GPUs"), (2, "cuda:1", "names one GPU")):
        with pytest.raises(InputError, match=cause):
            share_out(count, device)


def test_runs_side_by_side_divide_a_containers_quota(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {*range(1000, 1064)}, raising=False)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 64)
    monkeypatch.setattr(cores, "_cgroup_quotas", lambda: [8])
    environment = share_out(2, "cpu")[1].environment
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert (cores.usable_cores(), environment["OMP_NUM_THREADS"]) == (4, "4")
