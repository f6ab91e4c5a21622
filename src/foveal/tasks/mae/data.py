"""Reads images in any layout, with or without labels."""

from collections.abc import Mapping
from pathlib import Path

from foveal.data.layouts.labelled import read_images
from foveal.data.problems import Problems
from foveal.data.reader import Reader
from foveal.data.samples import LabelledSamples, Samples

_MOST_HELD_OUT = 2000


class MaeReader(Reader[Samples]):
    def read(self, path: Path, problems: Problems) -> tuple[str, Mapping[str, Samples]]:
        return read_images(path, False, self.config, problems)

    def prepare(self, layout: str, splits: Mapping[str, Samples]) -> Mapping[str, Samples]:
        return {name: LabelledSamples.unlabelled(split.images) for name, split in splits.items()}

    def val_share(self, train: Samples) -> float:
        return float(f"{min(0.1, _MOST_HELD_OUT / len(train)):.2g}")
