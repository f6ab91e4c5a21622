import copy
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import foveal
from foveal.engine.dist_init import first_host, rank_from_launcher
from tests.support import (
    TINY,
    Regression,
    StopAt,
    assert_same_run,
    assert_same_weights,
    fit,
    lines_of,
    mlp,
    points,
    summary_of,
)


class Spoilt(Regression):
    def __init__(self, steps, how="input"):
        self.bad_steps, self.how = steps, how

    def start_step(self, step, steps):
        self.is_bad = step + 1 in self.bad_steps

    def loss(self, model, batch):
        inputs, targets = batch
        if not self.is_bad:
            return super().loss(model, batch)
        self.bad_inputs = inputs
        if self.how == "input":
            return super().loss(model, (inputs * torch.nan, targets))
        loss = super().loss(model, batch)
        return loss + torch.inf if self.how == "loss" else (loss * 0).sqrt()


def stored(out, step, part):
    return load_file(f"{out}/checkpoints/step-{step:08d}/{part}.safetensors")


@pytest.mark.parametrize("optimizer", ["adamw", "sgd", "lamb", "adahessian"])
@pytest.mark.parametrize("how", ["input", "loss", "gradient"])
def test_a_bad_step_leaves_no_trace_and_names_its_samples(optimizer, how):
    task, data = Spoilt({1, 4}, how), points(50)
    settings = {"optimizer": optimizer, "steps": 5, "keep_checkpoints": 5, "ema": {"decay": 0.5}}
    for step in (1, 3, 4, 5):  # Only a stop saves after a skipped step.
        fit(mlp(nn.BatchNorm1d(16)), task, data, **settings, out="run", hooks=[StopAt(step)])
    assert_same_weights(stored("run", 1, "model"), dict(mlp(nn.BatchNorm1d(16)).state_dict()))
    for part in ("model", "optimizer", "average"):
        assert_same_weights(stored("run", 4, part), stored("run", 3, part))
    assert not torch.equal(
        stored("run", 5, "model")["0.weight"], stored("run", 4, "model")["0.weight"]
    )

    first, second = lines_of("run", "samples")
    assert (first["step"], second["step"], summary_of("run")["skipped_steps"]) == (1, 4, 2)
    assert second["skipped_for"] == f"non-finite {'gradient' if how == 'gradient' else 'loss'}"
    named = [int(name.removeprefix("sample ")) for name in second["samples"]]
    assert torch.equal(data.tensors[0][named], task.bad_inputs)


@pytest.mark.parametrize(
    ("guard", "last_step"), [({}, 25), ({"max_skips": 6}, 11), ({"non_finite": "stop"}, 6)]
)
def test_too_many_bad_steps_fail_the_run_and_spare_the_checkpoint(guard, last_step):
    with pytest.raises(foveal.RunError, match="non-finite"):
        fit(mlp(), Spoilt(range(6, 99)), steps=99, save_every=5, guard=guard, out="run")
    assert summary_of("run")["status"] == "failed"
    assert max(Path("run/checkpoints").iterdir()).name == "step-00000005"
    assert lines_of("run", "samples")[-1]["step"] == last_step
    assert all(tensor.isfinite().all() for tensor in stored("run", 5, "model").values())


def test_overflows_that_the_loss_scale_absorbs_do_not_count():
    class Steep(Regression):
        def loss(self, model, batch):
            return 1000 * super().loss(model, batch)

    run = fit(mlp(), Steep(), steps=30, precision="fp16", guard={"non_finite": "stop"})
    assert summary_of(run)["skipped_steps"] == 0
    assert 1 < lines_of(run, "lr")[-1]["loss_scale"] < 2**10
    with pytest.raises(foveal.RunError, match="non-finite gradient"):
        fit(
            mlp(),
            Spoilt(range(99), "gradient"),
            steps=30,
            precision="fp16",
            guard={"non_finite": "stop"},
        )


def test_the_loss_scale_follows_torchs():
    from foveal.engine.precision import LossScale

    ours, scale, streak = (
        LossScale(torch.device("cpu")),
        torch.tensor(2.0**16),
        torch.tensor(0).int(),
    )
    for step in range(4200):
        overflowed = torch.tensor(step in (3, 4, 2100))
        ours.update(overflowed)
        torch._amp_update_scale_(scale, streak, overflowed.float(), 2.0, 0.5, 2000)
        assert ours.value == scale


def test_weights_that_are_not_finite_are_never_saved():
    with pytest.raises(foveal.RunError, match="no longer finite"):
        fit(mlp(), lr=1e300, steps=1, out="run")
    assert not list(Path("run").rglob("*.safetensors"))


