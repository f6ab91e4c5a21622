"""Starts loader workers safely where they are spawned and not forked, as on macOS and Windows.

A spawned process first runs the main script again, which without a `__main__` guard would start
the training again. So the script is hidden from workers, unless a user's Dataset may need it and
it has the guard.
"""

import ast
import inspect
import logging
import os
import re
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from multiprocessing import get_start_method
from pathlib import Path
from pickle import HIGHEST_PROTOCOL, Pickler, PicklingError
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

from foveal.data.loading.dataset import BatchDataset, UserDataset
from foveal.errors import InputError, first_line, listing

log = logging.getLogger(__name__)

_GUARD = re.compile(r"__name__ == '__main__'|'__main__' == __name__")


def can_reach_workers(dataset: BatchDataset) -> bool:
    """Returns whether workers could rebuild the dataset. If not, says why and what to change."""
    if get_start_method() == "fork" or not isinstance(dataset, UserDataset):
        return True
    if obstacle := _obstacle(dataset.dataset):
        name = type(dataset.dataset).__name__
        log.warning(f"{name} is loaded without workers, which may be slower, because {obstacle}.")
        dataset.suits_workers = False  # Warn only once.
    return dataset.suits_workers


def starting_workers(dataset: BatchDataset) -> AbstractContextManager[None]:
    """Wraps the start of workers, so that they run the main script only where that is safe."""
    if get_start_method() == "fork" or (isinstance(dataset, UserDataset) and _active_guard()):
        return nullcontext()
    return _hiding_main()


def starting_ranks(work: object) -> AbstractContextManager[None]:
    """Like `starting_workers`, for the ranks of `devices`, which are spawned on every system."""
    if _active_guard():
        return nullcontext()
    if needed := _names_from_main(work):
        fix = (
            'add the line `if __name__ == "__main__":` and indent the code that trains under it'
            if _has_script()
            else "move that to a .py file and import it"
        )
        raise InputError(f"Each device's process must import {listing(needed)}. For that, {fix}.")
    return _hiding_main()


@contextmanager
def _hiding_main() -> Iterator[None]:
    """Replaces `__main__` with an empty module, so that `spawn` does not run the script again."""
    main = sys.modules["__main__"]
    sys.modules["__main__"] = ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main


def _obstacle(dataset: object) -> str | None:
    try:
        needed = _names_from_main(dataset)
    except (PicklingError, AttributeError, TypeError) as error:
        return (
            f"it cannot be pickled ({first_line(error)}). To use workers, define its classes and "
            "functions at the top level of a file, and open files on first use"
        )
    if not needed:
        return None
    if not _has_script():
        return (
            f"they cannot import {listing(needed)} from here. To use workers, move that to a "
            ".py file and import it"
        )
    if (guard := _active_guard()) is None:
        return (
            "each would run this script again. To use workers, add the line "
            '`if __name__ == "__main__":` and indent the code that trains under it'
        )
    guarded = {n.name for n in ast.walk(guard) if isinstance(n, ast.ClassDef | ast.FunctionDef)}
    if unreachable := [name for name in needed if name in guarded]:
        return (
            f"they cannot import {listing(unreachable)}. To use workers, define that above "
            '`if __name__ == "__main__":`'
        )
    return None


def _names_from_main(value: object) -> list[str]:
    """Finds the classes and functions of `__main__` that unpickling the value would import."""
    names = set()

    class Recorder(Pickler):
        def reducer_override(self, part: Any) -> Any:
            if isinstance(part, type | FunctionType) and part.__module__ == "__main__":
                names.add(part.__qualname__.partition(".")[0])
            is_bulk = type(part) is torch.Tensor or (
                type(part) is np.ndarray and not part.dtype.hasobject
            )
            # Locks and queues can be pickled only while a process starts.
            is_shared = type(part).__module__.startswith("multiprocessing.")
            return (tuple, ()) if is_bulk or is_shared else NotImplemented

    with Path(os.devnull).open("wb") as nowhere:
        Recorder(nowhere, HIGHEST_PROTOCOL).dump(value)
    return sorted(names)


def _has_script() -> bool:
    """Whether `__main__` is a file that a worker would run: no notebook, nor a `__main__.py`."""
    script = Path(getattr(sys.modules["__main__"], "__file__", None) or "")
    return script.is_file() and script.stem != "__main__"


def _active_guard() -> ast.If | None:
    """The `if __name__ == "__main__":` that the main script is now inside, if any."""
    main = sys.modules["__main__"]
    stack = traceback.walk_stack(sys._current_frames()[threading.main_thread().ident or 0])
    lines = [line for frame, line in stack if frame.f_globals is vars(main)]
    if not lines or not _has_script():
        return None
    try:
        script = ast.parse(inspect.getsource(main))
    except (OSError, SyntaxError):  # It has been edited or moved since it began.
        return None
    for node in ast.walk(script):
        if isinstance(node, ast.If) and _GUARD.search(ast.unparse(node.test)):
            first, last = node.body[0].lineno, node.body[-1].end_lineno or 0
            if any(first <= line <= last for line in lines):
                return node
    return None
