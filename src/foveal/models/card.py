"""What a model folder's config.json says about its weights."""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import ConfigDict

from foveal.data.config import Preprocessing
from foveal.errors import InputError
from foveal.model_folder import CONFIG, read_config
from foveal.settings import Settings


class ModelCard(Settings):
    model_config = ConfigDict(extra="ignore")

    task: str
    architecture: str
    model_args: dict[str, Any]
    classes: tuple[str, ...]
    preprocessing: Preprocessing
    task_args: dict[str, Any] = {}  # noqa: RUF012
    probe: Literal["none", "linear", "attentive"] = "none"

    @property
    def backbone_args(self) -> dict[str, Any]:
        """The arguments that still apply under a new head."""
        return {k: v for k, v in self.model_args.items() if not k.startswith("decoder")}

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        """None for the weights of a model that was handed to a Trainer, which has no name."""
        config = read_config(folder)
        if "architecture" not in config:
            return None
        try:
            return cls.parse(config)
        except InputError as error:
            raise InputError(f"{folder / CONFIG} is damaged. {error}") from None
