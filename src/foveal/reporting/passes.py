"""Shows the progress of a long pass over the images."""

import logging
import time
from collections.abc import Iterable, Iterator

from foveal.reporting.bars import start_bar
from foveal.reporting.text import duration

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 10


def showing_pass(counts: Iterable[int], total: int, activity: str) -> Iterator[int]:
    """Yields the counts under a bar in a terminal or a notebook, and plain lines anywhere else."""
    bar = start_bar(0, total, activity)
    started = shown = time.monotonic()
    done = 0
    try:
        for count in counts:
            done, now = done + count, time.monotonic()
            left = f"{duration((now - started) * (total - done) / done)} left"
            if bar:
                bar.update(done, f"{activity}  {left}")
            elif now - shown > _SECONDS_BETWEEN_LINES:
                log.info(f"{activity} {done:,}/{total:,}  {left}")
                shown = now
            yield count
    finally:
        if bar:
            bar.stop()
