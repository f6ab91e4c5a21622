"""Progress lines for passes over the data that turn out to be long."""

import logging
from collections.abc import Callable, Iterable, Iterator
from time import monotonic
from typing import TypeVar

log = logging.getLogger(__name__)

T = TypeVar("T")

_SECONDS_TO_FIRST_LINE = 1.0
_SECONDS_BETWEEN_LINES = 5.0
_TOO_FEW_TO_REPORT = 100


def with_progress(
    items: Iterable[T],
    activity: str,
    total: int | None = None,
    size: Callable[[T], int] | None = None,
) -> Iterator[T]:
    """Yields the items and logs how many have passed. A short pass logs nothing.

    `size` counts what an item holds, if the items are batches.
    """
    due, count = monotonic() + _SECONDS_TO_FIRST_LINE, 0
    for item in items:
        if count > _TOO_FEW_TO_REPORT and monotonic() > due:
            end = "so far" if total is None else f"of {total:,}"
            log.info(f"{activity}: {count:,} {end}", extra={"is_passing": True})
            due = monotonic() + _SECONDS_BETWEEN_LINES
        yield item
        count += size(item) if size else 1
