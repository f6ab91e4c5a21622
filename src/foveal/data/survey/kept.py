"""Keeps what was made of a large data set, until anything that it was made from changes."""

import hashlib
import sysconfig
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TypeVar

import numpy as np

from foveal.data import disk_cache
from foveal.data.directories import list_folder
from foveal.data.names import Names
from foveal.data.packing import pack, unpack
from foveal.data.stamps import are_settled, stamps_of
from foveal.data.survey.survey import Survey
from foveal.data.threads import in_threads

T = TypeVar("T")


def kept(
    survey: Survey,
    question: str,
    answer: Callable[[], T],
    is_worth_keeping: Callable[[T], bool],
    kinds: Iterable[type] = (),
) -> T:
    """What `answer` gives, which must learn of the data only through the survey.

    Args:
        question: Tells it from the other answers about this data.
        kinds: The records that the answer may hold. With any other it is not kept.
    """
    subject = f"survey {survey.path.absolute()} {survey.path} {question}"
    if disk_cache.knows(subject) and (known := disk_cache.recall(subject, _software())):
        # The file is whole, so only one that foveal did not write could be refused here.
        with suppress(ValueError, TypeError, LookupError):
            found, inputs, stamps, digests = unpack(known, kinds)
            has_same_names = [*in_threads(_digest_of, digests)] == [*digests.values()]
            if has_same_names and np.array_equal(stamps_of(inputs), stamps):
                return found  # type: ignore[no-any-return]
    if is_worth_keeping(found := answer()):
        inputs = Names.of(dict.fromkeys(survey.inputs()))
        # Stamped afterwards, so they must be older than the survey's first look.
        if are_settled(stamps := stamps_of(inputs), survey.began):
            with suppress(TypeError):
                content = pack((found, inputs, stamps, dict(survey.digests())), kinds)
                disk_cache.remember(subject, _software(), content)
    return found


def _digest_of(folder: str) -> str | None:
    try:
        return list_folder(Path(folder)).digest
    except OSError:
        return ""


@cache
def _software() -> str:
    """Changes with the code that reads data, and with the installed packages."""
    package = Path(__file__).parents[2]
    installed = sorted(Path(sysconfig.get_path("purelib")).glob("*.dist-info"))
    digest = hashlib.sha256(ascii([path.name for path in installed]).encode())
    for pattern in ("*.py", "config/*.py", "data/**/*.py", "tasks/**/*.py"):
        for path in sorted(package.glob(pattern)):
            digest.update(path.read_bytes())
    return digest.hexdigest()
