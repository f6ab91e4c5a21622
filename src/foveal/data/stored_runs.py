"""Finds the samples that a run began with, even if a new run would read the data in another way."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from foveal.data.folds import in_stored_fold
from foveal.data.reader import Reader, S, existing_path
from foveal.data.run_data import RunData
from foveal.errors import InputError

log = logging.getLogger(__name__)

_SPLITS = ("train", "val")


def read_as_stored(
    read: Callable[[], RunData[S]],
    reader: Reader[S],
    data: str,
    val_data: str | None,
    stored: Mapping[str, Any],
) -> RunData[S]:
    """What `read` gives, unless only another reading has the `stored` fingerprint."""
    return in_stored_fold(_find(read, reader, data, val_data, stored), stored)


def _find(
    read: Callable[[], RunData[S]],
    reader: Reader[S],
    data: str,
    val_data: str | None,
    stored: Mapping[str, Any],
) -> RunData[S]:
    try:
        found = read()
    except InputError:
        if earlier := _search(reader, data, val_data, stored):
            return earlier
        raise
    if all(found.fingerprint.get(split) == stored.get(split) for split in _SPLITS):
        return found
    return _search(reader, data, val_data, stored) or found


def _search(
    reader: Reader[S], data: str, val_data: str | None, stored: Mapping[str, Any]
) -> RunData[S] | None:
    def find(reader: Reader[S], data: str, split: str) -> S | None:
        alike = (each for each in _candidates(reader, data) if len(each) == stored[split]["count"])
        return next((each for each in alike if each.fingerprint() == stored[split]), None)

    if "train" not in stored or (train := find(reader, data, "train")) is None:
        return None
    val = find(reader.like(train), val_data or data, "val") if "val" in stored else None
    if val is None and "val" in stored:
        return None
    log.warning(
        f"This run keeps the {len(train):,} training images that it began with. A new run would "
        f"read {data} in another way, which `foveal check` shows."
    )
    return RunData(reader, train, val)


def _candidates(reader: Reader[S], data: str) -> Iterator[S]:
    with suppress(InputError):
        for samples in reader.every_split(existing_path(data)):
            # The first release passed over DICOM files.
            names = map(samples.images.name, range(len(samples)))
            kept = np.flatnonzero([not name.lower().endswith(".dcm") for name in names])
            for each in (samples, samples.take(kept))[: 1 + (len(kept) < len(samples))]:
                yield each
                with suppress(InputError):
                    yield reader.prepare("a table", {"train": each})["train"]
