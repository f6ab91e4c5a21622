"""Reads images in any layout, with or without labels."""

from collections.abc import Mapping

from foveal.data.layouts.labelled import UnlabelledReader
from foveal.data.samples import LabelledSamples

_MOST_HELD_OUT = 2000


class MaeReader(UnlabelledReader):
    def prepare(
        self, layout: str, splits: Mapping[str, LabelledSamples]
    ) -> Mapping[str, LabelledSamples]:
        return {
            name: LabelledSamples.unlabelled(split.images).in_groups(split.groups)
            for name, split in splits.items()
        }

    def val_share(self, train: LabelledSamples) -> float:
        return float(f"{min(0.1, _MOST_HELD_OUT / len(train)):.2g}")
