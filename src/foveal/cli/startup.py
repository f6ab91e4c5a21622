"""Keeps Python's garbage collector away from what a command loads at its start."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def starting() -> Iterator[None]:
    """Pause the collector for the block, and then exempt every object from it for good.

    Importing torch makes hundreds of thousands of objects that last as long as the process. The
    collector would walk them again and again as they are made, and several times more at exit.
    """
    # Then another program runs the command, and its objects are not ours to keep alive.
    if "torch" in sys.modules or not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
