"""Decides which runs a command asks of a sweep's folder, and refuses to mix it with another."""

import hashlib
import itertools
import json
import math
import re
from pathlib import Path

from foveal.config.fields import Fields
from foveal.config.run_folder import RECIPE, RUN_FILES, SEARCH, SWEEP, SWEEP_TABLE, is_free
from foveal.errors import InputError, listing
from foveal.reporting.ranking import REPEATS
from foveal.reporting.sweep_record import SweepRecord, SweepRun
from foveal.settings import Settings
from foveal.training.sweep.grid import Axes, folder_name, value_in, without_axes
from foveal.training.sweep.results import read_entry

MOST_RUNS = 10_000
DATA = ("data", "val_data")


def default_out(base: Fields, axes: Axes, kind: type[Settings]) -> Path:
    """The same for every grid over the same other settings, so that a grid can grow."""
    identity = _identity(without_axes(base, [*axes], kind))
    code = hashlib.sha256(json.dumps(identity, sort_keys=True, default=str).encode()).hexdigest()
    data = re.sub(r"[^\w.-]+", "-", Path(str(base.get("data", ""))).name)
    return Path("runs", "-".join(filter(None, ["sweep", data, code[:6]])))


def plan_runs(
    out: Path, base: Fields, axes: Axes, kind: type[Settings]
) -> tuple[SweepRecord, list[SweepRun]]:
    """The folder's record with this grid added, and the grid's runs in the order to train them."""
    if (count := math.prod(map(len, axes.values()))) > MOST_RUNS:
        raise InputError(f"This grid has {count:,} runs, and a sweep takes up to {MOST_RUNS:,}.")
    earlier = _earlier(out) or SweepRecord(base=base)
    names = sorted(dict.fromkeys([*earlier.axes, *axes]), key=_place)
    _require_same_base(out, *(without_axes(each, names, kind) for each in (earlier.base, base)))

    def in_full(values: Fields, shared: Fields) -> Fields:
        """A field that only one of the grids sweeps has a single value in the other."""
        return {n: values[n] if n in values else value_in(shared, n, kind) for n in names}

    runs = [r.model_copy(update={"values": in_full(r.values, earlier.base)}) for r in earlier.runs]
    known, taken = {_key(run.values): run for run in runs}, {run.name.lower() for run in runs}
    wanted = []
    # Every setting gets its first run before any gets a second, so an early look is a fair one.
    order = sorted(axes, key=lambda axis: -_place(axis))
    for combination in itertools.product(*(axes[axis] for axis in order)):
        values = in_full(dict(zip(order, combination, strict=True)), base)
        if (key := _key(values)) not in known:
            known[key] = SweepRun(name=folder_name(values, taken), values=values)
            taken.add(known[key].name.lower())
        wanted.append(known[key])
    # A value that was mistyped, or given up before its turn, should not haunt the ranking.
    asked = {run.name for run in wanted}
    kept = [run for run in known.values() if run.name in asked or _has_begun(out / run.name)]
    return SweepRecord(base=without_axes(base, names, kind), runs=kept), wanted


def _has_begun(run: Path) -> bool:
    return (run / RECIPE).exists() or (run / SEARCH).exists()


def _earlier(out: Path) -> SweepRecord | None:
    if record := SweepRecord.read(out / SWEEP):
        # A sweep in which nothing has worked should not block the corrected command.
        states = (read_entry(out, run).status for run in record.runs)
        return record if any(state not in ("waiting", "failed") for state in states) else None
    if _has_begun(out):
        raise InputError(f"{out} holds a run, not a sweep. Choose another --out.")
    if taken := [name for name in (*RUN_FILES, SWEEP_TABLE) if (out / name).exists()]:
        raise InputError(f"{out} is not a sweep, but holds {listing(taken)}. Choose another --out.")
    return None


def _require_same_base(out: Path, before: Fields, after: Fields) -> None:
    before, after = _identity(before), _identity(after)
    for name in DATA:
        old = before.get(name)
        if name in after and isinstance(old, str) and Path(old).is_absolute():
            before[name] = old if Path(old).exists() else after[name]  # It may have been moved.
    lines = [
        f"  {name}: {before.get(name, 'not set')} -> {after.get(name, 'not set')}"
        for name in sorted(before | after)
        if before.get(name) != after.get(name)
    ]
    if lines:
        cure = "To compare both values, name the field in --over. Otherwise choose another --out."
        if any(line.startswith(("  folds:", "  task:")) for line in lines):
            cure = "Choose another --out."
        raise InputError("\n".join([f"{out} holds a sweep with other settings:", *lines, cure]))


def _identity(fields: Fields) -> Fields:
    kept = {name: value for name, value in fields.items() if name in DATA or not is_free(name)}
    return {"seed": 0} | kept


def _place(axis: str) -> int:
    """Settings come first, then the seed, then the fold."""
    return REPEATS.index(axis) if axis in REPEATS else -1


def _key(values: Fields) -> str:
    return json.dumps(values, sort_keys=True)
