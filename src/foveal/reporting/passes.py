"""Shows the progress of a long pass over the images."""

import logging
import time
from collections.abc import Iterable, Iterator

from foveal.reporting.bars import Bar, NotebookBar
from foveal.reporting.console import console
from foveal.reporting.text import duration

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 10


def showing_pass(counts: Iterable[int], total: int, activity: str) -> Iterator[int]:
    """Yields the counts under a bar in a terminal or a notebook, and plain lines anywhere else."""
    has_bar = (console.is_terminal or console.is_jupyter) and log.isEnabledFor(logging.INFO)
    bar = (NotebookBar if console.is_jupyter else Bar)(0, total) if has_bar else None
    started = shown = time.monotonic()
    done = 0
    if bar:
        bar.start()
    try:
        for count in counts:
            done, now = done + count, time.monotonic()
            left = f"{duration((now - started) * (total - done) / done)} left"
            if bar:
                bar.describe(f"{activity}  {left}")
                bar.advance(done)
            elif now - shown > _SECONDS_BETWEEN_LINES:
                log.info(f"{activity} {done:,}/{total:,}  {left}")
                shown = now
            yield count
    finally:
        if bar:
            bar.stop()
