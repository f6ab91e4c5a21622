"""Reads labelled images, and numbers their classes as a model does."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

from foveal.data.layouts.labelled import ImageReader
from foveal.data.problems import Problems
from foveal.data.reader import Evidence, Match
from foveal.data.samples import LabelledSamples, evenly_spaced
from foveal.errors import InputError, counted, listing

log = logging.getLogger(__name__)


class ClassificationReader(ImageReader):
    def detect(self, path: Path) -> Evidence:
        return Evidence(Match.DEFAULT, "the labels are read as classes")

    def prepare(
        self, layout: str, splits: Mapping[str, LabelledSamples]
    ) -> Mapping[str, LabelledSamples]:
        if self.config.label_separator and "a table" not in layout:
            raise InputError(f"label_separator has no effect on this data, which is {layout}.")
        splits = {name: _with_tidy_classes(split) for name, split in splits.items()}
        if self.config.multi_label or any(split.is_multi_label for split in splits.values()):
            return {name: split.as_multi_label() for name, split in splits.items()}
        return splits

    def require_trainable(self, data: str, train: LabelledSamples) -> None:
        if len(train.classes) < 2:
            raise InputError(
                f"{data} has a single class, '{train.classes[0]}'. Give --data the folder that "
                "holds one subfolder for each of two or more classes."
            )

    def check(self, usable: Mapping[str, LabelledSamples], problems: Problems) -> None:
        trained = usable["train"].counts() if "train" in usable else None
        for name, split in usable.items() if trained is not None else ():
            flags = split.as_multi_label().labels
            for number, label in enumerate(split.classes):
                if flags[:, number].any() and not (trained or {}).get(label):
                    first = split.images.name(int(flags[:, number].argmax()))
                    problems.note(first, f"its class '{label}' is in {name}, but not in train")

    def like(self, train: LabelledSamples) -> Self:
        return self.with_fields(multi_label=True) if train.is_multi_label else self

    def align(self, val: LabelledSamples, train: LabelledSamples) -> LabelledSamples:
        return match_classes(val, train.classes, train.is_multi_label)


def _with_tidy_classes(samples: LabelledSamples) -> LabelledSamples:
    """Merges names that differ only by spaces, and drops a class whose images all were held out."""
    spellings: dict[str, list[str]] = {}
    for name, count in samples.counts().items():
        if count or samples.is_multi_label:
            spellings.setdefault(evenly_spaced(name), []).append(name)
    if len(spellings) == len(samples.classes):
        return samples
    return samples.matched_to([plain if own[1:] else own[0] for plain, own in spellings.items()])


def match_classes(
    samples: LabelledSamples, classes: Sequence[str], is_multi_label: bool = False
) -> LabelledSamples:
    """Number the samples as the model does. A class that it lacks is named and left out."""
    if samples.is_multi_label and not is_multi_label:
        raise InputError("The data has several labels to an image, but the model gives one.")
    matched = (samples.as_multi_label() if is_multi_label else samples).matched_to(classes)
    known = set(map(evenly_spaced, classes))
    others = sorted(name for name in samples.classes if evenly_spaced(name) not in known)
    unknown = listing(others)
    if len(matched) == 0 or len(others) == len(samples.classes):
        raise InputError(
            f"None of the classes to score ({unknown}) is one of the model's "
            f"({listing(classes)}). Classes are matched by name, so rename the folders."
        )
    if len(matched) < len(samples):
        log.warning(
            f"{counted(len(samples) - len(matched), 'image is', 'images are')} not scored, "
            f"because the model was not trained on these classes: {unknown}."
        )
    elif unknown and is_multi_label:
        log.warning(f"Labels that the model was not trained on are not scored: {unknown}.")
    return matched
