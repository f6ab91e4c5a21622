"""The guarantees that only real processes can show."""

import json
import os
import random
import signal
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.processes import (
    FOVEAL,
    TORCHRUN,
    ended,
    free_port,
    kill,
    run,
    saved_step,
    started,
    wait_until,
)
from tests.support import (
    assert_same_run,
    assert_same_weights,
    lines_of,
    summary_of,
    weights_of,
    write_class_folders,
)

pytestmark = pytest.mark.slow

NET = "tests.engine.faults:Net"
FSDP = ["--parallel.strategy", "fsdp"]
# With these, the process count changes only the order of sums.
PLAIN = ["--optimizer", "sgd", "--lr", 0.1, "--clip", 0.2, "--ema.decay", 0.5]
PLAIN += ["--model-args", "norm=false"]


@pytest.fixture
def train(photos):
    """The arguments of a short run; flags given later beat these."""

    def arguments(out, *flags):
        return [
            *("train", "--data", photos, "--model", NET, "--image-size", 12, "--device", "cpu"),
            *("--steps", 20, "--batch-size", 12, "--micro-batch", 2, "--log-every", 4),
            *("--out", out, *flags),
        ]

    return arguments


def succeed(*arguments, **env):
    done = run(*arguments, **env)
    assert done.status == 0, done.err
    return done


def assert_fails_plainly(done, cause):
    assert done.status == 1
    assert cause in done.err
    assert "Traceback" not in done.err


@pytest.mark.parametrize(
    "flags", [[], ["--devices", 3], ["--devices", 2, *FSDP]], ids=["one", "ddp", "fsdp"]
)
def test_kills_at_random_moments_change_no_bit(train, flags):
    flags = [*flags, "--steps", 40, "--save-every", 2, "--ema.decay", 0.9]
    chance = random.Random(0)
    for during_save in (True, False):
        target = saved_step("killed") + chance.randint(3, 12)
        with started(*FOVEAL, *train("killed", *flags)) as process:
            wait_until(lambda target=target: saved_step("killed") >= target, process)
            if during_save:
                wait_until(Path("killed/checkpoints/.partial").exists, process, interval=0.001)
            else:
                time.sleep(chance.uniform(0, 0.03))
        assert not Path("killed/summary.json").exists()
    # A new interpreter has another hash seed and other addresses, which must not matter either.
    succeed("resume", "killed", fresh="--devices" not in flags)
    succeed(*train("unbroken", *flags))
    assert_same_run("killed", "unbroken")


def test_process_counts_and_strategies_agree_even_across_resumes(train, cli):
    assert cli(*train("one", *PLAIN)).status == 0
    succeed(*train("two", *PLAIN, "--devices", 2))
    succeed(*train("three", *PLAIN, "--devices", 3))
    stop = "signal 1 14 SIGTERM"
    assert run(*train("mixed", *PLAIN, "--devices", 3), FAULT=stop).status == 143
    assert run("resume", "mixed", "--devices", 2, *FSDP, FAULT=stop).status == 143
    assert 0 < saved_step("mixed") < 20
    assert cli("resume", "mixed", "--devices", 1).status == 0

    for other in ("two", "three", "mixed"):
        assert_same_weights(weights_of(other), weights_of("one"), 1e-5)
        for key in ("loss", "grad_norm", "val_loss", "val_ema_loss", "val_count"):
            ours, theirs = ([line[key] for line in lines_of(out, key)] for out in (other, "one"))
            assert ours == pytest.approx(theirs, abs=1e-5)


@pytest.mark.parametrize("count", [101, 2])
def test_evaluation_counts_each_sample_once(train, cli, tmp_path, count):
    cli(*train("run"))
    data = write_class_folders(tmp_path / "other", {"red": count - 1, "blue": 1})
    arguments = ["eval", "run", "--model", NET, "--data", data, "--batch-size", 8, "--json"]
    scores = json.loads(succeed(*arguments, "--devices", 3).out)
    assert scores == json.loads(cli(*arguments).out)
    assert scores["count"] == count


