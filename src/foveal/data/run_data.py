"""The training and validation samples of a run."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from statistics import median
from typing import Any, Generic, Self

import numpy as np

from foveal.data.check import check_quickly
from foveal.data.groups import fingerprint_of, is_plausible, shared_groups
from foveal.data.images.decode import UnreadableImage
from foveal.data.images.lazy import LazyImage, open_lazily
from foveal.data.reader import Reader, S
from foveal.data.splits import cut_validation, split_to_score
from foveal.data.stores.base import Images
from foveal.errors import InputError, listing

log = logging.getLogger(__name__)

_IMAGES_MEASURED = 15


@dataclass(frozen=True)
class RunData(Generic[S]):
    """The samples as found, before any are held out."""

    reader: Reader[S]
    train: S
    val: S | None
    test: S | None = None
    copies: Sequence[Sequence[int]] = ()
    """The sets of near-duplicates in `train`, each of which stays on one side of the cut."""
    excluded: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """The samples to leave out of "train" and "val", after the cut so that it does not move."""

    @classmethod
    def read(cls, reader: Reader[S], data: str, val_data: str | None) -> Self:
        found = cls.of(reader, data, reader.splits(data))
        val = found.val if val_data is None else _read_validation(reader, val_data, found.train)
        check_quickly(found.train.images, val.images if val else None).announce()
        shared_groups({"train": found.train, "val": val}).announce()
        return replace(found, val=val)

    @classmethod
    def of(cls, reader: Reader[S], data: str, splits: dict[str, S]) -> Self:
        if not splits.get("train"):
            others = listing(name for name, split in splits.items() if split)
            raise InputError(
                f"{data} has no training split, only {others}. Add a train folder. To train on "
                "held-out data all the same, give --data its own folder or file."
            )
        reader.require_trainable(data, splits["train"])
        return cls(reader, splits["train"], splits.get("val") or None, splits.get("test") or None)

    @cached_property
    def fingerprint(self) -> dict[str, Any]:
        splits = {"train": self.train, "val": self.val}
        return {name: samples.fingerprint() for name, samples in splits.items() if samples}

    @property
    def split_fingerprint(self) -> dict[str, Any]:
        """What decides the split, besides the samples and the share."""
        groups = self.train.groups if self.val is None else None
        entries = {"groups": fingerprint_of(groups)} if groups else {}
        if self.copies:
            entries["near_duplicates"] = {"count": len(self.copies), "sets": self.copies}
        if self.excluded:
            count = sum(map(len, self.excluded.values()))
            entries["excluded"] = {"count": count, "splits": self.excluded}
        return entries

    def as_stored(self, fingerprint: Mapping[str, Any]) -> Self:
        """With a run's own near-duplicates and exclusions. Another CPU might find other ones."""
        copies = fingerprint.get("near_duplicates", {}).get("sets", ())
        return replace(
            self, copies=copies, excluded=fingerprint.get("excluded", {}).get("splits", {})
        )

    def has_fair_cut(self, share: float) -> bool:
        """Whether about this share can be held out with the groups and copies kept whole."""
        try:
            held = len(cut_validation(self.train, share, self.copies)[1]) / len(self.train)
        except InputError:
            return False
        return share / 3 <= held <= 2.5 * share

    def choose_val_by_group(self, given: bool | None, val_share: float | None) -> bool | None:
        """True for groups that the user named, and for likely ones that allow a fair split."""
        groups = self.train.groups
        if given is not None and val_share is None:
            raise InputError("val_by_group has no effect, because the data has a validation split.")
        if given is not None and groups is None:
            raise InputError("val_by_group needs groups. Name them with --columns group=NAME.")
        if groups is None or val_share is None or given is not None:
            return given
        if not groups.is_given:
            if not is_plausible(groups):
                return None
            if not self.has_fair_cut(val_share):
                log.warning(f"The groups of {groups.source} are too few or uneven to split by.")
                return None
            log.warning(
                f"Validation holds out whole groups by {groups.source}, so that none lies on "
                "both sides. To split by image, train with --no-val-by-group."
            )
        return True

    def by_group(self, is_on: bool | None) -> Self:
        """Without the groups, unless the split is to follow them."""
        if is_on or self.train.groups is None:
            return self
        return replace(self, train=self.train.in_groups(None))

    def choose_val_share(self, given: float | None) -> float | None:
        if self.val is None:
            return given or self.reader.val_share(self.train)
        if given is not None:
            raise InputError("val_share has no effect, because the data has a validation split.")
        return None

    def split_as_new_run(self, share: float | None, by_group: bool | None) -> tuple[S, S]:
        share = self.choose_val_share(share)
        return self.by_group(self.choose_val_by_group(by_group, share)).split_to_train(share)

    def split_to_train(self, val_share: float | None) -> tuple[S, S]:
        """Split, and refuse validation samples that the trained model could not be scored on."""
        train, val = self.split(val_share)
        val = self.reader.align(val, train)
        sample_images(val.images)
        return train, val

    def split(self, val_share: float | None) -> tuple[S, S]:
        train, val = self._cut(val_share)
        return self._without_excluded("train", train), self._without_excluded("val", val)

    def _without_excluded(self, name: str, samples: S) -> S:
        if not self.excluded.get(name):
            return samples
        if not len(kept := np.setdiff1d(np.arange(len(samples)), self.excluded[name])):
            raise InputError(f"--exclude lists every {name} image. Remove some from its list.")
        return samples.take(kept)

    def _cut(self, val_share: float | None) -> tuple[S, S]:
        if self.val is not None:
            return self.train, self.val
        assert val_share is not None
        try:
            return cut_validation(self.train, val_share, self.copies)
        except InputError:
            sample_images(self.train.images)  # Unreadable images all look alike: name that cause.
            raise


def _read_validation(reader: Reader[S], val_data: str, train: S) -> S:
    others = reader.like(train).splits(val_data)
    cure = "Leave out --val-data to validate on a part of the training data."
    if "test" in others and "val" not in others:
        raise InputError(
            f"{val_data} has a test split but no validation split, and a test split never selects "
            f"the best weights. {cure}"
        )
    val = split_to_score(others)
    if val.images.digest() == train.images.digest():
        raise InputError(
            f"{val_data} holds the training images, which say nothing about new ones. {cure}"
        )
    return val


def sample_images(images: Images) -> list[LazyImage]:
    """Open a few evenly spaced images. Raises if none at all can be read."""
    opened, failure = list[LazyImage](), None
    stride = max(1, len(images) // _IMAGES_MEASURED)
    for index in (i for start in range(stride) for i in range(start, len(images), stride)):
        try:
            opened.append(open_lazily(images, index))
        except UnreadableImage as error:
            failure = failure or error
        if len(opened) == _IMAGES_MEASURED:
            break
    if not opened:
        raise InputError(f"None of the {len(images)} images can be read. {failure}.")
    return opened


def typical_side(images: Images) -> int:
    """The median length of the images' shorter sides."""
    return round(median(min(image.size) for image in sample_images(images)))
