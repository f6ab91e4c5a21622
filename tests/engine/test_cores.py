"""The cores that a rank may use, under each launcher and in containers."""

import os
from pathlib import Path

import pytest
import torch

from foveal.distributed import DistContext
from foveal.engine import cores
from foveal.inference.resources import choose_workers

SRUN = {"NTASKS": 32, "NNODES": 4, "STEP_NUM_TASKS": 32, "STEP_NUM_NODES": 4, "CPUS_ON_NODE": 64}
ONE_TASK = {"NTASKS": 4, "NNODES": 4, "STEP_NUM_TASKS": 4, "STEP_NUM_NODES": 4}


@pytest.fixture
def machine(monkeypatch):
    def set_up(own, parent=None, slurm=None, memberships="0::/", files=None):
        masks = {0: range(own), os.getppid(): range(parent or own)}
        monkeypatch.setattr(os, "sched_getaffinity", masks.get, raising=False)
        for name, value in (slurm or {}).items():
            monkeypatch.setenv(f"SLURM_{name}", str(value))
        for name, text in ({"memberships": memberships} | (files or {})).items():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_text(text + "\n")
        monkeypatch.setattr(cores, "_MEMBERSHIPS", Path("memberships"))
        monkeypatch.setattr(cores, "_CGROUPS", Path())

    return set_up


@pytest.mark.parametrize(
    ("own", "parent", "slurm", "expected"),
    [
        pytest.param(64, 64, {}, 8, id="torchrun"),
        pytest.param(8, 64, {}, 8, id="a launcher that binds"),
        pytest.param(4, 4, {}, 1, id="more ranks than cores"),
        pytest.param(8, 8, SRUN | {"CPUS_PER_TASK": 8}, 8, id="srun that binds"),
        pytest.param(128, 128, SRUN | {"CPUS_PER_TASK": 6}, 6, id="srun that does not"),
        pytest.param(1, 1, SRUN | {"CPUS_PER_TASK": 8}, 1, id="srun that gives less"),
        pytest.param(64, 64, SRUN, 8, id="no cpus-per-task"),
        pytest.param(48, 48, ONE_TASK | {"CPUS_PER_TASK": 48}, 6, id="torchrun under srun"),
        pytest.param(128, 128, {"NTASKS": 8, "CPUS_PER_TASK": 4}, 4, id="sbatch alone"),
        pytest.param(64, 64, {"NTASKS": "", "NNODES": 0, "CPUS_ON_NODE": "8(x2)"}, 8, id="odd"),
    ],
)
def test_each_of_eight_ranks_gets_its_share(machine, own, parent, slurm, expected):
    machine(own, parent, slurm)
    assert cores.usable_cores(8) == expected


def test_the_documented_slurm_script_gets_seven_workers_for_each_gpu(machine):
    machine(8, slurm=SRUN | {"CPUS_PER_TASK": 8})
    assert choose_workers(DistContext(torch.device("cuda"), 3, 32, 8)) == 7


def version_1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": str(quota), f"{folder}/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("memberships", "files", "expected"),
    [
        ("0::/", {"cpu.max": "400000 100000"}, 4),
        ("0::/", {"cpu.max": "150000 100000"}, 2),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/pod/c", {"pod/c/cpu.max": "max 100000", "pod/cpu.max": "600000 100000"}, 6),
        ("2:cpuset:/\n1:cpu,cpuacct:/docker/c", version_1("cpu/docker/c", 300000), 3),
        ("1:cpu,cpuacct:/docker/hidden", version_1("cpu", 500000), 5),
        ("1:cpu:/", version_1("cpu", -1), 64),
        ("0::/", {}, 64),
    ],
)
def test_a_containers_quota_is_shared_by_its_ranks(machine, memberships, files, expected):
    machine(64, memberships=memberships, files=files)
    assert (cores.usable_cores(), cores.usable_cores(2)) == (expected, expected // 2)
