"""Resuming on other hardware, and the branches for systems that the tests do not run on."""

import gc
import logging
import os
import signal
import socket
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import foveal
from foveal.distributed import DistContext
from foveal.engine import dist_init as joining
from foveal.engine.memory import is_out_of_memory
from tests.pretend_gpu import pretend_gpu
from tests.support import TINY, Regression, StopAt, assert_same_run, fit, lines_of, mlp

ANYWHERE = {name: value for name, value in TINY.items() if name != "device"} | {"steps": 8}


@pytest.fixture(autouse=True)
def _without_real_gpu():
    if torch.accelerator.is_available():
        pytest.skip("these runs must find no GPU but the pretend one")


def hardware_of(run):
    return run.settings["device"], run.settings["precision"]


def test_automatic_choices_follow_the_hardware_with_a_notice(photos, capsys):
    with pretend_gpu((8, 0)):
        run = foveal.train(**ANYWHERE, data=photos, out="run", hooks=[StopAt(2)])
    assert hardware_of(run) == ("cuda", "bf16")
    with pretend_gpu((7, 5)):
        run = foveal.train(out="run", hooks=[StopAt(4)])
    assert hardware_of(run) == ("cuda", "fp16")
    assert "precision changes from bf16 to fp16" in capsys.readouterr().err
    assert hardware_of(foveal.train(out="run", hooks=[StopAt(6)])) == ("cpu", "fp32")
    assert "device changes from cuda to cpu" in capsys.readouterr().err
    with pretend_gpu((8, 0)):
        run = foveal.train(out="run")
    assert (hardware_of(run), run.status) == (("cuda", "bf16"), "finished")


def test_what_the_user_chose_stays_until_changed(photos, cli):
    foveal.train(**TINY, data=photos, steps=8, precision="bf16", out="run", hooks=[StopAt(2)])
    with pretend_gpu():
        assert hardware_of(foveal.train(out="run", hooks=[StopAt(4)])) == ("cpu", "bf16")
    done = cli("resume", "run", "--precision", "fp16")
    assert (done.status, "precision changes from bf16 to fp16" in done.err) == (0, True)
    assert "loss_scale" in lines_of("run", "lr")[-1]


def test_a_gpu_run_with_no_record_of_its_choices_resumes_on_the_cpu(photos, cli):
    with pretend_gpu():
        foveal.train(**ANYWHERE, data=photos, out="run", hooks=[StopAt(2)])
    Path("run/hardware.json").unlink()
    assert cli("resume", "run").status == 0
    assert hardware_of(foveal.train(out="run")) == ("cpu", "fp32")