@pytest.mark.parametrize("flags", [[], FSDP], ids=["ddp", "fsdp"])
def test_a_nan_on_one_process_is_skipped_by_all(train, cli, monkeypatch, flags):
    same = [*PLAIN, "--micro-batch", 6]
    done = succeed(*train("two", *same, "--devices", 2, *flags), FAULT=f"nan 1 {5 if flags else 7}")
    assert "Step 5 had a non-finite loss" in done.err
    monkeypatch.setenv("FAULT", "nan 0 10")
    cli(*train("one", *same))
    assert_same_weights(weights_of("two"), weights_of("one"), 1e-5)
    assert lines_of("two", "samples") == lines_of("one", "samples")


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT", "SIGUSR1"])
def test_a_signal_to_one_process_stops_all_within_a_log_interval(train, name):
    flags = ["--devices", 2, "--micro-batch", 6, "--batch-size", 12, "--eval-every", 99]
    done = run(*train("run", *flags), FAULT=f"signal 1 9 {name}")  # In step 7.
    assert done.status == 128 + signal.Signals[name]
    summary = summary_of("run")
    assert (summary["status"], summary["reason"]) == ("stopped", name)
    assert 7 <= summary["steps"] == saved_step("run") <= 8


@pytest.mark.parametrize(
    ("devices", "workers", "send"), [(1, 1, os.killpg), (2, 1, os.killpg), (2, 0, os.kill)]
)
def test_ctrl_c_from_outside_saves_and_a_live_run_is_locked(train, cli, devices, workers, send):
    flags = ["--devices", devices, "--workers", workers, "--steps", 10**6, "--save-every", 5]
    with started(*FOVEAL, *train("run", *flags)) as process:
        wait_until(lambda: saved_step("run"), process)
        second = cli("resume", "run", "--devices", 1)
        send(process.pid, signal.SIGINT)
        done = ended(process)
    assert (second.status, "in use by a live run" in second.err) == (2, True)
    assert (done.status, "Traceback" in done.err) == (130, False)
    assert summary_of("run")["steps"] == saved_step("run")


@pytest.mark.parametrize(
    ("fault", "flags", "cause"),
    [
        ("disk 0 40 4000", ["--log-every", 99, "--eval-every", 99], "Could not write"),
        ("disk 0 20 10", ["--devices", 2], "Could not write"),
        ("worker 0 40", ["--workers", 2], "A loader worker died"),
        ("signal 1 20 SIGKILL", ["--devices", 2], "Process 1 was killed by SIGKILL"),
    ],
    ids=["full disk", "full disk under ddp", "dead worker", "dead peer"],
)
def test_a_failing_machine_ends_the_run_with_the_cause_and_loses_nothing(
    train, fault, flags, cause
):
    flags = [*flags, "--save-every", 2]
    assert_fails_plainly(run(*train("failed", *flags), FAULT=fault), cause)
    assert saved_step("failed") > 0
    assert "damaged" not in succeed("resume", "failed").err
    succeed(*train("unbroken", *flags))
    assert_same_run("failed", "unbroken")


@pytest.mark.parametrize(
    ("first_pass", "flags"),
    [(1, []), (9, []), (1, FSDP)],
    ids=["at the start", "in mid-run", "fsdp"],
)
def test_one_process_out_of_memory_shrinks_every_micro_batch(train, cli, first_pass, flags):
    same = [*PLAIN, "dropout=0", "--micro-batch", 6]
    done = succeed(*train("two", *same, "--devices", 2, *flags), FAULT=f"memory 1 {first_pass} 3")
    assert "going on with 3" in done.err
    assert "micro_batch = 3" in Path("two/recipe.toml").read_text()
    cli(*train("one", *same))
    assert_same_weights(weights_of("two"), weights_of("one"), 1e-5)


def test_slurms_environment_is_joined_and_a_dead_peer_is_noticed(train):
    job = {
        "SLURM_STEP_NUM_TASKS": 2,
        "SLURM_STEP_NODELIST": "127.0.0.[1-2]",
        "MASTER_PORT": free_port(),
    }
    command = [*FOVEAL, *train("run", "--save-every", 2)]
    with (
        started(*command, **job, SLURM_PROCID=0) as main,
        started(*command, **job, SLURM_PROCID=1, FAULT="signal 1 20 SIGKILL"),
    ):
        assert_fails_plainly(ended(main), "Lost contact")
    assert summary_of("run")["status"] == "failed"
    assert saved_step("run") > 0


def test_torchrun_restarts_a_dead_process(train):
    launch = ["--nproc-per-node", 2, "--max-restarts", 1, "--rdzv-backend", "c10d"]
    launch += ["--rdzv-endpoint", f"127.0.0.1:{free_port()}", "--local-addr", "127.0.0.1"]
    with started(
        *TORCHRUN,
        *launch,
        "-m",
        "foveal",
        *train("restarted", "--save-every", 2),
        FAULT="kill-once 1 20",
    ) as job:
        done = ended(job)
    assert (done.status, "Resuming after step" in done.err) == (0, True), done.err
    succeed(*train("unbroken", "--devices", 2))
    assert_same_run("restarted", "unbroken")


