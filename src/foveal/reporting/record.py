"""What a report is made from. Stored files are checked here, so that the pages can trust them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, NamedTuple, Self

from pydantic import BaseModel, Field, field_validator

from foveal.reporting.class_scores import Count
from foveal.reporting.history import History, is_figure
from foveal.reporting.report_data import ReportData
from foveal.spec import TaskSpec


class Summary(BaseModel):
    """The fields of summary.json that a report shows."""

    status: str
    steps: Count
    metrics: dict[str, Any]
    timings: dict[str, Annotated[float, Field(gt=-1e12, lt=1e12)]]
    reason: str | None = None
    best_step: Count | None = None
    best_weights: str | None = None
    skipped_steps: Count = 0
    unreadable: dict[str, Any] = {}

    @field_validator("metrics")
    @classmethod
    def _keep_figures(cls, metrics: dict[str, Any]) -> dict[str, Any]:
        """Drops a metric that is NaN in a live run, and so null in a stored one."""
        return {name: value for name, value in metrics.items() if is_figure(value)}

    @classmethod
    def so_far(cls, history: History) -> Self:
        """Stands in for the summary of a run that is going on, or was killed."""
        step, weights, metrics = history.best or (None, None, {})
        return cls(
            status="running",
            steps=history.step,
            metrics=metrics,
            timings={},
            best_step=step,
            best_weights=weights,
        )


class Record(NamedTuple):
    """What a run folder holds."""

    name: str
    folder: Path
    """Absolute, so that the report's commands run from anywhere."""
    settings: Mapping[str, Any]
    summary: Summary
    history: History
    data: ReportData
    spec: TaskSpec | None
    """None unless the task is built in."""
    suspects: Path | None = None
    """The table of suspect images, if it lists any."""
    lacks_audit: bool = False
    """Whether the run was reviewed without a check of its data."""
