"""Says when a sweep's runs start and end, and on a terminal how far the live ones have come."""

from contextlib import suppress
from pathlib import Path

from rich.live import Live
from rich.text import Text

from foveal.errors import InputError
from foveal.reporting.console import console, say
from foveal.reporting.history import History
from foveal.reporting.ranking import Entry
from foveal.reporting.text import number
from foveal.spec import Metric


class SweepProgress:
    def __init__(self, done: int, total: int) -> None:
        self._done, self._total = done, total
        self._histories: dict[str, History] = {}
        self._live = Live(console=console, auto_refresh=False, transient=True)
        if console.is_terminal:
            self._live.start()

    def started(self, run: Path, device: str) -> None:
        self._histories[run.name] = History(run / "metrics.jsonl", ())
        say(f"started   {run.name}" + f" on {device}" * bool(device), "dim")

    def ended(self, entry: Entry, metric: Metric) -> None:
        del self._histories[entry.name]
        if entry.status == "failed":
            self._done += 1
            say(f"failed    {entry.name}: {entry.error}", "red")
        elif entry.status == "finished":
            self._done += 1
            score = f"{metric.key} {number(entry.metrics.get(metric.key, '-'))}"
            say(f"finished  {entry.name}: {score} ({self._done:,} of {self._total:,})")
        else:
            say(f"stopped   {entry.name}")
        self.refresh()

    def refresh(self) -> None:
        if self._live.is_started:
            lines = [_describe(name, history) for name, history in self._histories.items()]
            with suppress(OSError):  # A sweep outlives its terminal.
                self._live.update(Text("\n".join(lines)), refresh=True)

    def close(self) -> None:
        with suppress(OSError):
            self._live.stop()


def _describe(name: str, history: History) -> str:
    with suppress(InputError):
        history.update()
    if not (losses := history.curve("loss")):
        return f"training  {name}"
    epoch, loss = losses[-1]
    return f"training  {name}: step {history.step:,}, epoch {epoch:.1f}, loss {number(loss)}"
