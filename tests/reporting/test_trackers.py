import json
import shutil
import struct
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.support import StopAt, fit, lines_of, mlp, points


@pytest.mark.parametrize(("axis", "per_step"), [("step", 1), ("epoch_1000x", 160)])
def test_tensorboard_reads_back_each_step_once(axis, per_step):
    track = {"tensorboard": True, "tensorboard_axis": axis}
    settings = {"val": points(4), "log_every": 2, "save_every": 4, "out": "run", "track": track}
    fit(mlp(), hooks=[StopAt(7)], **settings)
    shutil.rmtree("run/checkpoints/step-00000007")  # As if killed: step 6 is logged twice.
    fit(mlp(), **settings)
    events = EventAccumulator("run/tensorboard").Reload()
    for key in ("loss", "lr", "val_loss", "grad_norm"):
        logged = [
            (line["step"] * per_step, pytest.approx(line[key])) for line in lines_of("run", key)
        ]
        assert [(event.step, event.value) for event in events.Scalars(key)] == logged


def records_in(path):
    """W&B's log has LevelDB's framing: pieces with a 7-byte header, in blocks of 32 KiB."""
    content, at, record = path.read_bytes(), 7, b""
    while at + 7 <= len(content):
        if -at % 2**15 < 7:
            at += -at % 2**15
        _checksum, length, kind = struct.unpack_from("<IHB", content, at)
        record, at = record + content[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):  # A whole record, or the last piece of one.
            yield record
            record = b""


@pytest.mark.slow
def test_wandb_reads_back_what_was_logged(monkeypatch, tmp_path):
    import wandb
    from wandb.proto.wandb_internal_pb2 import Record

    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / name))
    fit(mlp(), val=points(4), log_every=4, out="run", track={"wandb": "trial"})
    wandb.teardown()

    rows = []
    for data in records_in(next(Path("run/wandb").glob("offline-run-*/*.wandb"))):
        items = Record.FromString(data).history.item
        rows.append({item.key or item.nested_key[0]: json.loads(item.value_json) for item in items})
    for key in ("loss", "val_loss"):
        logged = [(line["step"], line[key]) for line in lines_of("run", key)]
        assert [(row["step"], row[key]) for row in rows if key in row] == logged
