"""What is wrong with a data set: listed whole by `foveal check`, and in brief by the rest."""

import logging
from typing import NamedTuple

from foveal.errors import InputError

log = logging.getLogger(__name__)

_SHOWN = 8


class Problem(NamedTuple):
    path: str
    reason: str
    is_fatal: bool = False
    """Whether the data is refused for it. Otherwise only what it names is left out."""
    is_notice: bool = False
    """Whether it only says how something was read, with nothing wrong or left out."""

    def __str__(self) -> str:
        return f"{self.path}: {self.reason}."


class Problems(list[Problem]):
    def note(self, path: object, reason: str, is_fatal: bool = False) -> None:
        self.append(Problem(str(path), reason, is_fatal))

    def tell(self, path: object, how: str) -> None:
        self.append(Problem(str(path), how, is_notice=True))

    def announce(self) -> None:
        if fatal := Problems(problem for problem in self if problem.is_fatal):
            raise InputError(fatal.in_brief())
        if self:
            log.warning(self.in_brief())

    def in_brief(self) -> str:
        more = len(self) - _SHOWN
        hint = f"\nAnd {more:,} more, which `foveal check` lists." if more > 0 else ""
        return Problems(self[:_SHOWN]).in_full() + hint

    def in_full(self) -> str:
        return "\n".join(map(str, self))
