"""Tells the hooks what happens, and keeps their failures from the run."""

import logging
from collections.abc import Sequence

from foveal.protocols import Hook, Progress

log = logging.getLogger(__name__)


class Hooks:
    def __init__(self, hooks: Sequence[Hook], progress: Progress) -> None:
        self._hooks = list(hooks)
        self._progress = progress
        self._reported: set[tuple[int, str]] = set()

    def tell(self, event: str, *details: object) -> None:
        for hook in tuple(self._hooks):
            try:
                getattr(hook, event)(self._progress, *details)
            except Exception as error:
                if event == "on_start":
                    self._hooks.remove(hook)  # The rest could only fail for want of it.
                if (id(hook), event) not in self._reported:
                    self._reported.add((id(hook), event))
                    name = f"{type(hook).__name__}.{event}"
                    log.error(f"{name} failed with {error!r}. Training goes on.")
