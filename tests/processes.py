"""Runs the command in real processes."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from tests.support import REPOSITORY, Outcome

FOVEAL = [sys.executable, "-m", "foveal"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
PATIENCE = 180


@contextmanager
def started(*command, **env):
    """The process and all that it starts are gone when the block ends."""
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(REPOSITORY)]))
    env = {"PYTHONPATH": path, "GLOO_SOCKET_IFNAME": loopback, **env}
    with subprocess.Popen(
        [str(word) for word in command],
        env=os.environ | {name: str(value) for name, value in env.items()},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            yield process
        finally:
            kill(process)


def kill(process):
    """kill -9 for a process that `started` made, and for its children."""
    family = []
    if process.poll() is None:
        with suppress(psutil.NoSuchProcess):
            family = psutil.Process(process.pid).children(recursive=True)
        os.killpg(process.pid, signal.SIGKILL)
    for member in family:
        with suppress(psutil.NoSuchProcess):
            member.kill()
    process.wait()
    wait_until(lambda: not any(_is_alive(member) for member in family))


def ended(process):
    out, err = process.communicate(timeout=PATIENCE)
    return Outcome(process.returncode, out, err)


def run(*arguments, **env):
    with started(*FOVEAL, *arguments, **env) as process:
        return ended(process)


def wait_until(condition, process=None):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert process is None or process.poll() is None, ended(process).err
        assert time.monotonic() < deadline
        time.sleep(0.001)


def saved_step(out):
    return max((int(path.name[5:]) for path in Path(out).glob("checkpoints/step-*")), default=0)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _is_alive(member):
    try:
        return member.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
