"""Finds this process's rank and device, and initialises the process group."""

import gc
import ipaddress
import logging
import os
import re
import secrets
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import NamedTuple

import torch
import torch.distributed as dist

from foveal.distributed import DistContext
from foveal.engine.memory import cap_gpu_memory
from foveal.errors import InputError, RunError, counted, first_line

log = logging.getLogger(__name__)

# gloo raises a plain RuntimeError, so only the message identifies it.
_LOST_CONTACT = re.compile(r"(closed|reset) by (remote )?peer|Timed out waiting|gloo/transport")


class RankInfo(NamedTuple):
    """A process's rank and world size, in the job and on its node."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    rendezvous: str = "env://"


class PeerLost(RunError):
    """Another rank died or timed out. Its own error, if any, gives the cause."""


def rank_from_launcher() -> RankInfo | None:
    """Return the rank that torchrun or Slurm has assigned, or None outside such a job."""
    env = os.environ
    if dist.is_available() and dist.is_initialized():
        rank, size = dist.get_rank(), dist.get_world_size()
    elif "RANK" in env and "WORLD_SIZE" in env:
        rank, size = int(env["RANK"]), int(env["WORLD_SIZE"])
    else:
        return _rank_from_slurm()
    return RankInfo(rank, size, int(env.get("LOCAL_RANK", 0)), int(env.get("LOCAL_WORLD_SIZE", 1)))


def find_device(name: str | None, rank_info: RankInfo) -> torch.device:
    if name is None:
        has_mps = torch.backends.mps.is_available() and rank_info.size == 1
        name = "cuda" if torch.cuda.is_available() else "mps" if has_mps else "cpu"
    if not re.fullmatch(r"cpu|mps|cuda(:\d+)?", name):
        raise InputError(f"There is no device '{name}'. Use cpu, cuda, cuda:N or mps.")
    if name == "mps" and not (torch.backends.mps.is_available() and rank_info.size == 1):
        raise InputError("mps needs Apple silicon and a single process. Use --device cpu.")
    if not name.startswith("cuda"):
        return torch.device(name)
    count = torch.cuda.device_count()
    # Slurm may make only one GPU visible to each task.
    bound = count == 1 and "SLURM_LOCALID" in os.environ
    index = int(name.partition(":")[2] or 0) + (0 if bound else rank_info.local_rank)
    if index >= count:
        raise InputError(
            f"There is no cuda:{index}: PyTorch sees {counted(count, 'GPU')}. "
            "Use fewer --devices, or --device cpu."
        )
    return torch.device("cuda", index)


@contextmanager
def init_distributed(
    rank_info: RankInfo, device_name: str | None, timeout: float
) -> Iterator[DistContext]:
    device = find_device(device_name, rank_info)
    if device.type == "cuda":
        # Deterministic mode needs this, and cuBLAS reads it only at the first matmul.
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.cuda.set_device(device)
        cap_gpu_memory(device)
    group = DistContext(device, rank_info.rank, rank_info.size, rank_info.local_size)
    if rank_info.size == 1:
        yield group
        return
    owns_group = not dist.is_initialized()
    # Windows builds have no NCCL, and gloo takes CUDA tensors too.
    uses_nccl = device.type == "cuda" and dist.is_nccl_available()
    try:
        if owns_group:
            _check_gloo_address(rank_info)
            limit = timedelta(seconds=timeout)
            dist.init_process_group(
                "cpu:gloo,cuda:nccl" if uses_nccl else "gloo",
                store=_rendezvous(rank_info, limit),
                rank=rank_info.rank,
                world_size=rank_info.size,
                timeout=limit,
            )
        yield group
    except Exception as error:
        if owns_group and uses_nccl and dist.is_initialized():
            # NCCL's orderly shutdown would wait for peers that are waiting for us.
            dist.distributed_c10d._abort_process_group()
        if lost := as_peer_lost(error):
            raise lost from error
        raise
    finally:
        if owns_group and dist.is_initialized():
            # Free DDP before the group, or its threads can abort the process at exit.
            gc.collect()
            dist.destroy_process_group()


def _check_gloo_address(rank_info: RankInfo) -> None:
    """Warn if gloo would listen on loopback: Debian and Ubuntu map the host name to 127.0.1.1."""
    if rank_info.size == rank_info.local_size or "GLOO_SOCKET_IFNAME" in os.environ:
        return
    with suppress(OSError):
        address = socket.gethostbyname(host := socket.gethostname())
        if rank_info.local_rank == 0 and ipaddress.ip_address(address).is_loopback:
            # Logged as an error, because ranks other than 0 hide warnings.
            log.error(
                f"'{host}' resolves to {address}, which other machines cannot reach. If the job "
                "spans several, set GLOO_SOCKET_IFNAME to the network interface, such as eth0."
            )


def _rendezvous(rank_info: RankInfo, limit: timedelta) -> dist.Store:
    """Return the job's store, under a prefix that no earlier attempt has used.

    torchrun keeps its store across restarts, with dead ranks' addresses in it, and its nodes
    disagree on the attempt's number. So rank 0 picks a new prefix and sends it to each rank under a
    random token, which only a live rank waits on.
    """
    store, _, _ = next(
        dist.rendezvous(rank_info.rendezvous, rank_info.rank, rank_info.size, timeout=limit)
    )
    store.set_timeout(limit)
    token = secrets.token_hex(8)
    if rank_info.rank > 0:
        store.set(f"foveal/token/{rank_info.rank}", token)
        attempt = store.get(f"foveal/attempt/{token}").decode()
        store.set(f"{attempt}/met/{rank_info.rank}", "yes")
        return dist.PrefixStore(attempt, store)
    deadline = time.monotonic() + limit.total_seconds()
    for rank in range(1, rank_info.size):
        while not store.check([f"{token}/met/{rank}"]):
            if time.monotonic() > deadline:
                raise PeerLost(f"Process {rank} did not join the job.")
            store.set(f"foveal/attempt/{store.get(f'foveal/token/{rank}').decode()}", token)
            time.sleep(0.002)
    return dist.PrefixStore(token, store)


def as_peer_lost(error: BaseException) -> PeerLost | None:
    """Translate a process group's connection error. Others, such as a Dataset's, give None."""
    is_from_gloo = type(error) is RuntimeError and _LOST_CONTACT.search(str(error))
    if is_from_gloo or isinstance(error, dist.DistError):
        detail = re.sub(r"^\[.*?\] |\. This is typically.*", "", first_line(error))
        return PeerLost(f"Lost contact with another process of the job ({detail}).")
    return None


def _rank_from_slurm() -> RankInfo | None:
    env = os.environ
    # Only srun sets this. A batch script has SLURM_NTASKS too, although it runs alone.
    size = int(env.get("SLURM_STEP_NUM_TASKS", 1))
    if size == 1:
        return None
    nodes = env.get("SLURM_STEP_NODELIST") or env.get("SLURM_JOB_NODELIST", "localhost")
    host = env.get("MASTER_ADDR") or first_host(nodes)
    port = env.get("MASTER_PORT") or 20000 + int(env.get("SLURM_JOB_ID", 0)) % 10000
    node_count = int(env.get("SLURM_STEP_NUM_NODES") or env.get("SLURM_NNODES") or 1)
    rank, local_rank = int(env["SLURM_PROCID"]), int(env.get("SLURM_LOCALID", 0))
    return RankInfo(rank, size, local_rank, -(-size // node_count), f"tcp://{host}:{port}")


def first_host(nodes: str) -> str:
    """Return the first host of a Slurm node list such as gpu[03-06,09],big1."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).split(",")[0]
