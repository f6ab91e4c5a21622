"""Images with their numbers."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from foveal.data.samples import Samples
from foveal.data.stores.base import Indices
from foveal.data.tables.columns import column_key
from foveal.errors import InputError, listing

log = logging.getLogger(__name__)

_STRATA = 10


@dataclass(frozen=True)
class RegressionSamples(Samples):
    """The targets are float64 in the user's units, with a column for each name."""

    names: tuple[str, ...]

    @property
    def labels_whole_images(self) -> bool:
        return True

    @property
    def strata(self) -> Indices:
        """Quantiles of the first target, so that a validation split covers its whole range."""
        first, count = self.targets[:, 0], min(_STRATA, len(self) // _STRATA)
        return np.searchsorted(np.quantile(first, np.arange(1, count) / count), first)

    def label_of(self, index: int) -> str | None:
        return ", ".join(f"{value:.15g}" for value in self.targets[index])

    def counts(self) -> dict[str, int]:
        return dict.fromkeys(self.names, len(self))

    def matched_to(self, names: Sequence[str]) -> Self:
        """Order the targets as a model does. They are matched by name, unless there is one."""
        places = {column_key(name): at for at, name in enumerate(self.names)}
        missing = [name for name in names if column_key(name) not in places]
        if missing and len(names) == len(self.names) == 1:
            log.warning(f"The data's '{self.names[0]}' is taken for the model's '{names[0]}'.")
        elif missing:
            raise InputError(
                f"The model predicts {listing(missing)}, but the data has {listing(self.names)}. "
                "Targets are matched by name, so rename the columns."
            )
        columns = [places.get(column_key(name), 0) for name in names]
        return replace(self, targets=self.targets[:, columns], names=tuple(names))
