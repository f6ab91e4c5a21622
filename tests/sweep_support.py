"""Sweeps without their processes, each of which would import torch anew."""

import csv
from pathlib import Path

import foveal
from foveal.errors import FovealError
from foveal.training.sweep.pool import Event, Pool


def train_in_this_process(monkeypatch):
    """Returns a list that gains the name of each run as it is trained."""
    trained = []

    def run(_pool, jobs):
        for job in jobs:
            trained.extend([job.name] * bool(job.log))
            yield Event("started", job)
            try:
                foveal.train(**job.fields)
            except FovealError as error:
                yield Event("failed", job, str(error), isinstance(error, foveal.InputError))
            else:
                yield Event("finished", job)

    monkeypatch.setattr(Pool, "run", run)
    return trained


def table_of(sweep):
    with Path(sweep, "sweep.csv").open(newline="", encoding="utf-8") as file:
        return {row["run"]: row for row in csv.DictReader(file)}
