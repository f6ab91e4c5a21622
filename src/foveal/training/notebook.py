"""Training in a notebook's cell: one live output, and an interrupt that returns the saved run."""

import logging
import signal
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial

from foveal.engine.dist_init import RankInfo
from foveal.engine.launch import launch
from foveal.engine.signals import holding_interrupt
from foveal.errors import Stopped
from foveal.reporting.cell import Relay, current_cell, relaying_to, writing_to
from foveal.reporting.console import console, showing_notices
from foveal.training.run import Run

log = logging.getLogger(__name__)


def interruptible(work: Callable[[], Run]) -> Run:
    """Call `work`. In a notebook an interrupt returns the saved run, as there is no exiting.

    The interrupt waits until there is a run to return. Raised within an import, it could also
    leave a library broken for as long as the kernel lives.
    """
    if not console.is_jupyter:
        return work()
    announce = partial(log.warning, "Stopping as soon as the run can be saved.")
    with showing_notices(True):
        try:
            with holding_interrupt(announce):
                return work()
        except Stopped as stop:
            if stop.signal_number == signal.SIGINT and isinstance(stop.run, Run):
                return stop.run
            raise
        except KeyboardInterrupt:
            log.warning("Stopped without saving. A run goes on from its last checkpoint.")
            raise


def launch_ranks(work: Callable[[RankInfo], Run], count: int) -> Run:
    """In a notebook, rank 0 writes to the cell's output."""
    if (cell := current_cell()) is None:
        return launch(work, count)
    with relaying_to(cell) as relay:
        return launch(partial(_relayed, relay, work), count)


def _relayed(relay: Relay, work: Callable[[RankInfo], Run], rank: RankInfo) -> Run:
    with writing_to(relay) if rank.rank == 0 else nullcontext():
        return work(rank)
