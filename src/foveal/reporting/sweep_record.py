"""sweep.json: the settings that a sweep's runs share, and each run's own values."""

from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, Field, ValidationError

from foveal.errors import InputError
from foveal.files import read_json, require_format


class SweepRun(BaseModel):
    name: str = Field(pattern=r"^[\w+=-][\w.+=-]*$")
    """That of its folder."""
    values: dict[str, Any]
    """One for each swept field. None leaves the field unset."""
    error: str | None = None
    """Why its last attempt failed. A process that crashes writes no summary."""


class SweepRecord(BaseModel):
    format: int = 1
    base: dict[str, Any]
    runs: list[SweepRun] = []

    @classmethod
    def read(cls, path: Path) -> Self | None:
        if not path.is_file():
            return None
        content = read_json(path)
        require_format(path, content.get("format"), 1)
        try:
            return cls.model_validate(content)
        except ValidationError as error:
            problem = error.errors()[0]
            where = ".".join(map(str, problem["loc"]))
            raise InputError(
                f"{path} is damaged at {where}: {problem['msg']}. Restore it, or choose another "
                "--out."
            ) from error

    @property
    def axes(self) -> list[str]:
        return list(dict.fromkeys(axis for run in self.runs for axis in run.values))
