"""Starts `python -m MODULE` by forking a process that has already imported torch and foveal.

The imports take several seconds, and the runs that tests make a fraction of one. A forked command
is still a real process, with its own session, environment, pipes and exit status.
"""

import atexit
import gc
import json
import multiprocessing.forkserver
import multiprocessing.resource_tracker
import multiprocessing.util
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from importlib import import_module

_PRELOADED = [
    "foveal.cli",
    "foveal.training.train",
    "jinja2",
    "timm",
    "torch._dynamo",
    "torch.distributed.fsdp",
    "torch.distributed.run",
    "tyro",
]


class Forked:
    """The part of subprocess.Popen that the tests use."""

    def __init__(self, arguments, env):
        (out, their_out), (err, their_err), (status, their_status) = (os.pipe() for _ in range(3))
        request = json.dumps([arguments, env, os.getcwd()]).encode()  # noqa: PTH109
        theirs = [their_out, their_err, their_status]
        socket.send_fds(_connection(env["PYTHONPATH"]), [request], theirs)
        for descriptor in theirs:
            os.close(descriptor)
        self.stdout, self.stderr = os.fdopen(out), os.fdopen(err)
        self._status = os.fdopen(status, "rb", buffering=0)
        self.pid, self.returncode = int(self._status.readline()), None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for file in (self.stdout, self.stderr, self._status):
            file.close()

    def poll(self):
        has_ended = select.select([self._status], [], [], 0)[0]
        return self.wait() if has_ended else None

    def wait(self, timeout=None):
        if self.returncode is None:
            if not select.select([self._status], [], [], timeout)[0]:
                raise subprocess.TimeoutExpired(f"process {self.pid}", timeout)
            self.returncode = int(self._status.readline())
        return self.returncode

    def communicate(self, timeout=None):
        readers = ThreadPoolExecutor(2)
        texts = [readers.submit(pipe.read) for pipe in (self.stdout, self.stderr)]
        readers.shutdown(wait=False)
        self.wait(timeout)
        return [text.result(timeout) for text in texts]

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)


@cache
def _connection(python_path):
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    env = os.environ | {"PYTHONPATH": python_path, "OMP_NUM_THREADS": "1"}
    with theirs:
        zygote = subprocess.Popen(
            [sys.executable, "-P", "-m", "tests.zygote"], stdin=theirs, env=env
        )
    atexit.register(zygote.wait)
    atexit.register(ours.close)
    return ours


def _serve():
    """Fork for each request until the tests end. Returns only in the command's process."""
    connection = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        request, descriptors, *_ = socket.recv_fds(connection, 2**20, 3)
        if not request:
            os._exit(0)
        if os.fork() == 0:
            connection.close()
            _fork_and_report(*descriptors)
            return json.loads(request)
        for descriptor in descriptors:
            os.close(descriptor)


def _fork_and_report(out, err, status):
    """Returns in a child. Its parent stays behind, because only a parent learns the exit code."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if pid := os.fork():
        try:
            os.write(status, b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        finally:
            os._exit(0)
    os.setsid()
    os.write(status, b"%d\n" % os.getpid())
    os.dup2(out, 1)
    os.dup2(err, 2)
    for descriptor in (out, err, status):
        os.close(descriptor)


def _fork_ranks_too():
    """Make `--devices` take its ranks from a forkserver that is a copy of this process.

    The copy is made before the command runs, so ranks inherit none of its state, and their work
    is pickled just as for spawn.
    """

    def fork_server(_python, arguments, kept):
        multiprocessing.util.spawnv_passfds = spawn
        if pid := os.fork():
            return pid
        try:
            # The server ends when the last writer of its pipe does, so must not be one itself.
            for descriptor in set(range(3, 64)) - {*kept, tracker}:
                os.closerange(descriptor, descriptor + 1)
            # As in a spawned rank, whose loader workers are spawned too.
            multiprocessing.context.ForkServerProcess._start_method = "spawn"
            exec(arguments[-1], {})
        finally:
            os._exit(0)

    tracker = multiprocessing.resource_tracker.getfd()
    spawn, multiprocessing.util.spawnv_passfds = multiprocessing.util.spawnv_passfds, fork_server
    multiprocessing.forkserver.ensure_running()
    spawning = import_module("torch.multiprocessing")
    spawning.start_processes = partial(spawning.start_processes, start_method="forkserver")


def _main():
    gc.disable()
    for name in _PRELOADED:
        import_module(name)
    gc.freeze()  # Or every collection in a child would copy all these objects' pages.
    gc.enable()
    import_module("foveal.engine.launch")._GRACE_SECONDS = 4

    (module, *sys.argv[1:]), env, folder = _serve()
    os.environ.clear()
    os.environ.update(env)
    os.chdir(folder)
    sys.path.insert(0, folder)
    import_module("numpy.random").seed()
    import_module("torch").seed()
    _fork_ranks_too()
    runpy.run_module(module, run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    _main()
