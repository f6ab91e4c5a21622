"""Real ranks, each with a cache of its own as on separate machines, and a slow disk."""

import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.processes import ended, free_port, started
from tests.support import TINY_FLAGS, assert_same_weights, weights_of, write_class_folders

pytestmark = pytest.mark.slow

TIMEOUT = 10
RANK = """
import os, sys, time
from pathlib import Path
from foveal.cli import main
from foveal.data import stamps
from foveal.data.stores.base import EncodedImages
from foveal.data.survey.tree import Tree
from foveal.engine import dist_init
import foveal.training.train

rank, walk, find_device = os.environ["SLURM_PROCID"], Tree.on_disk, dist_init.find_device

def find_own_device(name, info):
    assert (info.local_rank, info.local_size) == (int(rank), 2)
    return find_device(name, info)

dist_init.find_device = find_own_device

def slow_walk(*arguments):
    time.sleep(float(os.environ["DELAY"]))
    return walk(*arguments)

if rank == "0":
    Tree.on_disk = slow_walk
else:
    del Tree.on_disk, stamps.stamp_of, EncodedImages.hash_of
Path(f"ready-{rank}").touch()
while len([*Path().glob("ready-*")]) < 2:
    time.sleep(0.05)
sys.exit(main(sys.argv[1:]))
"""


def under_srun(*arguments, delay=0):
    job = {"SLURM_STEP_NUM_TASKS": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    job |= {"DELAY": delay}
    command = sys.executable, "-c", RANK, *arguments
    with ExitStack() as stack:
        own = [{"SLURM_PROCID": n, "SLURM_LOCALID": n, "FOVEAL_CACHE": f".c{n}"} for n in (0, 1)]
        ranks = [stack.enter_context(started(*command, **job, **env)) for env in own]
        return [*map(ended, ranks)]


def test_only_rank_0_looks_at_the_data_and_may_outlast_the_timeout(cli):
    write_class_folders(Path("data"), {"red": 15, "blue": 15})
    flags = ["train", "--data", "data", *TINY_FLAGS, "--steps", 2, "--micro-batch", 4]
    ranks = under_srun(*flags, "--out", "two", "--parallel.timeout", TIMEOUT, delay=TIMEOUT + 2)
    assert [rank.status for rank in ranks] == [0, 0], [rank.err for rank in ranks]
    cli(*flags, "--out", "one")
    assert Path("two/data.json").read_text() == Path("one/data.json").read_text()
    # BatchNorm's running statistics depend on the number of processes.
    two, one = ({k: v for k, v in weights_of(r).items() if "weight" in k} for r in ("two", "one"))
    assert_same_weights(two, one, 1e-5)


def test_a_refusal_of_the_data_reaches_every_rank():
    write_class_folders(Path("data"), {"red": 3})
    ranks = under_srun("train", "--data", "data", *TINY_FLAGS)
    assert [rank.status for rank in ranks] == [2, 2]
    assert "single class" in ranks[0].err