class Cramped(nn.Sequential):
    """Runs out of memory late in a pass, when BatchNorm has already counted the batch."""

    limit = 4

    def forward(self, inputs):
        outputs = super().forward(inputs)
        if len(inputs) > self.limit:
            torch.empty(2**60, dtype=torch.uint8)
        return outputs


def test_running_out_of_memory_halves_the_micro_batch_and_nothing_else():
    layers = [nn.BatchNorm1d(16), nn.Dropout()]
    cramped = fit(Cramped(*mlp(*copy.deepcopy(layers))), batch_size=12, val=points(4))
    assert cramped.settings["micro_batch"] == 3
    assert "micro_batch = 3" in (cramped.path / "recipe.toml").read_text()
    direct = fit(mlp(*layers), batch_size=12, micro_batch=3, val=points(4))
    assert_same_weights(stored(cramped.path, 12, "model"), stored(direct.path, 12, "model"))


def test_evaluation_out_of_memory_takes_smaller_batches():
    cramped, roomy = fit(Cramped(*mlp()), val=points(23)), fit(mlp(), val=points(23))
    assert cramped.metrics == pytest.approx(roomy.metrics, abs=1e-6)


def test_no_room_for_one_sample_is_said_plainly():
    model = Cramped(*mlp())
    model.limit = 0
    with pytest.raises(foveal.RunError, match="one sample at a time"):
        fit(model)


def test_activation_checkpointing_recomputes_and_changes_no_bit():
    def train(recompute):
        block, calls = mlp(nn.BatchNorm1d(16), nn.Dropout()), []
        block[0].register_forward_hook(lambda *_: calls.append(None))
        return fit(nn.Sequential(block), activation_checkpointing=recompute), len(calls)

    (plain, plain_calls), (lean, lean_calls) = train(False), train(True)
    assert_same_run(plain, lean)
    assert lean_calls == 2 * plain_calls


def test_a_failing_logger_is_reported_once_and_ends_nothing(capsys):
    class Broken(foveal.Hook):
        def on_log(self, progress, line):
            raise ConnectionError("the tracker is down")

    assert fit(mlp(), hooks=[Broken()], log_every=1).status == "finished"
    assert capsys.readouterr().err.count("the tracker is down") == 1


@pytest.mark.parametrize("kind", [ConnectionResetError, RuntimeError])
def test_a_datasets_broken_connection_is_not_taken_for_a_lost_peer(kind):
    class Remote(torch.utils.data.Dataset):
        def __len__(self):
            return 50

        def __getitem__(self, index):
            raise kind("Connection reset by peer")

    with pytest.raises(kind, match=r"^Connection reset by peer$"):
        fit(mlp(), train=Remote())


def test_the_time_limit_stops_as_sigterm_does(monkeypatch):
    with pytest.raises(SystemExit) as stop:
        fit(mlp(), time_limit=1e-9, out="run")
    assert (stop.value.code, summary_of("run")["status"]) == (143, "stopped")
    with monkeypatch.context() as patch:
        patch.setenv("TORCHELASTIC_RESTART_COUNT", "1")
        with pytest.raises(SystemExit):
            fit(mlp(), out="run")
    assert summary_of("run")["steps"] == 1
    assert_same_run(fit(mlp(), time_limit=0, out="run"), fit(mlp()))


def test_the_deterministic_mode_lasts_as_long_as_the_run():
    model, modes = mlp(), set()
    model.register_forward_hook(lambda *_: modes.add(torch.are_deterministic_algorithms_enabled()))
    fit(model, deterministic=True)
    assert modes == {True}
    assert not torch.are_deterministic_algorithms_enabled()


def test_unreadable_images_are_borne_up_to_a_share(photos):
    shutil.copytree(photos, "data")
    for index in range(3):
        Path(f"data/train/red/{index}.png").write_bytes(b"")
    with pytest.raises(foveal.RunError, match="of 36 training samples cannot be read"):
        foveal.train(**TINY, data="data", epochs=2, out="run")
    foveal.train(out="run", guard={"max_unreadable": 0.1})
    assert sorted(Path(name).name for name in summary_of("run")["unreadable"]) == [
        "0.png",
        "1.png",
        "2.png",
    ]


@pytest.mark.parametrize(
    ("nodes", "host"),
    [("a", "a"), ("gpu[03-06,09],b", "gpu03"), ("b1,a[1-2]", "b1"), ("r[1,2]n[7-9]", "r1n7")],
)
def test_the_first_host_of_a_slurm_node_list(nodes, host):
    assert first_host(nodes) == host


def test_a_batch_script_without_srun_trains_alone(monkeypatch):
    monkeypatch.setenv("SLURM_NTASKS", "8")
    monkeypatch.setenv("SLURM_PROCID", "0")
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    assert rank_from_launcher() is None