def test_automatic_workers_are_chosen_again(photos, monkeypatch):
    recipe = ANYWHERE | {"data": photos, "augment": {"crop": "resized"}, "out": "run"}
    for step, cores, workers in [(2, 4, 1), (4, 2, 0)]:
        monkeypatch.setattr("foveal.inference.resources.usable_cores", lambda _, n=cores: n)
        assert foveal.train(**recipe, hooks=[StopAt(step)]).settings["workers"] == workers
    assert_same_run(foveal.train(**recipe), foveal.train(**recipe | {"out": "unbroken"}))


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (torch.AcceleratorError("CUDA error: out of memory"), True),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate`"), True),
        (RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"), True),
        (RuntimeError("Invalid buffer size: 18.00 GB"), True),
        (torch.AcceleratorError("CUDA error: device-side assert triggered"), False),
        (foveal.RunError("Process 1 was killed by SIGKILL. Was the machine out of memory?"), False),
    ],
)
def test_every_wording_of_out_of_memory_is_recognised(error, expected):
    assert is_out_of_memory(error) == expected


def test_cublas_is_configured_before_the_first_matrix_product(photos, monkeypatch):
    monkeypatch.delenv("CUBLAS_WORKSPACE_CONFIG", raising=False)
    seen = set()

    def look(*_):
        seen.add(os.environ.get("CUBLAS_WORKSPACE_CONFIG"))

    with pretend_gpu(), nn.modules.module.register_module_forward_pre_hook(look):
        foveal.train(**ANYWHERE | {"steps": 1}, data=photos, deterministic=True)
    assert seen == {":4096:8"}


@pytest.fixture
def backends(monkeypatch):
    """The backends that process groups are started with. None is really started."""
    asked = []
    monkeypatch.setattr(joining, "_rendezvous", lambda *_: None)
    monkeypatch.setattr(dist, "init_process_group", lambda backend, **_: asked.append(backend))
    return asked


@pytest.mark.parametrize("has_nccl", [False, True])
def test_gpus_talk_through_gloo_where_there_is_no_nccl(backends, monkeypatch, has_nccl):
    monkeypatch.setattr(dist, "is_nccl_available", lambda: has_nccl)
    with pretend_gpu(), joining.init_distributed(joining.RankInfo(0, 2, 0, 2), "cuda", 1):
        assert backends == ["cpu:gloo,cuda:nccl" if has_nccl else "gloo"]


@pytest.mark.parametrize(("address", "warns"), [("127.0.1.1", True), ("192.0.2.7", False)])
def test_a_host_name_that_peers_cannot_reach_is_named(
    backends, monkeypatch, caplog, address, warns
):
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)
    monkeypatch.setattr(socket, "gethostbyname", lambda _: address)
    with (
        caplog.at_level(logging.ERROR),
        joining.init_distributed(joining.RankInfo(1, 2, 0, 1), "cpu", 1),
    ):
        assert ("GLOO_SOCKET_IFNAME" in caplog.text) == warns


def test_on_windows_the_gpus_memory_and_the_workers_are_capped(monkeypatch):
    from foveal.training.auto import choose_workers

    caps = []
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (6, 10))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 2)
    monkeypatch.setattr(torch.cuda, "get_per_process_memory_fraction", lambda _: 1)
    monkeypatch.setattr(torch.cuda, "set_per_process_memory_fraction", lambda f, _: caps.append(f))
    monkeypatch.setattr("foveal.inference.resources.usable_cores", lambda _: 32)
    with pretend_gpu(), monkeypatch.context() as windows:
        windows.setattr(sys, "platform", "win32")
        with joining.init_distributed(joining.RankInfo(), None, 1) as group:
            workers = choose_workers(group)
    assert (workers, caps) == (4, [pytest.approx(0.76)])


def test_on_windows_the_launcher_does_not_kill_the_ranks_on_ctrl_c(monkeypatch):
    from foveal.engine import launch

    def press_ctrl_c(*_):
        with monkeypatch.context() as windows:
            windows.setattr(sys, "platform", "win32")
            windows.setattr(os, "kill", lambda *details: killed.append(details))
            signal.raise_signal(signal.SIGINT)
        return {0: "saved"}

    killed, started = [], Mock(processes=[Mock()])
    monkeypatch.setattr(torch.multiprocessing, "start_processes", lambda *_, **__: started)
    monkeypatch.setattr(launch, "_wait_for", press_ctrl_c)
    assert (launch.launch(print, 1), killed) == ("saved", [])


def test_a_file_that_windows_holds_open_is_renamed_once_it_is_free(monkeypatch):
    refused, replace = set(), Path.replace

    def refuse_once(source, target):
        if target not in refused:
            refused.add(target)
            error = PermissionError(13, "being used by another process")
            error.winerror = 32
            raise error
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", refuse_once)
    monkeypatch.setattr(Path, "rename", refuse_once)
    assert fit(mlp(), out="run", save_every=3).status == "finished"
    assert sorted(path.name[-2:] for path in Path("run/checkpoints").iterdir()) == ["09", "12"]


def test_the_first_pass_under_ddp_leaves_room_for_buckets_and_moments(monkeypatch):
    from foveal.engine.parallel import DDPStrategy

    class Counting(Regression):
        def loss(self, model, batch):
            tensors = (o for o in gc.get_objects() if type(o) is torch.Tensor)
            copies.append(sum(tensor.shape == (16, 6) for tensor in tensors))
            raise StopIteration

    def distribute(model, config, *_):
        return DDPStrategy(model, config, DistContext(size=2))

    copies = []
    monkeypatch.setattr(DistContext, "gather", lambda _, value: [value])
    monkeypatch.setattr("foveal.engine.loop.distribute", distribute)
    with pytest.raises((StopIteration, RuntimeError)):
        fit(mlp(), Counting())
    assert copies[0] >= 3
