"""Counts the CPU cores that a rank may really use, under Slurm and in containers too."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

CORES_VARIABLE = "FOVEAL_CORES"
"""A limit on the cores. It gives each of a sweep's runs its part of a quota that they all see."""

_MEMBERSHIPS, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def usable_cores(ranks: int = 1) -> int:
    """The cores of this process, as one of `ranks` on its machine."""
    own = _affinity(0)
    tasks = math.ceil(
        _slurm("STEP_NUM_TASKS", "NTASKS", default=1)
        / _slurm("STEP_NUM_NODES", "NNODES", default=1)
    )
    # What all the ranks share. A launcher that has bound each one to cores of its own has more.
    shared = [*_cgroup_quotas()]
    if (limit := os.environ.get(CORES_VARIABLE, "")).isdecimal():
        shared.append(int(limit))
    if on_node := tasks * _slurm("CPUS_PER_TASK") or _slurm("CPUS_ON_NODE"):
        shared.append(on_node)
    if not (on_node and tasks > 1 and "SLURM_STEP_NUM_TASKS" in os.environ):
        shared.append(len(own | _affinity(os.getppid())))
    return max(1, min(len(own), min(shared) // ranks))


def _affinity(pid: int) -> set[int]:
    if not hasattr(os, "sched_getaffinity"):
        return set(range(os.cpu_count() or 1))
    try:
        return set(os.sched_getaffinity(pid))
    except OSError:  # The parent has ended, or is hidden.
        return set()


def _slurm(*names: str, default: int = 0) -> int:
    values = (os.environ.get(f"SLURM_{name}", "") for name in names)
    return next((int(value) for value in values if value.isdecimal() and int(value)), default)


def _cgroup_quotas() -> Iterator[int]:
    """The limits on CPU time, in cores, of this process's cgroup and of those above it.

    A container may see its own cgroup as the root, with none of the folders that are named.
    """
    with suppress(OSError):
        for line in _MEMBERSHIPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers and "cpu" not in controllers.split(","):
                continue
            # Version 1 has a folder for each controller, and version 2 names none.
            files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            own = PurePosixPath(path.lstrip("/"))
            for group in (own, *own.parents):
                folder = _CGROUPS / ("cpu" if controllers else "") / group
                with suppress(OSError, ValueError):  # "max" means no limit, as -1 does.
                    words = " ".join((folder / name).read_text() for name in files).split()
                    quota, period = map(int, words)
                    if quota > 0:
                        yield math.ceil(quota / period)
