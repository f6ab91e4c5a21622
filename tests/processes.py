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
from tests.zygote import Forked

FOVEAL = [sys.executable, "-m", "foveal"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
PATIENCE = 180
# Variables that are read while Python starts or imports, which a forked process has done already.
_READ_EARLY = ("PYTHON", "HF_", "TRITON_", "NUMBA_", "CUDA_")
_ENV_AT_START = dict(os.environ)


@contextmanager
def started(*command, fresh=False, **env):
    """The process and all that it starts are gone when the block ends.

    foveal and torchrun are forked with their imports done. With `fresh`, the command and its ranks
    are new interpreters, as they are for users.
    """
    command = [str(word) for word in command]
    env = os.environ | {name: str(value) for name, value in env.items()}
    can_fork = not fresh and _can_fork(command, env)
    env["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [env.get("PYTHONPATH"), str(REPOSITORY)]))
    with Forked(command[2:], env) if can_fork else _spawn(command, env) as process:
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
    wait_until(lambda: not any(is_alive(member) for member in family))


def ended(process):
    out, err = process.communicate(timeout=PATIENCE)
    return Outcome(process.returncode, out, err)


def run(*arguments, **env):
    with started(*FOVEAL, *arguments, **env) as process:
        return ended(process)


def wait_until(condition, process=None, interval=0.01):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert process is None or process.poll() is None, ended(process).err
        assert time.monotonic() < deadline
        time.sleep(interval)


def saved_step(out):
    return max((int(path.name[5:]) for path in Path(out).glob("checkpoints/step-*")), default=0)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _can_fork(command, env):
    changed = (name for name, value in env.items() if _ENV_AT_START.get(name) != value)
    is_preloaded = sys.platform == "linux" and command[:3] in (FOVEAL, TORCHRUN)
    return is_preloaded and not any(name.startswith(_READ_EARLY) for name in changed)


def _spawn(command, env):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, env=env, text=True, start_new_session=True, **pipes)


def is_alive(member):
    try:
        return member.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
