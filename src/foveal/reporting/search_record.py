"""search.json: what a search was asked, what it decided, and how each of its trials scored."""

from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, Field, ValidationError

from foveal.errors import InputError
from foveal.files import read_json, require_format
from foveal.reporting.text import duration, number
from foveal.settings import damage

FLATTERED = "The winner was chosen on the validation data, so its score there is a little high."


class Trial(BaseModel):
    name: str = Field(pattern=r"^[a-z0-9-]+$")
    """That of its folder."""
    title: str
    fields: dict[str, Any]
    score: float
    loss: float
    seconds: float = Field(ge=0, lt=1e12)
    variants: dict[str, float] = {}
    """The score of each of a fused probe's heads, and of both."""


class SearchRecord(BaseModel):
    format: int = 1
    given: dict[str, Any]
    data: dict[str, Any]
    """The data's fingerprint."""
    metric: str = "loss"
    maximize: bool = False
    seconds: float = 0
    """The time used up to the last save, over all starts."""
    decisions: dict[str, Any] = {}
    measurements: dict[str, Any] = {}
    trials: list[Trial] = []
    test: dict[str, float | None] | None = None
    is_finished: bool = False

    @classmethod
    def read(cls, path: Path) -> Self | None:
        if not path.is_file():
            return None
        content = read_json(path)
        require_format(path, content.get("format"), 1)
        try:
            return cls.model_validate(content)
        except ValidationError as error:
            raise InputError(f"{path} is damaged: {damage(error)}.") from error

    @property
    def leader(self) -> Trial | None:
        return self.best_of(self.trials)

    def best_of(self, trials: list[Trial]) -> Trial | None:
        """The lower loss breaks a tie."""
        sign = 1 if self.maximize else -1
        return max(trials, key=lambda each: (sign * each.score, -each.loss), default=None)

    def rows(self) -> list[list[str]]:
        """A header, and a row for each trial and for each of its variants."""
        rows = [["Tried", self.metric, "Time"]]
        for trial in self.trials:
            title = trial.title + " (the winner)" * (trial is self.leader)
            rows.append([title, number(trial.score), duration(trial.seconds)])
            rows += (
                [f"\N{EN DASH} {name}", number(score), ""] for name, score in trial.variants.items()
            )
        return rows

    def remarks(self) -> list[str]:
        lines = [FLATTERED] * (len(self.rows()) > 2)
        if self.test and (score := self.test.get(self.metric)) is not None:
            count = self.test.get("count") or 0
            lines.append(
                f"On the {count:,.0f} test samples, scored once at the end, {self.metric} is "
                f"{number(score)}."
            )
        return lines