def test_two_torchrun_nodes_lose_one_and_finish_with_the_right_weights(train, cli):
    flags = [*PLAIN, "pause=0.02", "--steps", 40, "--save-every", 4]
    endpoint = f"127.0.0.1:{free_port()}"

    def node(is_host):
        # The last call must outlast a dead node's keep-alive, or torchrun counts that node in.
        timing = (
            f"is_host={is_host},last_call_timeout=12,keep_alive_interval=1,keep_alive_max_attempt=5"
        )
        return started(
            *(*TORCHRUN, "--nnodes", "1:2", "--max-restarts", 3, "--local-addr", "127.0.0.1"),
            *("--rdzv-backend", "c10d", "--rdzv-endpoint", endpoint, "--rdzv-conf", timing),
            *("-m", "foveal", *train("elastic", *flags)),
        )

    with ExitStack() as stack:
        survivor, lost = stack.enter_context(node(1)), stack.enter_context(node(0))
        wait_until(lambda: saved_step("elastic") >= 8, survivor)
        assert "devices = 2" in Path("elastic/recipe.toml").read_text()
        kill(lost)
        done = ended(survivor)
    assert done.status == 0, done.err
    assert "devices = 1" in Path("elastic/recipe.toml").read_text()
    cli(*train("alone", *flags))
    assert_same_weights(weights_of("elastic"), weights_of("alone"), 1e-5)


@pytest.mark.parametrize("flags", [[], FSDP], ids=["ddp", "fsdp"])
def test_gradients_travel_in_half_precision(train, cli, flags):
    succeed(*train("half", *PLAIN, "--devices", 2, "--parallel.exchange", "bf16", *flags))
    cli(*train("exact", *PLAIN))
    half, exact = weights_of("half"), weights_of("exact")
    assert 1e-6 < max((half[name] - exact[name]).abs().max() for name in exact) < 1e-2


def test_a_silent_peer_is_given_up_on(train):
    flags = ["--devices", 2, "--parallel.timeout", 4]
    assert_fails_plainly(run(*train("run", *flags), FAULT="signal 1 9 SIGSTOP"), "Lost contact")


def test_ddp_copes_with_parameters_that_come_and_go():
    Path("script.py").write_text(
        "import torch\n"
        "from tests.support import fit, mlp\n"
        "class Sometimes(torch.nn.Linear):\n"
        "    calls = 0\n"
        "    def forward(self, inputs):\n"
        "        self.calls += 1\n"
        "        return super().forward(inputs) if self.calls % 5 else inputs\n"
        "fit(mlp(Sometimes(16, 16)), out='run', parallel={'unused_parameters': True})\n"
    )
    launch = ["--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port", free_port()]
    with started(*TORCHRUN, *launch, "script.py") as job:
        done = ended(job)
    assert done.status == 0, done.err
    assert summary_of("run")["steps"] == 12


def test_adahessian_on_two_processes_resumes_exactly_and_agrees_with_one(train, cli):
    flags = [*PLAIN, "--optimizer", "adahessian", "--lr", 0.01, "--eps", 0.01]
    assert run(*train("broken", *flags, "--devices", 2), FAULT="signal 1 20 SIGTERM").status == 143
    succeed("resume", "broken")
    succeed(*train("two", *flags, "--devices", 2))
    assert_same_run("broken", "two")
    cli(*train("one", *flags))
    assert_same_weights(weights_of("two"), weights_of("one"), 1e-5)


def test_the_strategy_decides_what_each_process_holds(train):
    done = succeed(*train("run", "--devices", 2, *FSDP), FAULT="show 0 1", fresh=True)
    assert "holds 4 of 7 filters" in done.out


def test_pretraining_on_two_processes_agrees_with_one(cli, photos):
    flags = [
        "train",
        "mae-small",
        "--data",
        photos,
        "--steps",
        6,
        "--batch-size",
        8,
        "--micro-batch",
        4,
    ]
    flags += ["--optimizer", "sgd", "--lr", 0.1, "--device", "cpu"]
    cli(*flags, "--out", "one")
    for strategy in ("ddp", "fsdp"):
        succeed(*flags, "--out", strategy, "--devices", 2, "--parallel.strategy", strategy)
        assert_same_weights(weights_of(strategy), weights_of("one"), 1e-5)
        assert summary_of(strategy)["metrics"] == pytest.approx(
            summary_of("one")["metrics"], abs=1e-5
        )
